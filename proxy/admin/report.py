"""A report: the ledger's figures for a period, summed by day, model, agent, upstream or tag."""

import asyncio
import calendar
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from datetime import date
from itertools import groupby, islice, starmap
from operator import add, itemgetter
from urllib.parse import unquote

from msgspec import Raw, defstruct

from proxy.admin.report_query import ReportQuery, month_end
from proxy.budget.accounts import day_name, window_of
from proxy.core.json import Json, encode
from proxy.core.money import NANO
from proxy.core.tags import tag_pattern
from proxy.ledger.contract import Ledger
from proxy.ledger.totals import FIGURES, TAG_MONTHS, month_of, oldest_month, read_total
from proxy.observe.history import bucket_seconds

# A row's fields after those that it is by. They are also a CSV's columns, so a release may only add to their end.
COLUMNS = (
    "calls", "success_rate", "input_tokens", "output_tokens", "cost_usd", "mean_seconds", "p95_seconds", "stops",
    "refused_calls", "cached_tokens", "cache_write_tokens", "reasoning_tokens", "estimated_usd", "estimated_share",
    "would_stops", "would_refuse_calls", "would_save_usd",
)  # fmt: skip
_NOTHING = (0,) * len(FIGURES)
_ROWS_AT_A_TIME = 250  # between two turns of the event loop


async def used_tags(ledger: Ledger) -> dict[str, list[str]]:
    """Each tag that the ledger has figures for, with their months."""
    months = defaultdict(list)
    for name in (await ledger.totals([TAG_MONTHS]))[TAG_MONTHS]:
        tag, month = name.split("\t")
        months[tag].append(month)
    return dict(months)


class Report:
    def __init__(self, query: ReportQuery) -> None:
        self.query, self._tags = query, query.tags
        self._sums: dict[tuple[str, ...], Sequence[int]] = {}
        self._total: Sequence[int] = _NOTHING
        # Calls by how long they took. These are not kept by tag.
        self._took: defaultdict[tuple[str, ...] | None, Counter[int]] = defaultdict(Counter)
        self._spent_by_day_back: list[int] = []
        self._now = 0.0

    async def read(self, ledger: Ledger) -> "Report":
        self._now = now = ledger.now()
        oldest = oldest_month(now)
        for day in map(date.isoformat, self.query.days):
            totals = (await ledger.totals([day]))[day]
            self._add_totals(day, totals, only_untagged=bool(self._tags) and month_of(day) >= oldest)
        for period in [period for period in self._periods() if self._tags and period >= oldest]:
            async for groups in ledger.groups(period, self._needed_tag()):
                self._add(period, [(name.split("\t"), figures) for name, figures in groups])
        this_month = [day_name(now - 86400 * back) for back in range(time.gmtime(now).tm_mday)]
        for totals in (await ledger.totals(this_month)).values():
            self._spent_by_day_back.append(sum(value for name, value in totals.items() if name.endswith("\tnanousd")))
        return self

    def _periods(self) -> Iterator[str]:
        """A month stands for its days, unless it has had days that are not wanted."""
        query = self.query
        for month, in_month in groupby(query.days, lambda day: month_of(day.isoformat())):
            days = list(in_month)
            is_whole = days[0].day == 1 and (days[-1] == month_end(days[0]) or str(days[-1]) >= day_name(self._now))
            yield from [month] if is_whole and "day" not in query.by else map(date.isoformat, days)

    def _needed_tag(self) -> str:
        """One that the ledger can filter by."""
        filters = self.query.filters
        single = [(name, *filters[name]) for name in self._tags if len(filters.get(name, ())) == 1]
        return next((tag_pattern(name, value) for name, value in single if value), "")

    def _add_totals(self, day: str, totals: Mapping[str, int], *, only_untagged: bool) -> None:
        groups: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        for name, value in totals.items():
            for group, figure in read_total(name):
                if not (group.tags and only_untagged):
                    groups[*group[:3], ""][figure] += value
        rows = [(group, [figures[name] for name in FIGURES]) for group, figures in groups.items()]
        self._add(day, [row for row in rows if any(row[1])])
        for names, figures in () if self._tags else groups.items():
            if (key := self._key(day, names)) is not None:
                took = {int(name[4:]): count for name, count in figures.items() if name.startswith("took")}
                self._took[key].update(took)
                self._took[None].update(took)

    def _add(self, period: str, groups: Iterable[tuple[Sequence[str], Sequence[int]]]) -> None:
        sums, added = self._sums, [self._total]
        for group, figures in groups:
            if (key := self._key(period, group)) is not None:
                earlier = sums.get(key)
                sums[key] = tuple(map(add, earlier, figures)) if earlier else figures
                added.append(figures)
        self._total = tuple(map(sum, zip(*added, strict=True)))

    def _key(self, day: str, group: Sequence[str]) -> tuple[str, ...] | None:
        """Of the row in which it counts, if it passes the filters."""
        agent, model, upstream, tags = group
        fields = {"day": day, "agent": agent, "model": model, "upstream": upstream}
        for name in self._tags:
            fields[name] = unquote(tags.partition(f",{name}=")[2].partition(",")[0])
        for name, values in self.query.filters.items():
            if fields[name] not in values:
                return None
        return tuple([fields[name] for name in self.query.by])

    @property
    def total(self) -> Json:
        return dict(zip(COLUMNS, _figures(self._total, self._took.get(None)), strict=True))

    async def rows(self) -> AsyncIterator[list[tuple[str | float | None, ...]]]:
        """By day if that is a field, and the dearest first. A few at a time, so that calls go on meanwhile."""
        by, sums, took = self.query.by, self._sums, self._took
        keys, costs = list(sums), [figures[0] for figures in sums.values()]
        await asyncio.sleep(0)
        order = sorted(range(len(keys)), key=costs.__getitem__, reverse=True)
        if "day" in by:
            order.sort(key=list(map(itemgetter(by.index("day")), keys)).__getitem__)
        rest = map(keys.__getitem__, islice(order, self.query.limit))
        while some := list(islice(rest, _ROWS_AT_A_TIME)):
            await asyncio.sleep(0)
            yield [key + _figures(sums[key], took.get(key) if took else None) for key in some]

    async def as_json(self) -> Json:
        query, spent = self.query, self._spent_by_day_back
        names = {f"field{at}": name for at, name in enumerate((*query.by, *COLUMNS))}  # a tag's need be no identifier
        row, rows = defstruct("Row", list(names), rename=names, gc=False), bytearray(b"[")
        async for some in self.rows():
            rows += b"," * (len(rows) > 1) + encode(list(starmap(row, some)))[1:-1]
        rows += b"]"
        return {
            "by": ",".join(query.by), "days": len(query.days), "from": query.first, "to": query.last,
            "rows": Raw(rows), "row_count": len(self._sums),
            "total": self.total, "month_to_date_usd": sum(spent) / NANO,
            "month_projection_usd": round(_projection(spent, self._now) / NANO, 6),
        }  # fmt: skip


