"""One call's context, filled in as it goes along its path."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from aiohttp import web

from proxy.apis.api import Api
from proxy.apis.view import Reply, View
from proxy.conversation.memory import Memory, Stopped
from proxy.conversation.recognise import Trail
from proxy.guards.caps import Cap
from proxy.guards.judge import Standing
from proxy.ledger.contract import Balance, Conversation, Mark, Settlement
from proxy.observe.decision import Decision
from proxy.policy.schema import Rules, Timeouts
from proxy.refusal import Refusal
from proxy.server.auth import Caller
from proxy.server.watch import Watch
from proxy.upstream.targets import Endpoint, Target

if TYPE_CHECKING:
    from proxy.server.runtime import Runtime


class Call:
    # Known once it is read:
    caller: Caller
    rules: Rules
    timeouts: Timeouts
    view: View  # as the caller sent it
    # Once it is identified:
    identity: str
    trail: Trail
    standing: Standing
    memory: Memory
    home: Endpoint  # the only upstream that may see the caller's key

    def __init__(
        self, runtime: "Runtime", request: web.BaseRequest, api: Api, agent: str | None, deployment: str | None
    ) -> None:
        self.runtime, self.request, self.api = runtime, request, api
        self.agent_in_url, self.deployment = agent, deployment
        self.settings = runtime.settings  # a call keeps the policy that it began with
        self.watch = Watch()
        self.started = runtime.clock.monotonic()
        self.decision = Decision(api=api.path)
        self.is_shadow = False
        self.callers_cap: int | None = None
        self.conversation: Conversation | None = None
        self.is_named = False  # by the caller
        self.echoes_ids = False
        self.is_barely_known = False  # by a mark that serves only a few requests
        self.is_off_ledger = False
        self.caps: list[Cap] = []
        self.balances: defaultdict[str, Balance] = defaultdict(Balance)
        self.unsettled = Settlement()
        self.marks: list[Mark] = []
        self.reply: Reply | None = None
        self.rate_limited_seconds: defaultdict[str, float] = defaultdict(float)  # by model
        self.unless_twin_since = 0.0
        self.is_saved = self.is_closed = False

    @property
    def time_left(self) -> float:
        limit = self.timeouts.reply_start
        return 1e9 if limit is None else limit - (self.runtime.clock.monotonic() - self.started)

    def gate_key(self, target: Target) -> str:
        """Stands for the provider key that a call to this model uses."""
        passes_key = target.endpoint.key is None and target.endpoint is self.home and not self.caller.is_verified
        return self.caller.identity(spends_our_key=False) if passes_key else ""

    def act(self, action: str, limit: str = "") -> None:
        name = f"would-{action}" if self.is_shadow else action
        if name not in self.decision.actions:
            self.decision.actions.append(name)
        self.decision.limit = limit or self.decision.limit

    def act_all(self, actions: Iterable[str]) -> None:
        for action in actions:
            self.act(action)

    def refuse(self, reason: Refusal | Stopped) -> None:
        """Raises it, unless in shadow mode."""
        if not self.is_shadow:
            raise reason
        cause = reason.stop if isinstance(reason, Stopped) else reason
        self.act("stop", cause.limit)
        self.decision.would_stop = self.decision.would_stop or cause.code
        if isinstance(reason, Stopped):
            self.memory.stop = reason.stop
