"""Limits on steps, time and an agent's rate, and warnings before any limit is reached."""

from msgspec.structs import replace

from proxy.budget.accounts import SUB_AGENTS, passed_warning, warnings
from proxy.budget.room import UNSPENT
from proxy.core.codes import Code
from proxy.core.errors import Stop, busy
from proxy.guards.guard import Guard
from proxy.guards.notes import has_place
from proxy.guards.verdict import Run, Verdict
from proxy.runs.state import LimitsState, Note, SharedLimits, SharedState, Waited

STEP_LIMIT = Stop(
    "step_limit",
    "loopfuse stopped this run: it has made all the model calls allowed since a person last spoke. "
    "To go on, send it a new message or run `loopfuse resume`. "
    "To allow more every time, raise conversation.max_steps in the policy.",
    "conversation.max_steps",
)
TIME_LIMIT = Stop(
    "time_limit",
    "loopfuse stopped this run: it has used all the time allowed since a person last spoke. "
    "To go on, send it a new message or run `loopfuse resume`. "
    "To allow more every time, raise conversation.max_duration in the policy.",
    "conversation.max_duration",
)


def check_rate(run: Run, verdict: Verdict) -> Verdict:
    agent = run.caller.profile.agent
    calls, minute_ends_at = run.agent_calls
    if not agent or calls <= (agent.requests_per_minute or 0):
        return verdict
    key = f"agents.{run.caller.profile.name}.requests_per_minute"
    return verdict.refused(busy("this agent has made all its calls for this minute", key, minute_ends_at - run.now))


def first_run(now: float, run_limits: bytes = b"") -> SharedState:
    """The shared state with which a conversation begins."""
    return SharedState(SharedLimits(starts=1, started_at=now), run_limits=run_limits)


def count(run: Run, verdict: Verdict) -> Verdict:
    """Steps and time count from a person's last turn, in whichever thread that was, or from an operator's resume."""
    shared = verdict.shared.limits
    own = verdict.state.limits
    began_conversation = run.is_new and run.recogniser.is_opening
    spoke = bool(verdict.new_steps) and verdict.new_steps[-1].by_person and not began_conversation
    if spoke or shared.resumes != run.conversation.resumes:
        shared = SharedLimits(
            starts=max(shared.starts, own.starts) + 1,
            started_at=run.now,
            steps_before=_steps_begun(run),
            resumes=run.conversation.resumes,
            spoke_again=shared.spoke_again or spoke,
        )
        verdict = replace(verdict, shared=replace(verdict.shared, limits=shared))
    if own.starts >= shared.starts:
        return verdict
    own = LimitsState(
        starts=shared.starts,
        steps_before=run.balances.get(run.steps_account, UNSPENT).steps,
        resumes=shared.resumes,
        told_budget=own.told_budget,
    )
    return replace(verdict.with_state(limits=own), starts_again=not run.is_new_thread or run.is_new)


def _steps_begun(run: Run) -> int:
    """Other than by sub-agents. Those that are still in flight belong to the run that is ending."""
    whole = run.balances.get(run.conversation.id, UNSPENT)
    sub_agents = run.balances.get(run.conversation.id + SUB_AGENTS, UNSPENT)
    return whole.steps + max(0, whole.holds - sub_agents.holds)


def steps_before(run: Run, verdict: Verdict) -> int:
    """Those in this thread's account that no longer count."""
    return (verdict.state.limits if run.is_sub_agent else verdict.shared.limits).steps_before


def steps_used(run: Run, verdict: Verdict) -> int:
    return max(0, run.balances.get(run.steps_account, UNSPENT).steps - steps_before(run, verdict))


def seconds_used(shared: SharedState, now: float) -> float:
    """Of `max_duration`."""
    return now - shared.limits.started_at - _seconds_waited(shared, now)


def _seconds_waited(shared: SharedState, now: float) -> float:
    waited = shared.waited
    if waited is None:
        return 0
    started_at = shared.limits.started_at
    earlier = waited.earlier_seconds if waited.started_at == started_at else 0
    return earlier + max(0, min(waited.until, now) - max(waited.since, started_at))


def waiting_begun(shared: SharedState, now: float, until: float) -> Waited:
    """Calls that wait at the same time make one wait."""
    if shared.waited and shared.waited.until > now:
        return replace(shared.waited, until=max(until, shared.waited.until))
    return Waited(shared.limits.started_at, earlier_seconds=_seconds_waited(shared, now), since=now, until=until)


def reached(run: Run, verdict: Verdict) -> list[Stop]:
    """The limits on steps and time that the run has reached."""
    limits = run.rules.conversation
    stops = []
    if limits.max_steps is not None and steps_used(run, verdict) >= limits.max_steps:
        stops.append(STEP_LIMIT)
    if limits.max_duration is not None and seconds_used(verdict.shared, run.now) > limits.max_duration:
        stops.append(TIME_LIMIT)
    return stops


def warn(run: Run, verdict: Verdict) -> Verdict:
    limits = run.rules.conversation
    steps_share = passed_warning(steps_used(run, verdict) / limits.max_steps, limits) if limits.max_steps else 0
    if steps_share:
        verdict = verdict.acted("warned", "conversation.max_steps")
    if not limits.tell_model or run.is_restart or run.thread.kind == "side":
        return verdict
    budget_share = max((level for _, level in warnings(run.binding_caps(verdict), run.balances, limits)), default=0)
    return _tell_model(verdict, budget_share=budget_share, steps_share=steps_share)


def _tell_model(verdict: Verdict, *, budget_share: float, steps_share: float) -> Verdict:
    """The model hears of each share in `warn_at` once."""
    state = verdict.state.limits
    notes = []
    if budget_share > state.told_budget:
        notes.append(Note("budget", budget_share))
    if steps_share > state.told_steps:
        notes.append(Note("steps", steps_share))
    if notes and not has_place(verdict.request):
        return verdict  # a later request may have one
    verdict = verdict.with_state(limits=replace(state, told_budget=budget_share, told_steps=steps_share))
    return verdict.acted("told", notes=(*verdict.notes, *notes)) if notes else verdict


RATE = Guard(on_request=check_rate)
COUNTS = Guard(
    on_request=count,
    codes=[
        Code(STEP_LIMIT.code, "The run has made all the steps that it may.", cause="steps"),
        Code(TIME_LIMIT.code, "The run has used all the time that it may.", cause="time"),
    ],
)
WARNINGS = Guard(on_request=warn, edits_request=True)
