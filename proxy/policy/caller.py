"""Who is calling, and under whose limits."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from msgspec import Struct

from proxy.core.errors import Refusal
from proxy.policy.schema import Rules
from proxy.policy.settings import Profile, Settings, key_digest


class Caller(Struct, frozen=True):
    settings: Settings  # a call keeps the policy that it began with
    profile: Profile
    key: str  # as sent
    is_verified: bool = False  # it is an agent's key
    headers: Mapping[str, str] = {}
    query: str = ""
    session: str = ""  # its own name for the conversation
    max_nanousd: int | None = None  # its own cap
    is_side_call: bool = False  # known only of a captured call

    @property
    def rules(self) -> Rules:
        return self.profile.rules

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
            message = f"This agent may not use that model. See {key} in the policy."
            raise Refusal("model_not_allowed", message, limit=key, status=403)