def _projection(spent_by_day_back: list[int], now: float) -> float:
    """At the mean rate since this month's first day with any spend, taken over at least a day."""
    first = max((back for back, spent in enumerate(spent_by_day_back) if spent), default=0)
    since = calendar.timegm((*time.gmtime(now)[:3], 0, 0, 0)) - 86400 * first
    spent = sum(spent_by_day_back)
    return spent + spent / max(86400, now - since) * (window_of("month", now)[1] - now)


def _figures(sums: Sequence[int], took: Counter[int] | None) -> tuple[float | None, ...]:
    """As in `COLUMNS`."""
    (
        nanousd, estimated, ok, stopped, refused, failed, abandoned, tokens_in, cached, cache_write, tokens_out,
        reasoning, microseconds, stops, would_stops, would_refuse, would_save,
    ) = sums  # fmt: skip
    calls = ok + stopped + refused + failed + abandoned
    return (
        calls, _share(ok, calls) if calls else None, tokens_in, tokens_out, nanousd / NANO,
        microseconds // ok / 1e6 if ok else None, _p95(took) if took else None, stops, stopped + refused, cached,
        cache_write, reasoning, estimated / NANO, _share(estimated, nanousd) if estimated and nanousd else 0,
        would_stops, would_refuse, would_save / NANO,
    )  # fmt: skip


def _share(part: int, whole: int) -> float:
    return (20_000 * part + whole) // (2 * whole) / 10_000  # to four decimals, and faster than `round`


def _p95(took: Counter[int]) -> float | None:
    left = 0.95 * took.total()
    for bucket, count in sorted(took.items()):
        if (left := left - count) <= 0:
            return round(bucket_seconds(bucket), 4)
    return None
