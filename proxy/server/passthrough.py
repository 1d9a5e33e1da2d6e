"""Routes that are not metered: those that cost nothing, and paid ones that the policy lets through."""

import re
import secrets
from fnmatch import fnmatchcase

import aiohttp
from aiohttp import web

from proxy.apis.body import as_dict, as_text, encode, model_name, parse_reply, parse_request
from proxy.apis.responses import RESPONSES
from proxy.conversation.recognise import id_mark
from proxy.ledger.contract import NEVER, Conversation, Mark, Settlement
from proxy.refusal import Refusal, bad_request
from proxy.server import endings
from proxy.server.call import Call
from proxy.server.identify import not_yours
from proxy.server.reading import admit, read_body
from proxy.server.replies import headers_for
from proxy.server.reporting import report
from proxy.server.stream import write_last
from proxy.server.watch import Interrupted
from proxy.upstream import client
from proxy.upstream.failures import Failure, Kind
from proxy.upstream.targets import Endpoint

_FREE = re.compile(
    r"GET /models(/.+)?|POST /moderations|(GET|POST|DELETE) /files(/[^/]+(/content)?)?"
    r"|(GET|DELETE) /responses/[^/]+(/input_items)?|POST /responses/input_tokens|POST /messages/count_tokens"
    r"|POST /conversations|(GET|DELETE) /conversations/[^/]+(/items(/[^/]+)?)?"
)
_COUNTING = ("/responses/input_tokens", "/messages/count_tokens")
_STORED = re.compile(r"/(?:responses|conversations)/([^/]+)")
_PLAIN_PATH = re.compile(r"(/(?!\.\.?(/|$))[\w.:@~+=,-]+)+", re.ASCII)


async def pass_through(call: Call, path: str) -> web.StreamResponse:
    response: web.StreamResponse | None = None
    call.decision.api, call.decision.outcome = "other", "passed"
    try:
        admit(call)
        _check_route(call, path)
        body = await read_body(call.request)
        endpoint, body, references = _destination(call, path, body)
        is_isolated = call.caller.is_verified and endpoint.key is not None
        marks = [id_mark(call.caller.scope(True), reference) for reference in references]
        if is_isolated and marks and not await call.runtime.books.ledger.knows(marks):
            raise not_yours()
        response = await _exchange(call, endpoint, path, body)
        if is_isolated and path == "/conversations" and isinstance(response, web.Response):
            await _note_owner(call, response)
    except endings.TROUBLE as trouble:
        response = await endings.end(call, trouble)
    finally:
        report(call, response.status if response is not None else 500)
    return response


def _check_route(call: Call, path: str) -> None:
    if not _PLAIN_PATH.fullmatch(path):  # an upstream might read `..` or an escape as another route
        raise bad_request("There is no such route.", "not_found", 404)
    if "Upgrade" in call.request.headers and "websocket" in call.request.headers["Upgrade"].lower():
        raise Refusal("unguarded_endpoint", "loopfuse can't meter WebSocket calls. Use plain HTTP requests.")
    if _FREE.fullmatch(f"{call.request.method} {path}"):
        return
    if not any(
        fnmatchcase(spelling, glob) for glob in call.settings.policy.passthrough for spelling in (path, f"/v1{path}")
    ):
        message = "loopfuse can't meter this route, which may cost money. To allow it, list it under passthrough."
        if path.endswith(("/chat/completions", "/responses", "/messages", "/embeddings")):
            message = (
                "loopfuse has no such route. The client's base_url should be this proxy's address and /v1, no more."
            )
        call.refuse(Refusal("unguarded_endpoint", message, limit="passthrough"))
    call.decision.actions.append("unmetered")


def _destination(call: Call, path: str, body: bytes) -> tuple[Endpoint, bytes, list[str]]:
    """Also the ids of stored state that the request names."""
    targets = call.settings.targets
    api = "responses" if path.startswith(("/responses", "/conversations")) else call.api.name
    if path in _COUNTING:
        request = parse_request(body)
        target = targets.chain(model_name(request), api)[0]
        references = RESPONSES.read(request).references if api == "responses" else ()
        return (
            target.endpoint,
            body if target.name == target.alias else encode(request | {"model": target.name}),
            list(references),
        )
    stored = _STORED.match(path)
    return targets.default(api), body, [stored[1]] if stored and stored[1] != "compact" else []


async def _exchange(call: Call, endpoint: Endpoint, path: str, body: bytes) -> web.StreamResponse:
    request, upstream = call.request, None
    headers = client.request_headers(
        request.headers.items(), endpoint, own_upstream=True, callers_key=call.caller.upstream_key, api=call.api.name
    )
    url = endpoint.url(path, request.rel_url.raw_query_string, call.deployment or "")
    call.decision.upstream = endpoint.name
    try:
        with call.watch.during(call.time_left):
            upstream = await client.send(
                call.runtime.session, request.method, endpoint, url, headers, body or None, call.timeouts.connect
            )
            if upstream.status >= 300 or "json" in upstream.content_type:
                whole = call.settings.scrubbed(await client.read_body(upstream) or b"")
                return web.Response(status=upstream.status, body=whole, headers=headers_for(call, upstream.headers))
        return await _pipe(call, upstream)
    except client.CONNECTION_ERRORS as error:
        raise client.connection_failure(error, endpoint, "nothing") from None
    except Interrupted as interruption:
        if interruption.reason != "timeout":
            raise
        raise Failure(Kind.TIMEOUT, 504, f"The upstream '{endpoint.name}' did not answer in time.") from None
    finally:
        if upstream:
            client.finish(upstream)


async def _pipe(call: Call, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
    response = web.StreamResponse(status=upstream.status, headers=headers_for(call, upstream.headers))
    try:
        await response.prepare(call.request)
        with call.watch.during(call.timeouts.idle):
            async for chunk in upstream.content.iter_any():
                await response.write(call.settings.scrubbed(chunk))
                call.watch.extend()
        await write_last(call, response, b"", end=True)
    except (Interrupted, *client.CONNECTION_ERRORS):
        call.decision.outcome = "failed"
        if transport := call.request.transport:
            transport.abort()  # so that half a file is not taken for a whole one
    return response


async def _note_owner(call: Call, response: web.Response) -> None:
    if isinstance(response.body, bytes) and (id := as_text(as_dict(parse_reply(response.body)).get("id"))):
        now, lifetime = call.runtime.books.ledger.now(), call.rules.conversation.idle_expiry
        expires_at = NEVER if lifetime is None else now + lifetime
        owner = Conversation(secrets.token_hex(8), call.decision.agent, "", "", now, now, now, "finished")
        await call.runtime.books.settle(
            Settlement(conversation=owner, marks=[Mark(id_mark(call.caller.scope(True), id), expires_at)])
        )
