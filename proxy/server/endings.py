"""Every way for a call to end without a model's reply."""

from aiohttp import web
from msgspec.structs import replace

from proxy.apis.api import ConversationApi, Sending
from proxy.apis.body import as_dict, parse_reply
from proxy.apis.sse import EventSplitter, event_data
from proxy.apis.view import Reply
from proxy.conversation.memory import Stop, Stopped
from proxy.conversation.recognise import ACTIVE_SECONDS, BY_RESTART
from proxy.guards import answer, judge
from proxy.ledger.contract import LedgerUnavailable, Mark
from proxy.pricing.rates import Usage
from proxy.refusal import Refusal
from proxy.server import closing
from proxy.server.call import Call
from proxy.server.draft import Draft
from proxy.server.forward import forward
from proxy.server.prepare import choose_targets, trimmed
from proxy.server.replies import EVENTS, JSON, failure_response, headers_for, refusal_response
from proxy.server.watch import Interrupted
from proxy.upstream.dialects import DIALECTS
from proxy.upstream.failures import Failure, Kind

LEAST_ANSWER_TOKENS = 32
CLIENT_LEFT = 499
TROUBLE = (Refusal, Stopped, Failure, Interrupted, LedgerUnavailable)
LEDGER_AWAY = Refusal(
    "ledger_unavailable", "loopfuse can't reach its ledger, so it can't keep to its caps. Try again shortly.",
    limit="on_ledger_failure", status=503, retry_after=2,
)  # fmt: skip


def _cause(trouble: Exception) -> Refusal | Stop | Failure:
    match trouble:
        case Stopped():
            return trouble.stop
        case Interrupted(reason="halted"):
            return judge.operator_stop(paused=False)
        case Interrupted(reason="shutdown"):
            return Refusal("shutting_down", "loopfuse is shutting down. Try again.", status=503, retry_after=1)
        case Interrupted():
            return Refusal("client_left", "The client closed its connection.", status=CLIENT_LEFT)
        case Refusal() | Failure():
            return trouble
    return LEDGER_AWAY


def _record(call: Call, cause: Refusal | Stop | Failure) -> None:
    decision = call.decision
    decision.code = cause.code
    if isinstance(cause, Failure):
        decision.outcome = "failed"
        return
    decision.limit = cause.limit or decision.limit
    if isinstance(cause, Refusal):
        decision.outcome = "abandoned" if cause.status == CLIENT_LEFT else "refused"
        return
    assert call.conversation
    decision.outcome, decision.reason = "stopped", cause.message
    decision.ends_run = call.conversation.status != cause.code
    if decision.ends_run:
        call.memory.stop, call.conversation.status = cause, cause.code


def _expect_restart(call: Call) -> None:
    """Some frameworks answer an error by starting the task again, which would look like a new run."""
    if not (call.conversation and call.decision.outcome == "stopped" and call.decision.ends_run):
        return
    if (window := call.rules.conversation.restart_window) and call.standing.steps:
        now = call.runtime.books.ledger.now()
        call.marks = [Mark(BY_RESTART + call.conversation.opening, now + window)]
        call.unless_twin_since = now - ACTIVE_SECONDS


def stream_error(call: Call, trouble: Exception) -> bytes:
    cause = _cause(trouble)
    _record(call, cause)
    return call.api.error_event(cause.code, cause.message)


async def end(call: Call, trouble: Exception) -> web.Response:
    cause = _cause(trouble)
    _record(call, cause)
    if (
        call.conversation
        and isinstance(call.api, ConversationApi)
        and not call.is_shadow
        and answer.can_answer(call.view)
    ):
        if isinstance(cause, Stop) and call.rules.on_stop == "answer" and not (call.memory.stop or cause).answered:
            call.memory.stop = replace(cause, answered=True)
            text = "" if cause.code == "stopped_by_operator" else await _last_call(call, call.api)
            return await _answer(call, call.api, text or call.rules.answers.stop)
        if (
            isinstance(cause, Failure)
            and call.rules.on_failure == "answer"
            and cause.kind not in (Kind.REFUSED, Kind.OVERFLOW)
        ):
            return await _answer(call, call.api, call.rules.answers.failure)
    _expect_restart(call)
    await closing.close(call)
    if isinstance(cause, Failure):
        return failure_response(call, cause)
    refusal = cause if isinstance(cause, Refusal) else Refusal(cause.code, cause.message, limit=cause.limit)
    return refusal_response(call.api, refusal, headers_for(call))


async def _last_call(call: Call, api: ConversationApi) -> str:
    limit = call.decision.limit
    try:
        targets = choose_targets(call)
        view = await trimmed(
            call, judge.with_notes(api.for_last_answer(call.view), [answer.LAST_CALL_NOTE]), targets[0]
        )
        draft = Draft(
            view, targets, call.rules.context, is_step=False, holds_back=True, least_tokens=LEAST_ANSWER_TOKENS
        )
        served = await forward(call, draft)
    except TROUBLE:
        return ""
    finally:
        call.decision.limit = limit
    call.decision.answered_by = served.ticket.target.name
    return answer.plain_answer(served.reply)


async def _answer(call: Call, api: ConversationApi, text: str) -> web.Response:
    view, decision = call.view, call.decision
    usage = Usage(decision.input_tokens, decision.output_tokens)
    body = api.compose(view, decision.answered_by or view.model, *answer.in_agents_format(view, text), usage)
    call.act("answered")
    closing.note_reply(call, _read_back(call, body))
    await closing.close(call)
    return web.Response(body=body, headers=headers_for(call), content_type=EVENTS if view.stream else JSON)


def _read_back(call: Call, body: bytes) -> Reply:
    dialect = DIALECTS["generic"]
    if not call.view.stream:
        return call.api.read_reply(as_dict(parse_reply(body)), dialect)
    reader = call.api.stream_reader(call.view, Sending("", dialect, None, "", False))
    for event in EventSplitter().feed(body):
        reader.read(event_data(event) or b"")
    return reader.reply()
