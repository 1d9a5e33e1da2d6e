"""A stop lasts from call to call, until what caused it has changed.

A loop's stop is its thread's own, and a budget's is shared by all. The others follow from counts that threads share.
"""

from msgspec.structs import replace

from proxy.budget.room import UNSPENT
from proxy.core.errors import CallError, Stop, Stopped
from proxy.guards import limits, loops
from proxy.guards.verdict import Run, Verdict
from proxy.runs.state import SharedState, State, WouldStop


def operator_stop(*, paused: bool) -> Stopped:
    what, command = ("paused this agent", "resume --agent") if paused else ("stopped this run", "resume")
    return Stopped(
        Stop("stopped_by_operator", f"An operator has {what}. `loopfuse {command}` lets it go on.", "operator")
    )


def check_operator(run: Run, verdict: Verdict) -> Verdict:
    if run.conversation.halted or run.is_paused:
        return verdict.refused(operator_stop(paused=not run.conversation.halted))
    return verdict


def check(run: Run, verdict: Verdict) -> Verdict:
    own, shared, reached = verdict.state.stop, verdict.shared.stop, limits.reached(run, verdict)
    if own and not _still_applies(own, run, verdict, reached, run.state.limits.resumes):
        own, verdict = None, verdict.with_state(stop=None)
    if shared and shared.cap and not _still_applies(shared, run, verdict, reached, run.shared.limits.resumes):
        shared, verdict = None, replace(verdict, shared=replace(verdict.shared, stop=None))
    budget = shared if shared and shared.cap else None  # any other is kept only to be shown
    stop = own or budget or loops.stop(verdict.state.loop, run.rules.loops) or reached
    return verdict.refused(Stopped(stop)) if stop else verdict


def _still_applies(stop: Stop, run: Run, verdict: Verdict, reached: Stop | None, resumes: int) -> bool:
    match stop.code:
        case "stopped_by_operator":
            return run.conversation.halted or run.is_paused
        case _ if resumes != run.conversation.resumes:
            return False
        case "step_limit" | "time_limit":
            return reached is not None
        case "loop_detected":
            return run.rules.loops.enabled and not verdict.starts_again
    return any(cap.identity == stop.cap for cap in run.caps)


def ends_conversation(run: Run, error: CallError | None) -> bool:
    """A sub-agent's loop or step limit ends only that sub-agent."""
    return isinstance(error, Stopped) and not (run.is_sub_agent and error.code in ("loop_detected", "step_limit"))


def after_stop(
    run: Run, shared: SharedState, state: State, error: Stopped, *, answered: bool
) -> tuple[SharedState, State]:
    stop = state.stop if state.stop and state.stop.code == error.code else replace(error.stop, answered=False)
    if ends_conversation(run, error) and not (shared.stop and shared.stop.cap and not stop.cap):
        shared = replace(shared, stop=replace(stop, answered=False))
    return shared, replace(state, stop=replace(stop, answered=True) if answered else stop)


def is_stopped_anew(run: Run, verdict: Verdict, error: Stopped, *, enforced: bool) -> bool:
    """As far as the call could tell when it arrived."""
    if not ends_conversation(run, error):
        return run.thread.status != error.code if enforced else run.state.stop is None
    if enforced:
        return run.conversation.status != error.code
    known = run.shared.would_stop
    return not known or (known.starts != verdict.shared.limits.starts and not (error.stop.cap and run.shared.stop))


def after_would_stop(run: Run, shared: SharedState, error: Stopped) -> SharedState:
    spent = run.balances.get(run.conversation.id, UNSPENT).nanousd
    return replace(shared, would_stop=WouldStop(error.code, error.limit, run.steps, spent, shared.limits.starts))
