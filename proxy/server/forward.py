"""Getting one reply: attempts, waits and fallbacks, under one deadline."""

from collections import Counter

from msgspec.structs import replace

from proxy.apis.api import Sending
from proxy.apis.view import Reply
from proxy.conversation.memory import Stopped
from proxy.refusal import Refusal, busy
from proxy.server.adjusting import Adjustments
from proxy.server.attempt import Served, attempt
from proxy.server.call import Call
from proxy.server.draft import Draft
from proxy.server.holding import Ticket, charge, reserve, settle
from proxy.server.queues import Congested, Turn
from proxy.upstream.failures import TRANSIENT, Failure, Kind
from proxy.upstream.retry import backoff
from proxy.upstream.targets import Target


async def forward(call: Call, draft: Draft) -> Served:
    return await _Forwarding(call, draft).run()


class _Forwarding:
    def __init__(self, call: Call, draft: Draft) -> None:
        self.call, self.draft, self.health = call, draft, call.runtime.health
        self.first = draft.targets[0]
        self.left = [self.first, *filter(draft.can_serve, draft.targets[1:])]
        self.count = len(self.left)
        self.failure: Failure | Refusal | None = None
        self.unaffordable: Refusal | Stopped | None = None
        self.failed: Counter[Target] = Counter()
        self.rate_limited: Counter[Target] = Counter()
        self.adjustments = Adjustments(call, draft)

    async def run(self) -> Served:
        call = self.call
        self.health.upstream(self.first.endpoint).retry_budget.earn(call.rules.retries.budget)
        while self.left:
            try:
                if served := await self._try_next():
                    return served
            finally:
                for target in self.draft.targets:
                    self.health.model(target).breaker.release(self)
        reason = self.failure or self.unaffordable
        assert reason
        raise reason

    async def _try_next(self) -> Served | None:
        call, now = self.call, self.call.runtime.clock.monotonic()
        admitted = [t for t in self.left if call.is_shadow or self.health.model(t).breaker.admits(self, now)]
        targets = admitted or self.left  # with every breaker open, trying is still better than failing unasked
        is_fallback = targets[0] is not self.first
        try:
            ticket = await reserve(call, self.draft, targets, replace(call.memory) if is_fallback else call.memory)
        except (Refusal, Stopped) as reason:
            code = reason.code if isinstance(reason, Refusal) else reason.stop.code
            if len(targets) == self.count or code not in ("budget_exceeded", "request_too_costly"):
                raise
            # A model that the budget covers is only out for now, which is no reason to stop the run.
            self.left.remove(targets[0])
            self.unaffordable = reason
            return None
        target = ticket.target
        for other in targets:
            if other is not target:
                self.health.model(other).breaker.release(self)
        has_fallback = len(targets) > 1
        sending = self.adjustments.sending(ticket)
        try:
            async with Turn(call, ticket, has_fallback) as turn:
                served = await attempt(call, self.draft, ticket, sending, self._attempt_seconds(has_fallback))
                turn.served(served)
        except Congested as congestion:
            self.failure = self.failure or busy(congestion.reason, congestion.key, congestion.wait)
            self.left.remove(target)
            return None
        except Failure as failure:
            await self._after_failure(ticket, sending, failure, has_fallback)
            return None
        finally:
            if not ticket.was_sent:
                charge(call, ticket, Reply(), "nothing")
        self._record(ticket, "ok")
        self.adjustments.worked(target)
        self._explain(ticket, sending, is_fallback)
        return served

    def _attempt_seconds(self, has_fallback: bool) -> float:
        call = self.call
        if call.is_shadow:
            return 1e9
        return min(call.time_left, call.timeouts.attempt or call.time_left / (2 if has_fallback else 1))

    def _explain(self, ticket: Ticket, sending: Sending, is_fallback: bool) -> None:
        call, plan = self.call, ticket.plan
        if is_fallback:
            call.act("fallback")
        if plan.downgraded:
            call.act("downgraded", plan.bound_by)
        if ticket.shape.trimmed:
            call.act("trimmed", "context.fit_window")
        if sending.limit is not None:
            by_policy = plan.quote.wanted != ticket.shape.view.limit and sending.limit == plan.quote.wanted
            call.act("clamped", "conversation.max_output_tokens_per_call" if by_policy else plan.bound_by)

    def _record(self, ticket: Ticket, result: str) -> None:
        call, target, now = self.call, ticket.target, self.call.runtime.clock.monotonic()
        breaker = self.health.model(target).breaker
        call.decision.attempted(target, ticket.label)
        call.runtime.metrics.attempted(target.endpoint.name, result)
        self.health.upstream(target.endpoint).record(result in TRANSIENT, now - ticket.sent_at)
        if result == "ok":
            breaker.succeeded()
        elif result in TRANSIENT and breaker.failed(self, now):
            call.runtime.alerts.breaker_open(call.settings, target.endpoint.name, ticket.label)

    async def _after_failure(self, ticket: Ticket, sending: Sending, failure: Failure, has_fallback: bool) -> None:
        call, target = self.call, ticket.target
        self._record(ticket, failure.kind)
        if failure.status == 401 and target.endpoint.key:
            failure.body, failure.code = None, "upstream_key_refused"
            failure.message = f"The upstream '{target.endpoint.name}' refused our key. Fix {target.endpoint.key_env}."
        if self.adjustments.try_another(ticket, sending, failure):
            call.act("adjusted")
            return
        if call.is_shadow:
            if failure.kind in TRANSIENT or failure.kind == Kind.RATE_LIMITED:
                call.act("retried")
            raise failure
        is_refusal = failure.kind in (Kind.REFUSED, Kind.OVERFLOW)
        if is_refusal and (target is self.first or failure.billing != "nothing"):
            raise failure
        if not (is_refusal and self.failure):  # the first model's trouble says more than a stand-in's refusal
            self.failure = failure
        if failure.kind == Kind.QUOTA:
            self.left = [other for other in self.left if other.endpoint is not target.endpoint]
        elif failure.kind == Kind.RATE_LIMITED and self._waits_out(ticket, failure):
            call.act("retried")
        elif failure.kind in TRANSIENT and (wait := self._retry_delay(target, failure, has_fallback)) is not None:
            await settle(call)
            with call.watch.during(None):
                await call.runtime.clock.sleep(wait)
            call.act("retried")
        else:
            self.left.remove(target)
        if call.time_left <= 0:
            self.left = []

    def _waits_out(self, ticket: Ticket, failure: Failure) -> bool:
        """Pauses everyone who shares this model and key. The call then queues with them, or moves on."""
        call, retries = self.call, self.call.rules.retries
        self.rate_limited[ticket.target] += 1
        wait = failure.wait or max(0.01, backoff(self.rate_limited[ticket.target], None, retries, call.runtime.random))
        if any(limit is not None and wait > limit for limit in (retries.max_wait, call.timeouts.reply_start)):
            return False  # later callers had better hear this from the provider than wait for it
        self.health.backoff_gate(ticket.target, call.gate_key(ticket.target)).rate_limited(wait)
        return True

    def _retry_delay(self, target: Target, failure: Failure, has_fallback: bool) -> float | None:
        call, retries = self.call, self.call.rules.retries
        self.failed[target] += 1
        wait = backoff(self.failed[target], failure.wait, retries, call.runtime.random)
        if self.failed[target] >= retries.attempts or wait >= call.time_left:
            return None
        if has_fallback and not self.health.model(target).breaker.is_closed:
            return None
        patience = retries.fallback_after if has_fallback else retries.max_wait
        if patience is not None and (failure.wait or 0) > patience:
            return None
        return wait if self.health.upstream(target.endpoint).retry_budget.spend(retries.budget) else None
