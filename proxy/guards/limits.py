"""Limits on steps, time and an agent's rate, and warnings before any limit is reached."""

from collections.abc import Sequence

from msgspec.structs import replace

from proxy.budget.accounts import passed_warning, warnings
from proxy.budget.room import UNSPENT
from proxy.core.errors import STOP_CODES, Stop, busy
from proxy.guards.notes import has_place
from proxy.guards.verdict import Run, Verdict
from proxy.runs.conversation import ACTIVE_SECONDS
from proxy.runs.state import LimitsState, Note

STEP_LIMIT = Stop(
    "step_limit",
    "loopfuse stopped this run: it has made all the model calls allowed since a person last spoke. "
    "To allow more, raise conversation.max_steps in the policy.",
    "conversation.max_steps",
)
TIME_LIMIT = Stop(
    "time_limit",
    "loopfuse stopped this run: it has used all the time allowed since a person last spoke. "
    "To allow more, raise conversation.max_duration in the policy.",
    "conversation.max_duration",
)


def check_rate(run: Run, verdict: Verdict) -> Verdict:
    agent, (count, ends_at) = run.caller.profile.agent, run.agent_calls
    if not agent or count <= (agent.requests_per_minute or 0):
        return verdict
    key = f"agents.{run.caller.profile.name}.requests_per_minute"
    return verdict.refused(busy("this agent has made all its calls for this minute", key, ends_at - run.now))


def count(run: Run, verdict: Verdict) -> Verdict:
    """Steps and time count from a person's last turn, in whichever thread that was."""
    shared, own, conversation = verdict.shared.limits, verdict.state.limits, run.conversation
    spent = run.balances.get(conversation.id, UNSPENT)
    spoke = bool(verdict.new_steps) and verdict.new_steps[-1].by_person
    if spoke or run.is_new or shared.resumes != conversation.resumes:
        again = shared.spoke_again or (spoke and not (run.is_new and run.recogniser.is_opening))
        starts = max(shared.starts, own.starts) + 1
        shared = replace(
            shared,
            starts=starts,
            started_at=run.now,
            steps_before=spent.steps,
            resumes=conversation.resumes,
            spoke_again=again,
        )
    if run.now - conversation.last_at >= ACTIVE_SECONDS or conversation.status in STOP_CODES:
        shared = replace(shared, counted_nanousd=spent.nanousd, counted_steps=run.steps)
    if shared is not verdict.shared.limits:
        verdict = replace(verdict, shared=replace(verdict.shared, limits=shared))
    if own.starts >= shared.starts:
        return verdict
    own = LimitsState(
        shared.starts, run.balances.get(run.steps_account, UNSPENT).steps, shared.resumes, own.told_budget
    )
    return replace(verdict.with_state(limits=own), starts_again=not run.is_new_thread or run.is_new)


def steps_before(run: Run, verdict: Verdict) -> int:
    """Those in this thread's account that no longer count."""
    return (verdict.state.limits if run.is_sub_agent else verdict.shared.limits).steps_before


def steps_used(run: Run, verdict: Verdict) -> int:
    return run.balances.get(run.steps_account, UNSPENT).steps - steps_before(run, verdict)


def reached(run: Run, verdict: Verdict) -> Stop | None:
    limits = run.rules.conversation
    if limits.max_steps is not None and steps_used(run, verdict) >= limits.max_steps:
        return STEP_LIMIT
    if limits.max_duration is not None and run.now - verdict.shared.limits.started_at > limits.max_duration:
        return TIME_LIMIT
    return None


def warn(run: Run, verdict: Verdict) -> Verdict:
    limits, state = run.rules.conversation, verdict.state.limits
    if used := passed_warning(steps_used(run, verdict) / limits.max_steps if limits.max_steps else 0, limits):
        verdict = verdict.acted("warned", "conversation.max_steps")
    if not limits.tell_model or run.is_restart or run.thread.kind == "side":
        return verdict
    spent = max((level for _, level in warnings(run.caps, run.balances, limits)), default=0)
    notes = [Note("budget", spent)] * (spent > state.told_budget) + [Note("steps", used)] * (used > state.told_steps)
    if notes and not has_place(verdict.request):
        return verdict  # a later request may have one
    verdict = verdict.with_state(limits=replace(state, told_budget=spent, told_steps=used))
    return verdict.acted("told", notes=(*verdict.notes, *notes)) if notes else verdict


def is_too_early_to_answer(run: Run, verdict: Verdict) -> bool:
    least = run.rules.tools.min_steps
    return least is not None and not verdict.state.limits.reasked_early_answer and steps_used(run, verdict) + 1 < least


def after_reply(state: LimitsState, findings: Sequence[str]) -> LimitsState:
    return replace(state, reasked_early_answer=True) if "early_answer" in findings else state
