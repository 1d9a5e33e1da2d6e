"""What operators are shown of a conversation: its status, and what its next call needs. This stops nothing."""

from msgspec.structs import replace

from proxy.budget.room import UNSPENT
from proxy.core.errors import TOO_COSTLY, CallError, Stopped
from proxy.guards.guard import Ending, Guard, Memory
from proxy.guards.stops import ends_conversation
from proxy.guards.verdict import Run, Verdict
from proxy.runs.conversation import ACTIVE_SECONDS, MAIN
from proxy.runs.state import NextCall, Reported


def speaks_for_conversation(run: Run, verdict: Verdict) -> bool:
    """Whether the conversation has finished when this thread has."""
    is_one_call = run.thread.kind == "side" and not verdict.state.follow.has_history
    return not (run.is_sub_agent or run.is_restart or (is_one_call and not run.is_new))


def takes_up_finished_work(run: Run, verdict: Verdict) -> bool:
    """Whether this call starts another run in a conversation that had finished."""
    starts_a_run = verdict.shared.limits.starts != run.shared.limits.starts
    return run.conversation.status == "finished" and starts_a_run and speaks_for_conversation(run, verdict)


def _on_request(run: Run, verdict: Verdict) -> Verdict:
    if run.has_unknown_customer:
        verdict = verdict.found("unknown_customer")
    was_quiet = run.now - run.conversation.last_at >= ACTIVE_SECONDS
    was_stopped = run.conversation.status not in ("running", "finished", TOO_COSTLY)
    if not (was_quiet or was_stopped):
        return verdict
    # The histograms have counted it by now, and must not count the same spend again.
    reported = Reported(run.balances.get(run.conversation.id, UNSPENT).nanousd, run.steps)
    return replace(verdict, shared=replace(verdict.shared, reported=reported))


def _remember(run: Run, verdict: Verdict, ending: Ending, memory: Memory) -> Memory:
    next_call = _next_call(run, verdict, ending)
    if next_call and next_call != memory.shared.next_call:
        memory = memory.with_shared(next_call=next_call)
    thread_status = _thread_status(run, ending)
    if not thread_status:
        return memory
    return replace(memory, thread_status=thread_status, status=_status(run, verdict, ending, thread_status))


def _next_call(run: Run, verdict: Verdict, ending: Ending) -> NextCall | None:
    """It leaves out an answered call's input, so that it need not be written at every step."""
    least = ending.error.least_nanousd if ending.error else 0
    if verdict.shared.next_call and not least and (run.thread.id != MAIN or ending.error):
        return None
    if ending.error and run.is_only_for_some_models(ending.error) and not speaks_for_conversation(run, verdict):
        return None
    if ending.served and not least and len(verdict.deployments) == 1:  # of several, another may be cheaper
        quote = ending.served.plan.quote
        least = quote.least * quote.nanousd_per_token
    return next_call_like(run, verdict, ending.error, least)


def next_call_like(run: Run, verdict: Verdict, error: CallError | None, least_nanousd: int) -> NextCall:
    if not run.has_model_budgets:
        return NextCall(run.spender.key, run.caller.max_nanousd, least_nanousd)
    binding = run.binding_caps(verdict)
    keys = [cap.key for cap in run.caps if cap.models and (cap in binding or (error and error.limit == cap.key))]
    return NextCall(run.spender.key, run.caller.max_nanousd, least_nanousd, model_budgets=tuple(keys))


def _thread_status(run: Run, ending: Ending) -> str:
    """Empty if this call says nothing about it."""
    error = ending.error
    if error:
        # A call that is too costly stops nothing, but most agents go no further.
        return error.code if isinstance(error, Stopped) or error.code == TOO_COSTLY else ""
    if not ending.reply or run.is_restart or ending.reply.is_compaction:
        return ""
    if ending.action is None:  # an embedding, or the like
        return "finished" if run.is_new else ""
    return "finished" if ending.is_final else "running"


def _status(run: Run, verdict: Verdict, ending: Ending, thread_status: str) -> str:
    """The conversation's. Empty if this thread has no say in it."""
    if isinstance(ending.error, Stopped):
        return thread_status if ends_conversation(run, ending.error) else ""
    if speaks_for_conversation(run, verdict):
        return thread_status
    # Any thread that is at work shows that the conversation goes on, unless the agents above it are stopped.
    before = run.conversation.status
    is_held_up = run.is_sub_agent and before in ("loop_detected", "step_limit")
    return "running" if thread_status == "running" and before != "running" and not is_held_up else ""


STANDING = Guard(
    on_request=_on_request,
    remember=_remember,
    findings={
        "unknown_customer": "Several customers use this conversation's name, and the call did not say whose it is."
    },
)
