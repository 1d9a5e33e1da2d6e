"""What this proxy has learned about its upstreams. It outlives a reload."""

from dataclasses import dataclass, field

from proxy.bounded import BoundedMap
from proxy.clock import Clock
from proxy.upstream.breaker import Breaker
from proxy.upstream.pacing import BackoffGate, RateGate
from proxy.upstream.quirks import Quirks
from proxy.upstream.retry import RetryBudget
from proxy.upstream.targets import Endpoint, Target


@dataclass
class ModelHealth:
    breaker: Breaker = field(default_factory=Breaker)
    quirks: Quirks = field(default_factory=Quirks)


@dataclass
class UpstreamHealth:
    retry_budget: RetryBudget = field(default_factory=RetryBudget)
    gate: RateGate | None = None
    attempts: int = 0
    failure_share: float = 0  # both lately
    seconds: float = 0

    def record(self, failed: bool, seconds: float) -> None:
        self.attempts += 1
        weight = max(0.05, 1 / self.attempts)
        self.failure_share += weight * (failed - self.failure_share)
        self.seconds += weight * (seconds - self.seconds)


class Health:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._upstreams: dict[str, UpstreamHealth] = {}
        self._models: BoundedMap[tuple[str, str, str], ModelHealth] = BoundedMap(2000)
        self._gates: BoundedMap[tuple[str, str, str], BackoffGate] = BoundedMap(2000)

    def upstream(self, endpoint: Endpoint) -> UpstreamHealth:
        return self._upstreams.get(endpoint.name) or self._upstreams.setdefault(endpoint.name, UpstreamHealth())

    def model(self, target: Target) -> ModelHealth:
        return self._models.obtain((target.endpoint.name, target.endpoint.base_url, target.name), ModelHealth)

    def backoff_gate(self, target: Target, key: str) -> BackoffGate:
        return self._gates.obtain((target.endpoint.name, target.name, key), lambda: BackoffGate(self._clock))

    def rate_gate(self, endpoint: Endpoint) -> RateGate | None:
        rate, health = endpoint.rate, self.upstream(endpoint)
        if not (rate.requests_per_minute or rate.tokens_per_minute or rate.max_concurrent):
            return None
        health.gate = health.gate or RateGate(self._clock, rate)
        health.gate.rate = rate
        return health.gate

    def open_breakers(self, upstream: str) -> int:
        return sum(key[0] == upstream and not model.breaker.is_closed for key, model in self._models.items())
