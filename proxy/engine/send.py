"""One request to one upstream, over HTTP."""

from collections.abc import Awaitable

import aiohttp

from proxy.budget.charge import Billing
from proxy.core.clock import Clock
from proxy.core.errors import CallError
from proxy.core.json import parse_reply
from proxy.engine.interrupts import Overdue, Watch
from proxy.engine.services import Order, Received
from proxy.engine.stream import Stream
from proxy.policy.models import Upstream
from proxy.upstream import client, failures
from proxy.upstream.failures import Failure, Kind


async def send(session: aiohttp.ClientSession, clock: Clock, order: Order, watch: Watch) -> Received:
    """A stream that the client may see at once is given back open, at its first content."""
    request, upstream, response, stream = order.request, order.upstream, None, None
    unknown: Billing = "estimate" if request.stream else "hold"
    try:
        # A plain call goes on costing money after its client has left, so we stay to learn how much.
        with watch.during(order.seconds, outlives_client=not request.stream):
            response = await _post(session, order)
            if response.status >= 300:
                unknown = "nothing"
                raise await _refusal(response, upstream, clock.now())
            kind = response.headers.get("Content-Type", "")
            if "event-stream" not in kind and (not request.stream or "json" in kind or "html" in kind):
                return await _read_plain(order, response, unknown, clock.now())
            stream = Stream(order, response, watch, clock)
            await stream.start()
        if order.holds_back:
            return await stream.read_whole()
        headers, response = response.headers, None  # the stream keeps it open
        return Received(headers=headers, stream=stream)
    except Overdue:
        error: CallError = client.overdue(upstream, unknown)
    except client.CONNECTION_ERRORS as cause:
        # A provider that hangs up has stopped. Without a limit from the caller, the hold may be a whole budget.
        is_open_ended = unknown == "hold" and request.limit is None and not isinstance(cause, TimeoutError)
        error = client.connection_failure(cause, upstream, "estimate" if is_open_ended else unknown)
    except CallError as cause:
        error = cause
    finally:
        if response is not None:
            client.finish(response)
    return stream.received(error) if stream else Received(error=error, billing=getattr(error, "billing", unknown))


def _post(session: aiohttp.ClientSession, order: Order) -> Awaitable[aiohttp.ClientResponse]:
    caller, api, upstream = order.caller, order.request.api, order.upstream
    headers = client.request_headers(
        caller.headers.items(), upstream, own_upstream=order.is_home, callers_key=caller.upstream_key, api=api.name
    )
    headers["Content-Type"] = "application/json"
    url = upstream.url(api.path, caller.query if order.is_home else "", order.sending.model)
    body = api.wire_bytes(order.request, order.sending)
    return client.send(session, "POST", upstream, url, headers, body, order.timeouts.connect)


async def _refusal(response: aiohttp.ClientResponse, upstream: Upstream, now: float) -> Failure:
    if response.status == 401 and upstream.key:
        message = f"The upstream '{upstream.name}' refused our key. Fix {upstream.key_env}."
        return Failure(Kind.REFUSED, 401, message, code="upstream_key_refused", headers=response.headers)
    raw = await client.read_body(response, failures.MAX_ERROR_BYTES)
    return failures.from_response(response.status, raw or b"", response.headers, now)


async def _read_plain(order: Order, response: aiohttp.ClientResponse, unknown: Billing, now: float) -> Received:
    raw = await client.read_body(response)
    body = parse_reply(raw) if raw else None
    if raw is None or type(body) is not dict:
        is_page = "html" in response.headers.get("Content-Type", "") or (raw or b"").lstrip().startswith(b"<")
        what = "a web page" if is_page else "something that is not a JSON object of at most 64 MB"
        message = f"The upstream answered with {what}. Check its base_url."
        raise Failure(Kind.BROKEN, 502, message, billing="estimate" if is_page else unknown)
    reply = order.request.api.read_reply(body, order.upstream.dialect)
    if reply.error:
        failure = failures.from_error_in_reply(reply.error, now)
        return Received(reply, error=failure, billing=None if reply.usage else failure.billing)
    return Received(reply, response.headers, raw)
