"""Who is calling, and under whose limits."""

from collections.abc import Sequence

from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from proxy.core.errors import Refusal
from proxy.policy.caller import Caller
from proxy.policy.settings import AgentKey, Settings, key_digest
from proxy.runs import tags


def authenticate(request: web.BaseRequest, agent_name: str | None, settings: Settings, now: float) -> Caller:
    headers, query = request.headers, request.rel_url.raw_query_string
    if len(lines := headers.getall(tags.HEADER, ())) > 1:  # as a gateway may add one of its own
        headers = CIMultiDictProxy(CIMultiDict([(tags.HEADER, ",".join(lines)), *headers.items()]))
    if settings.holds_keys and ("Origin" in headers or "Sec-Fetch-Site" in headers):
        raise Refusal(
            "browser_refused", "This proxy holds provider keys, so it takes no calls from web pages.", status=403
        )
    bearer = headers.get("Authorization", "").split(None, 1)
    keys = [key.strip() for key in (*bearer[-1:], headers.get("x-api-key"), headers.get("api-key")) if key]
    if settings.needs_keys:
        key, known = _agent_key(keys, settings, now)
        if agent_name not in (None, known.profile.name):
            raise Refusal("wrong_agent", "This key belongs to another agent than the one in the URL.", status=403)
        return Caller(settings, known.profile, key, True, headers, query, known.tags)
    if agent_name is not None and agent_name not in settings.agents:
        raise Refusal("unknown_agent", "The policy has no agent of that name under agents.", limit="agents", status=404)
    profile = settings.agents[agent_name] if agent_name else settings.default
    return Caller(settings, profile, keys[0] if keys else "", False, headers, query)


def _agent_key(keys: Sequence[str], settings: Settings, now: float) -> tuple[str, AgentKey]:
    message = "This proxy needs one of its agent keys, not a provider's key."
    for key in keys:
        if known := settings.by_key.get(key_digest(key)):
            if now < known.expires_at:
                return key, known
            message = "This agent key has expired. Ask the proxy's operator for a new one."
    raise Refusal("invalid_api_key", message, status=401)
