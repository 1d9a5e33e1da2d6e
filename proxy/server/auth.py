"""Who is calling, and under whose limits."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from aiohttp import web

from proxy.refusal import Refusal
from proxy.server.settings import Profile, Settings, key_digest


@dataclass(slots=True)
class Caller:
    profile: Profile
    key: str  # as sent
    is_verified: bool

    @property
    def upstream_key(self) -> str | None:
        return None if self.is_verified else self.key

    def identity(self, spends_our_key: bool) -> str:
        """Nobody has checked an unverified key that goes nowhere, so changing it must not give a new budget."""
        if self.is_verified:
            return f"agent-{self.profile.name}"
        return "shared" if spends_our_key else key_digest(self.key)[:16]

    def scope(self, every_key_is_ours: bool) -> str:
        """Of its conversations, which must not change with the model that a step asks for."""
        return f"{self.identity(every_key_is_ours)} {self.profile.name}"

    def check_model(self, model: str) -> None:
        agent = self.profile.agent
        if agent and agent.models and not any(fnmatchcase(model, glob) for glob in agent.models):
            key = f"agents.{self.profile.name}.models"
            raise Refusal(
                "model_not_allowed",
                f"This agent may not use that model. See {key} in the policy.",
                limit=key,
                status=403,
            )


def authenticate(request: web.BaseRequest, agent_name: str | None, settings: Settings) -> Caller:
    headers = request.headers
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
        return Caller(profile, key, True)
    if agent_name is not None and agent_name not in settings.agents:
        raise Refusal("unknown_agent", "The policy has no agent of that name under agents.", limit="agents", status=404)
    return Caller(settings.agents[agent_name] if agent_name else settings.default, keys[0] if keys else "", False)
