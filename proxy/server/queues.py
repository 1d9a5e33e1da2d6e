"""An attempt's turn at its upstream."""

from types import TracebackType
from typing import Self

from proxy.apis.view import Reply
from proxy.server.attempt import Served
from proxy.server.call import Call
from proxy.server.holding import Ticket
from proxy.server.watch import Interrupted
from proxy.upstream.failures import pause_after_success
from proxy.upstream.pacing import Gate, QueueFull

_LIKELY_OUTPUT = 1000


class Congested(Exception):
    def __init__(self, reason: str, key: str, wait: float = 1) -> None:
        self.reason, self.key, self.wait = reason, key, max(1, wait)


class Turn:
    """Entering waits for it. A stream keeps its place among the concurrent calls until it closes."""

    def __init__(self, call: Call, ticket: Ticket, has_fallback: bool) -> None:
        self._call, self._ticket, self._has_fallback = call, ticket, has_fallback
        self._backoff = call.runtime.health.backoff_gate(ticket.target, call.gate_key(ticket.target))
        self._rate = None if call.is_shadow else call.runtime.health.rate_gate(ticket.target.endpoint)
        self._tokens = self._used = 0
        self._is_streaming = False

    async def __aenter__(self) -> Self:
        call, ticket = self._call, self._ticket
        if not call.is_shadow and not self._backoff.try_enter(0):
            await self._wait_out_backoff()
        if self._rate:
            self._tokens = ticket.shape.prompt.likely_tokens + min(
                ticket.output_tokens, ticket.plan.quote.wanted or _LIKELY_OUTPUT
            )
            if not self._rate.try_enter(self._tokens):
                await self._wait(self._rate, call.time_left, f"upstreams.{ticket.target.endpoint.name}.rate")
        if call.watch.reason:
            self._leave()
            call.watch.check()
        return self

    async def _wait_out_backoff(self) -> None:
        call, retries, clock = self._call, self._call.rules.retries, self._call.runtime.clock
        waited = call.rate_limited_seconds
        patience = min(call.time_left, (1e9 if retries.max_wait is None else retries.max_wait) - sum(waited.values()))
        if self._has_fallback and retries.fallback_after is not None:
            patience = min(patience, retries.fallback_after - waited[self._ticket.target.key])
        start = clock.monotonic()
        if (pause := self._backoff.paused_until - start) > patience:
            raise Congested("the upstream has asked for a long pause", "retries.max_wait", pause)
        try:
            await self._wait(self._backoff, patience, "retries.max_wait")
        finally:
            waited[self._ticket.target.key] += clock.monotonic() - start

    async def _wait(self, gate: Gate, seconds: float, key: str) -> None:
        self._call.act("queued")
        try:
            with self._call.watch.during(seconds):
                await gate.enter(self._call.decision.conversation, self._tokens)
        except QueueFull:
            raise Congested("the queue for this upstream is full", key) from None
        except Interrupted as interruption:
            if interruption.reason != "timeout":
                raise
            raise Congested("this call waited too long for its turn at the upstream", key) from None

    def served(self, served: Served) -> None:
        if pause := pause_after_success(served.headers):
            self._backoff.pause(pause)
        if served.stream and self._rate:
            self._is_streaming = True
            stream = served.stream
            stream.on_close = lambda: self._finish(stream.reader.partial)
        else:
            self._count(served.reply)

    def _count(self, reply: Reply) -> None:
        self._used = reply.usage.input + reply.usage.output if reply.usage else self._tokens

    def _finish(self, reply: Reply) -> None:
        self._count(reply)
        self._leave()

    def _leave(self) -> None:
        if self._rate:
            self._rate.leave(self._tokens - self._used)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if not self._is_streaming:
            self._leave()
