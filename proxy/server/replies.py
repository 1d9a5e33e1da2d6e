"""Replies and their headers."""

import math
from collections.abc import Mapping
from urllib.parse import quote

from aiohttp import web
from multidict import CIMultiDict

from proxy.apis.api import Api
from proxy.apis.body import encode
from proxy.guards.caps import tightest
from proxy.pricing.money import usd_text
from proxy.refusal import Refusal
from proxy.server.call import Call
from proxy.upstream.client import reply_headers
from proxy.upstream.failures import Failure

JSON = "application/json"
EVENTS = "text/event-stream"


def _header_text(text: str) -> str:
    return text if text.isascii() else quote(text, safe="/:@")


def headers_for(call: Call, upstream: Mapping[str, str] | None = None) -> CIMultiDict[str]:
    headers = reply_headers(upstream, call.settings.secrets) if upstream else CIMultiDict()
    decision, limit = call.decision, call.decision.limit
    if call.conversation:
        headers["x-loopfuse-conversation"] = decision.conversation
        headers["x-loopfuse-step"] = str(decision.step)
        headers["x-loopfuse-spent-usd"] = usd_text(call.balances[decision.conversation].nanousd)
        if left := tightest(call.caps, call.balances):
            headers["x-loopfuse-remaining-usd"] = usd_text(left[0])
            limit = limit or left[1].key
    if decision.answered_by:
        headers["x-loopfuse-model"] = _header_text(decision.answered_by)
    if limit:
        headers["x-loopfuse-limit"] = limit
    if decision.actions:
        headers["x-loopfuse-actions"] = ",".join(decision.actions)
    if decision.code:
        headers["x-loopfuse-code"] = decision.code
    if decision.would_stop:
        headers["x-loopfuse-would-stop"] = decision.would_stop
    if decision.estimated:
        headers["x-loopfuse-estimated"] = "true"
    return headers


def refusal_response(api: Api, refusal: Refusal, headers: CIMultiDict[str]) -> web.Response:
    headers["x-loopfuse-code"] = refusal.code
    if refusal.limit:
        headers["x-loopfuse-limit"] = refusal.limit
    if refusal.retry_after is None:
        headers["x-should-retry"] = "false"
    else:
        headers["Retry-After"] = str(max(1, math.ceil(refusal.retry_after)))
    body = encode(api.error_body(refusal.status, refusal.code, refusal.message))
    return web.Response(status=refusal.status, body=body, headers=headers, content_type=JSON)


def failure_response(call: Call, failure: Failure) -> web.Response:
    headers = headers_for(call, failure.headers)
    headers["Content-Type"] = JSON
    if not call.is_shadow:  # there we made no retries, so the client's own are still wanted
        headers["x-should-retry"] = "false"
    if failure.wait is not None:
        headers.setdefault("Retry-After", str(math.ceil(failure.wait)))
    body = failure.body or encode(call.api.error_body(failure.status, failure.code, failure.message))
    return web.Response(status=failure.status, body=call.settings.scrubbed(body), headers=headers)
