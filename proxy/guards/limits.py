"""Limits on steps, time and an agent's rate, and warnings before any limit is reached."""

from collections.abc import Sequence

from msgspec.structs import replace

from proxy.budget.accounts import passed_warning, warnings
from proxy.core.errors import Stop, busy
from proxy.guards.verdict import Run, Verdict
from proxy.runs.state import LimitsState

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
    """Steps and time count from a person's last turn."""
    if not (run.starts_afresh or any([step.by_person for step in verdict.new_steps])):
        return verdict
    told_budget = verdict.state.limits.told_budget
    return verdict.with_state(limits=LimitsState(run.now, run.steps, run.conversation.resumes, told_budget))


def reached(run: Run, state: LimitsState) -> Stop | None:
    limits = run.rules.conversation
    if limits.max_steps is not None and run.steps - state.steps_before >= limits.max_steps:
        return STEP_LIMIT
    if limits.max_duration is not None and run.now - state.spoke_at > limits.max_duration:
        return TIME_LIMIT
    return None


def warn(run: Run, verdict: Verdict) -> Verdict:
    limits, state = run.rules.conversation, verdict.state.limits
    if used := passed_warning((run.steps - state.steps_before) / limits.max_steps if limits.max_steps else 0, limits):
        verdict = verdict.acted("warned", "conversation.max_steps")
    if not limits.tell_model or run.is_side_call:
        return verdict
    spent = max((level for _, level in warnings(run.caps, run.balances, limits)), default=0)
    notes = [f"{spent:.0%} of the budget for this task is spent. Plan to finish soon."] * (spent > state.told_budget)
    notes += [f"{used:.0%} of the steps allowed for this task are used. Plan to finish soon."] * (
        used > state.told_steps
    )
    verdict = verdict.with_state(limits=replace(state, told_budget=spent, told_steps=used))
    return verdict.acted("told", notes=(*verdict.notes, *notes)) if notes else verdict


def is_too_early_to_answer(run: Run, state: LimitsState) -> bool:
    least = run.rules.tools.min_steps
    return least is not None and not state.reasked_early_answer and run.steps + 1 - state.steps_before < least


def after_reply(state: LimitsState, findings: Sequence[str]) -> LimitsState:
    return replace(state, reasked_early_answer=True) if "early_answer" in findings else state
