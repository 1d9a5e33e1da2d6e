"""Waiting for a place at an upstream: after its 429s, and under its configured rate."""

from proxy.budget.plan import Plan
from proxy.core.actions import Actions
from proxy.core.errors import Refusal, busy
from proxy.engine.interrupts import Overdue, Watch
from proxy.engine.services import Received, Services
from proxy.guards.verdict import Run
from proxy.ledger.holds import Hold
from proxy.upstream.pacing import BackoffGate, Gate, QueueFull, RateGate

_LIKELY_OUTPUT = 1000


class Congested(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class Place:
    """Among an upstream's open calls. A stream keeps its place until it closes."""

    def __init__(self, gate: RateGate | None = None, tokens: int = 0) -> None:
        self._gate, self._tokens, self._used = gate, tokens, 0

    def used(self, received: Received) -> None:
        usage = received.reply.usage
        self._used = usage.input + usage.output if usage else 0 if received.error else self._tokens

    def leave(self) -> None:
        if self._gate:
            self._gate.leave(self._tokens - self._used)
            self._gate = None


class Queues:
    """For one question, whose patience is counted over all its attempts."""

    def __init__(self, services: Services, run: Run, watch: Watch, actions: Actions) -> None:
        self._services, self._run, self._watch, self._actions = services, run, watch, actions
        self._unsent: Hold | None = None  # the ledger knows that it only waits, and would cost nothing if we died
        self._waited: dict[str, float] = {}  # on 429s, by deployment

    async def enter(self, plan: Plan, hold: Hold, gate: BackoffGate, time_left: float, has_fallback: bool) -> Place:
        quote, clock, retries = plan.quote, self._services.clock, self._run.rules.retries
        start, key = clock.monotonic(), quote.deployment.key
        if not gate.try_enter(0):
            patience = min(
                time_left, (1e9 if retries.max_wait is None else retries.max_wait) - sum(self._waited.values())
            )
            if has_fallback and retries.fallback_after is not None:
                patience = min(patience, retries.fallback_after - self._waited.get(key, 0))
            if (pause := gate.paused_until - start) > patience:
                raise Congested(busy("the upstream has asked for a long pause", "retries.max_wait", pause))
            try:
                await self._wait(gate, hold, 0, patience, "retries.max_wait")
            finally:
                self._waited[key] = self._waited.get(key, 0) + clock.monotonic() - start
        upstream = quote.deployment.upstream
        rate = self._services.health.rate_gate(upstream)
        tokens = quote.prompt.likely_tokens + min(hold.output_tokens, quote.wanted or _LIKELY_OUTPUT)
        if rate and not rate.try_enter(tokens):
            seconds = time_left - (clock.monotonic() - start)
            await self._wait(rate, hold, tokens, seconds, f"upstreams.{upstream.name}.rate")
        return Place(rate, tokens)

    async def may_send(self, hold: Hold) -> bool:
        """False if the hold was lost while it waited."""
        return hold is not self._unsent or await self._services.holds.amend(hold, is_sent=True)

    async def _wait(self, gate: Gate, hold: Hold, tokens: int, seconds: float, key: str) -> None:
        self._actions.add("queued")
        if hold is not self._unsent:
            self._unsent = hold
            await self._services.holds.amend(hold, is_sent=False)
        try:
            with self._watch.during(seconds):
                await gate.enter(self._run.conversation.id, tokens)
        except QueueFull:
            raise Congested(busy("the queue for this upstream is full", key)) from None
        except Overdue:
            raise Congested(busy("this call waited too long for its turn at the upstream", key)) from None
