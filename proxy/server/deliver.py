"""Handing a model's reply to the client. The ledger hears of it first, so the next step is always recognised."""

from aiohttp import web

from proxy.conversation.memory import Stopped
from proxy.server import closing, endings
from proxy.server.attempt import Served, as_failure, charge_stream
from proxy.server.call import Call
from proxy.server.draft import Draft
from proxy.server.replies import headers_for
from proxy.server.review import find_fault
from proxy.server.stream import Stream, write_last
from proxy.server.watch import Interrupted
from proxy.upstream.failures import Failure


async def deliver(call: Call, draft: Draft, served: Served) -> web.Response:
    call.decision.served(served.ticket.target, served.ticket.label)
    closing.note_usage(call, served, will_recur=draft.will_recur)
    closing.note_reply(call, served.reply)
    await closing.close(call)
    return web.Response(body=served.body, headers=headers_for(call, served.headers))


async def relay(call: Call, draft: Draft, served: Served, stream: Stream) -> web.StreamResponse:
    ticket, reader, ending = served.ticket, stream.reader, b""
    call.decision.served(ticket.target, ticket.label)
    call.decision.first_token_seconds = call.runtime.clock.monotonic() - call.started
    response = web.StreamResponse(headers=headers_for(call, served.headers))
    response.headers["X-Accel-Buffering"] = "no"
    trouble: Exception | None = None
    try:
        await response.prepare(call.request)
        await stream.relay(response, lambda: closing.save_early(call, reader.reply()))
    except ConnectionError:
        trouble = Interrupted("left")
    except (Failure, Interrupted, Stopped) as error:
        trouble = as_failure(error, ticket, "estimate")
    finally:
        stream.close()
        charge_stream(
            call, ticket, stream, trouble.billing if isinstance(trouble, Failure) else None, is_step=trouble is None
        )
    if trouble:
        ending = call.settings.scrubbed(endings.stream_error(call, trouble))
    else:
        served.reply = reader.reply()
        find_fault(call, served.reply)
        closing.note_usage(call, served, will_recur=draft.will_recur)
        if not call.is_saved:
            closing.note_reply(call, served.reply)
    await closing.close(call)
    if response.prepared:
        await write_last(call, response, stream.take() + ending, end=True)
    return response
