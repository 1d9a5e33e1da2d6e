"""Daily totals, summed by day, model or agent."""

import calendar
import time
from collections import Counter, defaultdict

from proxy.budget.accounts import day_name, window_of
from proxy.core.json import Json
from proxy.core.money import NANO
from proxy.ledger.contract import Ledger
from proxy.observe.history import bucket_seconds

GROUPS = ("day", "model", "agent")
OUTCOMES = ("ok", "stopped", "refused", "failed", "abandoned")


async def build_report(ledger: Ledger, by: str, days: int) -> Json:
    now = ledger.now()
    wanted = [day_name(now - 86400 * back) for back in range(days)]
    this_month = [day_name(now - 86400 * back) for back in range(time.gmtime(now).tm_mday)]
    totals = await ledger.totals(sorted({*wanted, *this_month}))
    groups: defaultdict[str, Counter[str]] = defaultdict(Counter)
    everything: Counter[str] = Counter()
    for day in wanted:
        for name, value in totals[day].items():
            agent, model, what = name.split("\t")
            if what != "passed":
                groups[{"day": day, "model": model, "agent": agent}[by]][what] += value
                everything[what] += value
    order = sorted(groups) if by == "day" else sorted(groups, key=lambda group: (-groups[group]["nanousd"], group))
    spent = [sum(value for name, value in totals[day].items() if name.endswith("\tnanousd")) for day in this_month]
    return {
        "by": by, "days": days, "rows": [{by: group} | _figures(groups[group]) for group in order],
        "total": _figures(everything), "month_to_date_usd": sum(spent) / NANO,
        "month_projection_usd": round(_projection(spent, now) / NANO, 6),
    }  # fmt: skip


def _projection(spent_by_day_back: list[int], now: float) -> float:
    """At the mean rate since this month's first day with any spend, taken over at least a day."""
    first = max((back for back, spent in enumerate(spent_by_day_back) if spent), default=0)
    since = calendar.timegm((*time.gmtime(now)[:3], 0, 0, 0)) - 86400 * first
    spent = sum(spent_by_day_back)
    return spent + spent / max(86400, now - since) * (window_of("month", now)[1] - now)


def _figures(sums: Counter[str]) -> Json:
    calls, ok = sum(sums[outcome] for outcome in OUTCOMES), sums["ok"]
    return {
        "calls": calls, "success_rate": round(ok / calls, 4) if calls else None,
        "input_tokens": sums["input"], "output_tokens": sums["output"], "cost_usd": sums["nanousd"] / NANO,
        "mean_seconds": round(sums["microseconds"] / ok / 1e6, 4) if ok else None,
        "p95_seconds": _p95(sums), "stops": sums["stopped"],
    }  # fmt: skip


def _p95(sums: Counter[str]) -> float | None:
    left = 0.95 * sums["ok"]
    for bucket, count in sorted((int(what[4:]), count) for what, count in sums.items() if what.startswith("took")):
        if (left := left - count) <= 0:
            return round(bucket_seconds(bucket), 4)
    return None
