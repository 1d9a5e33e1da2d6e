"""What reports and the dashboard read: each call's record, and totals that outlive conversations."""

import math
from collections import defaultdict

import msgspec

from proxy.guards.caps import day_name
from proxy.ledger.contract import History, Ledger, LedgerUnavailable
from proxy.observe.decision import Decision

_encode = msgspec.json.Encoder().encode
_BUCKETS_PER_DOUBLING = 4  # so a percentile of latency is right to within a fifth
_MINUTES_KEPT_SECONDS = 2 * 86400
_BATCH = 500
_MOST_WAITING = 50_000


def total_name(agent: str, model: str, what: str) -> str:
    return f"{agent}\t{model}\t{what}"


def hour_period(at: float) -> str:
    return f"hour-{int(at // 3600)}"


def bucket_seconds(bucket: int) -> float:
    """The upper edge of a latency bucket."""
    return float(2 ** (bucket / _BUCKETS_PER_DOUBLING) / 1000)


class HistoryWriter:
    def __init__(self) -> None:
        self._calls: list[tuple[str, bytes, float]] = []
        self._totals: defaultdict[tuple[str, str], int] = defaultdict(int)
        self._brief: dict[str, float] = {}

    def add(self, decision: Decision, expires_at: float) -> None:
        self.count(decision)
        if len(self._calls) < _MOST_WAITING:
            self._calls.append((decision.conversation, _encode(decision), expires_at))

    def count(self, d: Decision) -> None:
        """Cost is not among these daily totals: the ledger sums it as it settles."""
        totals, day, name = self._totals, day_name(d.at), total_name(d.agent, d.label, "")
        totals[day, name + d.outcome] += 1
        if d.input_tokens or d.output_tokens:
            totals[day, name + "input"] += d.input_tokens
            totals[day, name + "output"] += d.output_tokens
        if d.outcome == "ok":
            totals[day, name + "microseconds"] += int(d.seconds * 1e6)
            totals[day, f"{name}took{math.ceil(math.log2(max(1, d.seconds * 1000)) * _BUCKETS_PER_DOUBLING)}"] += 1
        if d.nanousd:
            hour = hour_period(d.at)
            totals[hour, str(int(d.at // 60))] += d.nanousd
            self._brief[hour] = d.at + _MINUTES_KEPT_SECONDS

    async def flush(self, ledger: Ledger) -> None:
        """Calls' records wait for the ledger to return. Totals that it may or may not have taken are not sent twice."""
        for _ in range(len(self._calls) // _BATCH + bool(self._calls or self._totals)):
            history = History(self._calls[:_BATCH], dict(self._totals), self._brief)
            self._calls, self._brief = self._calls[_BATCH:], {}
            self._totals.clear()
            try:
                await ledger.record(history)
            except LedgerUnavailable:
                return
