"""One request to one upstream. However it ends, its charge is readied."""

from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp

from proxy.apis.api import Sending
from proxy.apis.body import parse_reply
from proxy.apis.view import Reply
from proxy.conversation.memory import Stopped
from proxy.server.call import Call
from proxy.server.draft import Draft
from proxy.server.holding import Ticket, charge
from proxy.server.stream import Stream
from proxy.server.watch import Interrupted
from proxy.upstream import client, failures
from proxy.upstream.failures import Billing, Failure, Kind


@dataclass(slots=True)
class Served:
    ticket: Ticket
    headers: Mapping[str, str]
    reply: Reply
    body: bytes = b""
    stream: Stream | None = None  # still open, and not yet charged


async def attempt(call: Call, draft: Draft, ticket: Ticket, sending: Sending, seconds: float) -> Served:
    view, response, stream = ticket.shape.view, None, None
    unknown: Billing = "estimate" if view.stream else "hold"
    ticket.was_sent, ticket.sent_at = True, call.runtime.clock.monotonic()
    try:
        # A plain call goes on costing money after its client has left, so we stay to learn how much.
        with call.watch.during(seconds, outlives_client=not view.stream):
            response = await _send(call, ticket, sending)
            if response.status >= 300:
                unknown = "nothing"
                raw = await client.read_body(response, failures.MAX_ERROR_BYTES)
                raise failures.from_response(response.status, raw or b"", response.headers, call.runtime.clock.now())
            kind = response.headers.get("Content-Type", "")
            if "event-stream" not in kind and (not view.stream or "json" in kind or "html" in kind):
                served = await _read_plain(call, ticket, response, unknown)
                charge(call, ticket, served.reply, None, is_step=draft.is_step)
                return served
            stream = Stream(call, ticket, response, view.api.stream_reader(view, sending))
            await stream.start()
        if not draft.holds_back:
            response = None  # the stream keeps it open
            return Served(ticket, stream.headers, stream.reader.partial, stream=stream)
        await stream.read_whole()
        charge_stream(call, ticket, stream, None, is_step=draft.is_step)
        return Served(ticket, response.headers, stream.reader.reply(), stream.take())
    except (Failure, Interrupted, Stopped, *client.CONNECTION_ERRORS) as error:
        # A provider that hangs up has stopped. Without a limit from the caller, the hold may be a whole budget.
        is_open_ended = isinstance(error, client.CONNECTION_ERRORS) and unknown == "hold" and view.limit is None
        trouble = as_failure(
            error, ticket, "estimate" if is_open_ended and not isinstance(error, TimeoutError) else unknown
        )
        billing = trouble.billing if isinstance(trouble, Failure) else unknown
        if stream:
            charge_stream(call, ticket, stream, billing)
        else:
            seen = trouble.seen if isinstance(trouble, Failure) else Reply()
            charge(call, ticket, seen, None if seen.usage else billing)
        raise trouble from None
    finally:
        if response is not None:
            client.finish(response)


def charge_stream(
    call: Call, ticket: Ticket, stream: Stream, billing: Billing | None, *, is_step: bool = False
) -> None:
    reader = stream.reader
    if billing == "nothing" and not reader.started and not reader.usage_is_final:
        charge(call, ticket, reader.partial, billing)
    else:
        assumed: Billing = "hold" if billing == "hold" else "estimate"
        charge(call, ticket, reader.reply(), None if reader.usage_is_final else assumed, is_step=is_step)


def as_failure(error: Exception, ticket: Ticket, billing: Billing) -> Exception:
    endpoint = ticket.target.endpoint
    if isinstance(error, Interrupted) and error.reason == "timeout":
        message = f"The upstream '{endpoint.name}' did not answer in time. See timeouts in the policy."
        return Failure(Kind.TIMEOUT, 504, message, billing=billing)
    return client.connection_failure(error, endpoint, billing) if isinstance(error, client.CONNECTION_ERRORS) else error


async def _send(call: Call, ticket: Ticket, sending: Sending) -> aiohttp.ClientResponse:
    view, endpoint, request = ticket.shape.view, ticket.target.endpoint, call.request
    is_home = endpoint is call.home
    headers = client.request_headers(
        request.headers.items(), endpoint, own_upstream=is_home, callers_key=call.caller.upstream_key, api=view.api.name
    )
    headers["Content-Type"] = "application/json"
    url = endpoint.url(view.api.path, request.rel_url.raw_query_string if is_home else "", sending.model)
    body = view.api.wire_bytes(view, sending)
    return await client.send(call.runtime.session, "POST", endpoint, url, headers, body, call.timeouts.connect)


async def _read_plain(call: Call, ticket: Ticket, response: aiohttp.ClientResponse, unknown: Billing) -> Served:
    raw = await client.read_body(response)
    body = parse_reply(raw) if raw else None
    if raw is None or type(body) is not dict:
        is_page = "html" in response.headers.get("Content-Type", "") or (raw or b"").lstrip().startswith(b"<")
        what = "a web page" if is_page else "something that is not a JSON object of at most 64 MB"
        raise Failure(
            Kind.BROKEN,
            502,
            f"The upstream answered with {what}. Check its base_url.",
            billing="estimate" if is_page else unknown,
        )
    reply = ticket.shape.view.api.read_reply(body, ticket.target.endpoint.dialect)
    if reply.error:
        failure = failures.from_error_in_reply(reply.error, call.runtime.clock.now())
        failure.seen = reply
        raise failure
    return Served(ticket, response.headers, reply, call.settings.scrubbed(raw))
