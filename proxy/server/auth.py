"""Who is calling, and under whose limits."""

from collections.abc import Mapping

from aiohttp import web

from proxy.core.errors import Refusal
from proxy.policy.caller import Caller
from proxy.policy.settings import Profile, Settings, key_digest


def authenticate(request: web.BaseRequest, agent_name: str | None, settings: Settings) -> Caller:
    headers = request.headers
    profile, key = _profile(headers, agent_name, settings)
    return Caller(settings, profile, key, bool(settings.by_key), headers, request.rel_url.raw_query_string)


def _profile(headers: Mapping[str, str], agent_name: str | None, settings: Settings) -> tuple[Profile, str]:
    """Also gives the key that chose it, or that will pay."""
    if settings.holds_keys and ("Origin" in headers or "Sec-Fetch-Site" in headers):
        raise Refusal(
            "browser_refused", "This proxy holds provider keys, so it takes no calls from web pages.", status=403
        )
    bearer = headers.get("Authorization", "").split(None, 1)
    keys = [key.strip() for key in (*bearer[-1:], headers.get("x-api-key"), headers.get("api-key")) if key]
    if settings.by_key:
        key, profile = next(
            ((key, found) for key in keys if (found := settings.by_key.get(key_digest(key)))), ("", None)
        )
        if profile is None:
            raise Refusal(
                "invalid_api_key", "This proxy needs one of its agent keys, not a provider's key.", status=401
            )
        if agent_name not in (None, profile.name):
            raise Refusal("wrong_agent", "This key belongs to another agent than the one in the URL.", status=403)
        return profile, key
    if agent_name is not None and agent_name not in settings.agents:
        raise Refusal("unknown_agent", "The policy has no agent of that name under agents.", limit="agents", status=404)
    return settings.agents[agent_name] if agent_name else settings.default, keys[0] if keys else ""
