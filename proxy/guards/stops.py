"""A stop lasts from call to call, until what caused it has changed.

A loop's stop is its thread's own, and a budget's is shared by all the calls that can't do without that budget. The
others follow from counts that threads share.
"""

from msgspec.structs import replace

from proxy.budget.room import UNSPENT
from proxy.core.codes import Code
from proxy.core.errors import CallError, Stop, Stopped
from proxy.guards import limits, loops
from proxy.guards.guard import Ending, Guard, Memory
from proxy.guards.verdict import Run, Verdict
from proxy.runs.state import SharedState, WouldStop


def operator_stop(*, paused: bool) -> Stopped:
    if paused:
        message = "An operator has paused this agent. `loopfuse resume --agent` lets it go on."
    else:
        message = "An operator has stopped this run. `loopfuse resume` lets it go on."
    return Stopped(Stop("stopped_by_operator", message, "operator"))


def check_operator(run: Run, verdict: Verdict) -> Verdict:
    if run.conversation.halted or run.is_paused:
        return verdict.refused(operator_stop(paused=not run.conversation.halted))
    return verdict


def check(run: Run, verdict: Verdict) -> Verdict:
    """Lifts the stops that no longer apply, and refuses the call with the first that does."""
    reached = limits.reached(run, verdict)
    own = verdict.state.stop
    if own and not _still_applies(own, run, verdict, reached, run.state.limits.resumes):
        own = None
        verdict = verdict.with_state(stop=None)
    budget = _budget_stop(verdict.shared)
    if budget and not _still_applies(budget, run, verdict, reached, run.shared.limits.resumes):
        budget = None
        verdict = replace(verdict, shared=replace(verdict.shared, stop=None))
    stop = own or budget or loops.stop(verdict.state.loop, run.rules.loops) or next(iter(reached), None)
    if stop is None:
        return verdict
    if run.conversation.halted and run.rules.asks:  # an operator who was asked about this stop has confirmed it
        return replace(verdict, refusal=Stopped(stop))
    return verdict.refused(Stopped(stop))


def _budget_stop(shared: SharedState) -> Stop | None:
    """The only kind of shared stop that binds other threads. Any other is kept to be shown."""
    return shared.stop if shared.stop and shared.stop.cap else None


def _still_applies(stop: Stop, run: Run, verdict: Verdict, reached: list[Stop], resumes: int) -> bool:
    """`resumes` is how often an operator had resumed the conversation when the stop was made."""
    match stop.code:
        case "stopped_by_operator":
            return run.conversation.halted or run.is_paused
        case _ if resumes != run.conversation.resumes:
            return False
        case "step_limit" | "time_limit":
            return any(each.code == stop.code for each in reached)
        case "loop_detected":
            return run.rules.loops.enabled and not verdict.starts_again
    return any(cap.identity == stop.cap for cap in run.binding_caps(verdict))


def ends_conversation(run: Run, error: CallError | None) -> bool:
    """A sub-agent's loop or step limit ends only that sub-agent. So does a budget for its model."""
    if not isinstance(error, Stopped):
        return False
    return not (
        run.is_sub_agent and (error.code in ("loop_detected", "step_limit") or run.is_only_for_some_models(error))
    )


def is_stopped_anew(run: Run, verdict: Verdict, error: Stopped, *, enforced: bool) -> bool:
    """Whether no earlier call met this stop, as far as this call could tell when it arrived."""
    if not ends_conversation(run, error):
        return run.thread.status != error.code if enforced else run.state.stop is None
    if enforced:
        return run.conversation.status != error.code
    known = run.shared.would_stop
    if known is None:
        return True
    is_still_out_of_money = bool(error.stop.cap and run.shared.stop)
    return known.starts != verdict.shared.limits.starts and not is_still_out_of_money


def identity(run: Run, verdict: Verdict, error: Stopped) -> list[str]:
    """What all the calls that meet one stop agree on. A person's turn lifts other stops, but refills no cap."""
    thread = "" if ends_conversation(run, error) else run.thread.id
    times_lifted = run.conversation.resumes if error.stop.cap else verdict.shared.limits.starts
    return [run.conversation.id, thread, error.code, error.stop.cap, str(times_lifted)]


def remember(run: Run, verdict: Verdict, ending: Ending, memory: Memory) -> Memory:
    stopped = ending.error or ending.would_refuse
    if not isinstance(stopped, Stopped) or run.request.job:  # a job's high guess must not end the work beside it
        return memory
    stop = memory.state.stop
    if stop is None or stop.code != stopped.code:
        stop = replace(stopped.stop, answered=False)
    memory = memory.with_state(stop=replace(stop, answered=True) if ending.was_answered else stop)
    if not ends_conversation(run, stopped):
        return memory
    if stop.cap or not _budget_stop(memory.shared):
        memory = memory.with_shared(stop=replace(stop, answered=False))
    if ending.is_new_stop and not ending.error:
        spent = run.balances.get(run.conversation.id, UNSPENT).nanousd
        would_stop = WouldStop(stopped.code, stopped.limit, run.steps, spent, memory.shared.limits.starts)
        memory = memory.with_shared(would_stop=would_stop)
    return memory


OPERATOR = Guard(
    on_request=check_operator,
    codes=[
        Code("stopped_by_operator", "An operator has stopped the conversation, or paused its agent.", cause="operator")
    ],
)
STOPS = Guard(on_request=check, remember=remember)
