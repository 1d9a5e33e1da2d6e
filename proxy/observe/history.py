"""What reports and the dashboard read: each call's record, and totals that outlive conversations."""

import math
from collections import defaultdict

import msgspec

from proxy.budget.accounts import day_name
from proxy.core.chat import Usage
from proxy.ledger.contract import Ledger, LedgerUnavailable, Records, total_name
from proxy.observe.record import CallRecord

_encode = msgspec.json.Encoder().encode
_BUCKETS_PER_DOUBLING = 4  # so a percentile of latency is right to within a fifth
_MINUTES_KEPT_SECONDS = 2 * 86400
_BATCH = 500
_MOST_WAITING = 50_000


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

    def add(self, record: CallRecord, expires_at: float) -> None:
        self.count(record)
        if len(self._calls) < _MOST_WAITING:
            self._calls.append((record.conversation, _encode(record), expires_at))

    def count(self, record: CallRecord) -> None:
        """Cost is not among these daily totals: the ledger sums it as it settles."""
        totals, day, name = self._totals, day_name(record.at), total_name(record.agent, record.label, "")
        totals[day, name + record.outcome] += 1
        if record.input_tokens or record.output_tokens:
            totals[day, name + "input"] += record.input_tokens
            totals[day, name + "output"] += record.output_tokens
        if record.outcome == "ok":
            totals[day, name + "microseconds"] += int(record.seconds * 1e6)
            totals[day, f"{name}took{math.ceil(math.log2(max(1, record.seconds * 1000)) * _BUCKETS_PER_DOUBLING)}"] += 1
        if record.nanousd:
            hour = hour_period(record.at)
            totals[hour, str(int(record.at // 60))] += record.nanousd
            self._brief[hour] = record.at + _MINUTES_KEPT_SECONDS

    def correct(self, record: CallRecord, counted: Usage, true: Usage) -> None:
        day, name = day_name(record.at), total_name(record.agent, record.label, "")
        self._totals[day, name + "input"] += true.input - counted.input
        self._totals[day, name + "output"] += true.output - counted.output

    async def flush(self, ledger: Ledger) -> None:
        """Calls' records wait for the ledger to return. Totals that it may or may not have taken are not sent twice."""
        for _ in range(len(self._calls) // _BATCH + bool(self._calls or self._totals)):
            records = Records(self._calls[:_BATCH], dict(self._totals), self._brief)
            self._calls, self._brief = self._calls[_BATCH:], {}
            self._totals.clear()
            try:
                await ledger.record(records)
            except LedgerUnavailable:
                return
