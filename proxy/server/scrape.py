"""The body of `/metrics`, with the totals of all workers."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest

from proxy.admin.budgets import account_rows, budget_uses
from proxy.budget.accounts import budget_cap, budget_prefix, holder_in
from proxy.core.json import Json
from proxy.ledger.contract import Ledger, LedgerUnavailable
from proxy.observe.gauges import gauges
from proxy.observe.new_series import NewSeries
from proxy.policy.schema.budgets import Budget
from proxy.policy.settings import Settings
from proxy.server.runtime import Runtime

_SENT_BY_PROMETHEUS = "X-Prometheus-Scrape-Timeout-Seconds"


@dataclass
class _Collected:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class Scrapes:
    """Answers one worker's requests for `/metrics`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._new_series = NewSeries()

    async def body(self, headers: Mapping[str, str]) -> bytes:
        runtime = self._runtime
        team = runtime.team
        budgets = []
        with suppress(LedgerUnavailable):
            budgets = await _budgets(runtime.ledger, runtime.settings) if runtime.books.is_reachable else []
        families = list(gauges(await runtime.readings(), budgets))
        # Each agent has some hundred series, so the slow parts run in a thread.
        counters = await asyncio.to_thread(self._counters)
        if _SENT_BY_PROMETHEUS in headers:
            self._new_series.start_at_zero(counters, team.folder / "scraped" if team else None)
        return await asyncio.to_thread(generate_latest, _Collected([*families, *counters]))

    def _counters(self) -> list[Metric]:
        """Histograms too. A worker's own registry also names the metrics that have no series yet."""
        team = self._runtime.team
        families = (*self._runtime.observer.metrics.registry.collect(), *(team.counters() if team else ()))
        return list({family.name: family for family in families}.values())


async def _budgets(ledger: Ledger, settings: Settings) -> list[Json]:
    uses = await budget_uses(ledger, settings)
    for use, (owner, budget) in zip(uses, settings.budgets(), strict=True):
        accounts = use["accounts"]
        if accounts and all(account["is_overridden"] for account in accounts):
            accounts = [*accounts, *await _next_spender(ledger, budget, owner, accounts)]
        # A cap of nothing shuts an account out on purpose, and must not hide the others.
        shares = [account["spent_usd"] / account["max_usd"] for account in accounts if account["max_usd"]]
        use["fullest_share"] = max(shares, default=None if budget.max_usd is None else 0)
    return uses


async def _next_spender(ledger: Ledger, budget: Budget, owner: str, listed: list[Json]) -> list[Json]:
    """The biggest spender that is not listed, if any. Of those under the policy's cap, it is the fullest."""
    now = ledger.now()
    known = {account["of"] for account in listed}
    names = await ledger.account_names(budget_prefix(budget, owner, now), len(known) + 1)
    holders = list(map(holder_in, names))
    caps = [budget_cap(budget, owner, holder, now) for holder in holders if holder not in known]
    return await account_rows(ledger, caps[:1]) if caps else []
