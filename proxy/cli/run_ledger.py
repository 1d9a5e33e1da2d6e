"""The ledger of one `loopfuse run`: the lasting one where that can be had, and what the run keeps to itself."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from proxy.core.clock import Clock
from proxy.ledger.contract import Found, Ledger, LedgerUnusable, Lookup, Missed, Records, Seated
from proxy.ledger.open import open_ledger
from proxy.ledger.sqlite import SqliteLedger
from proxy.ledger.sqlite_database import in_memory
from proxy.ledger.sqlite_opening import AS_GUEST, AT_ONCE, NotUpgraded
from proxy.ledger.sums import Figures, day_sheet
from proxy.runs.waiting import WaitingCall


class Opened(NamedTuple):
    ledger: Ledger
    is_lasting: bool
    warnings: list[str]


async def open_for_run(location: str | None, clock: Clock, *, shares_budgets: bool) -> Opened:
    """A ledger that the user named must be sound. Shared budgets rest on it, and so are worth a wait."""
    try:
        ledger, warnings = await open_ledger(location, clock, manner=AS_GUEST if shares_budgets else AT_ONCE)
    except LedgerUnusable as error:
        if location and not isinstance(error, NotUpgraded):
            raise
        lost = "is not recorded, and shares no budget with other runs" if shares_budgets else "is not recorded"
        warning = f"this run uses a temporary ledger, so it {lost}. Its cap holds all the same. The cause: {error}"
        return Opened(SqliteLedger(in_memory(), clock), is_lasting=False, warnings=[warning])
    return Opened(ledger, is_lasting=True, warnings=warnings)


class RunLedger:
    """Stands for a `Ledger` that others use too.

    A pause is this run's own, and ends with it. It also notes what of the ledger's contents is this run's.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.totals = Figures()  # of its calls, without their cost
        self.waiting: dict[str, WaitingCall] = {}
        self._ledger = ledger
        self._paused: set[str] = set()
        self._is_starting = True

    def __getattr__(self, operation: str) -> Any:
        return getattr(self._ledger, operation)

    async def upkeep(self) -> int:
        """The first would keep the command waiting while all that has expired is swept away."""
        if self._is_starting:
            self._is_starting = False
            return 0
        return await self._ledger.upkeep()

    async def find(self, lookup: Lookup) -> Found | Missed:
        found = await self._ledger.find(lookup)
        return replace(found, paused=lookup.new.agent in self._paused) if isinstance(found, Found) else found

    async def pause(self, agent: str, paused: bool) -> None:
        if paused:
            self._paused.add(agent)
        else:
            self._paused.discard(agent)

    async def paused_agents(self) -> set[str]:
        return set(self._paused)

    async def record(self, records: Records) -> None:
        for (sheet, _), figures in records.sums.items():
            if sheet.startswith(day_sheet("")):
                self.totals += figures
        await self._ledger.record(records)

    async def begin_wait(self, call: WaitingCall) -> Seated | None:
        """Another run may have been first to ask about a shared budget, and this one's user must hear of it too."""
        seated = await self._ledger.begin_wait(call)
        if seated:
            self.waiting[call.id] = call.with_times(seated.asked_at, seated.until)
        return seated

    async def end_wait(self, call: WaitingCall) -> None:
        self.waiting.pop(call.id, None)
        await self._ledger.end_wait(call)
