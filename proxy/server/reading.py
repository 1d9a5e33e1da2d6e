"""From the wire to the neutral view."""

import asyncio

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from proxy.apis.body import MAX_BODY_BYTES, optional, parse_request
from proxy.policy.values import parse_usd
from proxy.pricing.money import nanousd
from proxy.refusal import Refusal, bad_request
from proxy.server.auth import authenticate
from proxy.server.call import Call

BODY_PAUSE_SECONDS = 60


async def read_body(request: web.BaseRequest) -> bytes:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise _too_large()
    content, parts, size = request.content, [], 0
    try:
        while not content.at_eof():
            if not (part := content.read_nowait()):
                async with asyncio.timeout(BODY_PAUSE_SECONDS):
                    part = await content.readany()
            parts.append(part)
            if (size := size + len(part)) > MAX_BODY_BYTES:
                raise _too_large()
    except TimeoutError:
        raise bad_request("The request body stopped arriving.", "request_timeout", 408) from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise bad_request(
            "The request body is cut short, or does not match its Content-Encoding.", "invalid_body"
        ) from None
    return b"".join(parts)


def _too_large() -> Refusal:
    return bad_request("The request body is larger than 64 MB.", "request_too_large", 413)


def admit(call: Call) -> None:
    call.caller = authenticate(call.request, call.agent_in_url, call.settings)
    call.rules = call.caller.profile.rules
    call.timeouts, call.is_shadow = call.rules.timeouts, call.rules.mode == "shadow"
    call.decision.agent = call.caller.profile.name


async def read(call: Call) -> None:
    admit(call)
    raw = await read_body(call.request)
    call.started = call.runtime.clock.monotonic()
    body = parse_request(raw)
    if call.deployment and body.get("model") != call.deployment:  # Azure goes by the URL, whatever the body says
        call.view = call.api.read(body | {"model": call.deployment})
    else:
        call.view = call.api.read(body, raw)
    if call.view.unmetered:
        call.refuse(Refusal("unguarded_endpoint", call.view.unmetered))
    call.decision.model, call.decision.stream = call.view.model, call.view.stream
    for model in (call.view.model, *(optional(body, "models", list) or ())):  # OpenRouter's own fallbacks too
        call.caller.check_model(str(model))
    if (cap := call.request.headers.get("x-loopfuse-max-usd")) is not None:
        try:
            call.callers_cap = nanousd(parse_usd(cap))
        except ValueError:
            raise bad_request("The x-loopfuse-max-usd header must be an amount in US dollars, such as 0.50.") from None
