"""A stop lasts from call to call, until what caused it has changed."""

from msgspec.structs import replace

from proxy.core.errors import CallError, Stop, Stopped
from proxy.guards import limits, loops
from proxy.guards.verdict import Run, Verdict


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
    stop, reached = verdict.state.stop, limits.reached(run, verdict.state.limits)
    if stop and not _still_applies(stop, run, verdict, reached):
        stop, verdict = None, verdict.with_state(stop=None)
    stop = stop or loops.stop(verdict.state.loop, run.rules.loops) or reached
    return verdict.refused(Stopped(stop)) if stop else verdict


def _still_applies(stop: Stop, run: Run, verdict: Verdict, reached: Stop | None) -> bool:
    match stop.code:
        case "stopped_by_operator":
            return run.conversation.halted or run.is_paused
        case _ if run.starts_afresh:
            return False
        case "step_limit" | "time_limit":
            return reached is not None
        case "loop_detected":
            return run.rules.loops.enabled and not any(step.by_person for step in verdict.new_steps)
    return any(cap.identity == stop.cap for cap in run.caps)


def after_call(standing: Stop | None, error: CallError | None, *, answered: bool) -> Stop | None:
    if not isinstance(error, Stopped):
        return standing
    stop = standing if standing and standing.code == error.code else error.stop
    return replace(stop, answered=True) if answered else stop
