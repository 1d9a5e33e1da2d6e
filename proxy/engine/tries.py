"""Which deployment to try next, and whether to wait first."""

from collections.abc import Sequence
from math import inf

from proxy.core.errors import TOO_COSTLY, CallError, Refusal
from proxy.engine.services import Services
from proxy.policy.caller import Caller
from proxy.policy.models import Deployment
from proxy.policy.schema import Timeouts
from proxy.upstream.breaker import Trial
from proxy.upstream.failures import Failure, Kind
from proxy.upstream.pacing import BackoffGate
from proxy.upstream.retry import backoff


class Tries:
    def __init__(
        self, services: Services, caller: Caller, timeouts: Timeouts, deployments: Sequence[Deployment]
    ) -> None:
        retries = caller.rules.retries
        self.trial = Trial(caller.scope(False), timeouts, _is_shorter(timeouts, caller.settings.policy.timeouts))
        self._health, self._clock, self._retries = services.health, services.clock, retries
        self._longest_pause = min(limit for limit in (retries.max_wait, timeouts.reply_start, 1e9) if limit is not None)
        self._all, self.left = deployments, list(deployments)
        self._failure: CallError | None = None  # what the caller gets if nothing is left
        self._unaffordable: CallError | None = None
        self._failed: dict[tuple[Deployment, bool], int] = {}  # 429s are counted apart
        self._health.upstream(deployments[0].upstream).retry_budget.earn(retries.budget)

    def candidates(self) -> list[Deployment]:
        if not self.left:
            raise self._failure or self._unaffordable or AssertionError()
        now = self._clock.monotonic()
        # With every breaker open, trying is still better than failing unasked.
        return [each for each in self.left if self._health.model(each).breaker.admits(self.trial, now)] or self.left

    def release(self, keep: Deployment | None = None) -> None:
        """Gives back the turn to probe any breaker that is half open."""
        for deployment in self._all:
            if deployment is not keep:
                self._health.model(deployment).breaker.release(self.trial)

    def unaffordable(self, candidates: Sequence[Deployment], error: CallError) -> None:
        if len(candidates) == len(self._all) or error.code not in ("budget_exceeded", TOO_COSTLY):
            raise error
        # A model that the budget covers is only out for now, which is no reason to stop the run.
        self.left.remove(candidates[0])
        self._unaffordable = error

    def congested(self, deployment: Deployment, refusal: Refusal) -> None:
        self._failure = self._failure or refusal
        self.left.remove(deployment)

    def failed(
        self, deployment: Deployment, failure: Failure, gate: BackoffGate, time_left: float, has_fallback: bool
    ) -> float | None:
        """How long to wait before trying it again. None: move on."""
        is_refusal = failure.kind in (Kind.REFUSED, Kind.OVERFLOW)
        if is_refusal and (deployment is self._all[0] or failure.billing != "nothing"):
            raise failure
        if not (is_refusal and self._failure):  # the first model's trouble says more than a stand-in's refusal
            self._failure = failure
        key, retries = (deployment, failure.kind == Kind.RATE_LIMITED), self._retries
        count = self._failed[key] = self._failed.get(key, 0) + 1
        wait = backoff(count, failure.retry_after, retries, self._health.random)
        if failure.may_clear and failure.kind == Kind.RATE_LIMITED:
            wait = failure.retry_after or max(0.01, wait)
            # After a longer pause, later callers had better hear this from the provider than wait for it.
            if wait <= self._longest_pause:
                gate.rate_limited(wait)  # pauses everyone who shares this model and key; we then queue with them
                return 0
        elif failure.may_clear and count < retries.attempts and wait < time_left:
            patience = retries.fallback_after if has_fallback else retries.max_wait
            is_open = has_fallback and self._health.model(deployment).breaker.is_open_for(self.trial)
            is_worth_it = not is_open and (patience is None or (failure.retry_after or 0) <= patience)
            budget = self._health.upstream(deployment.upstream).retry_budget
            if is_worth_it and budget.spend(retries.budget, self.trial.caller):
                return wait
        out_of_quota = deployment.upstream if failure.kind == Kind.QUOTA else None
        self.left = [
            each for each in self.left if each is not deployment and each.upstream is not out_of_quota and time_left > 0
        ]
        return None


def _is_shorter(own: Timeouts, usual: Timeouts) -> bool:
    return own is not usual and any((seconds or inf) < (getattr(usual, name) or inf) for name, seconds in own)
