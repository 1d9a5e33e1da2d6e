"""This proxy's dealings with its ledger: what it holds, and what it still owes it."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Self

from proxy.budget.charge import Charge
from proxy.budget.room import Balance, HoldRequest, uncapped
from proxy.ledger.contract import Amendment, Found, Grant, Ledger, LedgerUnavailable, Lookup, Missed, Save, Settlement
from proxy.ledger.lines import Lines

MAX_OWED = 400_000


class Hold:
    """Money reserved for one attempt. Leaving its `with` block settles it, once, at the last charge given."""

    is_recorded = True

    def __init__(self, request: HoldRequest, output_tokens: int, settle: Callable[["Hold", Settlement], None]) -> None:
        self.request, self.output_tokens, self.nanousd = request, output_tokens, request.nanousd(output_tokens)
        self._settle, self._settlement = settle, Settlement(request.id)

    def charge(self, charge: Charge, *, is_step: bool = False, without_steps: str = "") -> None:
        self._settlement = Settlement(self.request.id, charge.nanousd, charge.tokens, int(is_step), without_steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._settle(self, self._settlement)


class Holds:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.held_nanousd = 0
        self.is_reachable = True
        self.lines = Lines()
        self._owed: deque[Callable[[], Awaitable[object]]] = deque()  # writes that wait for the ledger to return

    @property
    def owed(self) -> int:
        return len(self._owed)

    @property
    def waiting(self) -> int:
        return self.lines.waiting

    async def find(self, lookup: Lookup, *, fails_open: bool) -> Found | Missed | None:
        """None when the ledger is away and the call may go on without it."""
        try:
            return await self.ledger.find(lookup) if self.is_reachable or not fails_open else None
        except LedgerUnavailable:
            self.is_reachable = False
            if fails_open:
                return None
            raise

    async def take(self, request: HoldRequest) -> tuple[Hold | None, Grant]:
        try:
            grant = await self.ledger.hold(request)
        except LedgerUnavailable:
            self._owe(partial(self.ledger.settle, Settlement(request.id)))  # perhaps only the answer was lost
            raise
        return None if grant.output_tokens is None else self._open(request, grant.output_tokens, self._settle), grant

    def take_unrecorded(self, request: HoldRequest) -> Hold:
        """Failing open: the call goes ahead, and is charged when the ledger is back."""

        def owe(hold: Hold, settlement: Settlement) -> None:
            self.held_nanousd -= hold.nanousd
            self._owe(partial(self.ledger.hold, uncapped(request)), partial(self.ledger.settle, settlement))

        hold = self._open(request, request.most, owe)
        hold.is_recorded = False
        return hold

    def _open(self, request: HoldRequest, output_tokens: int, settle: Callable[[Hold, Settlement], None]) -> Hold:
        hold = Hold(request, output_tokens, settle)
        self.held_nanousd += hold.nanousd
        return hold

    def _settle(self, hold: Hold, settlement: Settlement) -> None:
        def settled(result: asyncio.Future[object]) -> None:
            self.held_nanousd -= hold.nanousd
            if result.exception():  # never dropped, or the money would stay held
                self.is_reachable = False
                self._owed.append(partial(self.ledger.settle, settlement))
            if self.lines.waiting:
                self.lines.wake(limit.account for limit in hold.request.limits)

        self.ledger.settle(settlement).add_done_callback(settled)

    async def save(self, save: Save) -> dict[str, Balance]:
        try:
            return await self.ledger.save(save)
        except LedgerUnavailable:
            self._owe(partial(self.ledger.save, save))
            return {}

    def _owe(self, *writes: Callable[[], Awaitable[object]]) -> None:
        self.is_reachable = False
        if len(self._owed) < MAX_OWED:
            self._owed += writes

    async def upkeep(self) -> int:
        """Gives what dead proxies' holds were charged."""
        try:
            while self._owed:
                await self._owed[0]()
                self._owed.popleft()
            charged = await self.ledger.upkeep()
        except LedgerUnavailable:
            self.is_reachable = False
            return 0
        self.is_reachable = True
        return charged

    def wake_all(self) -> None:
        """For room that another proxy freed, or a reload made."""
        self.lines.wake(self.lines.by_account)

    async def amend(self, hold: Hold, *, is_sent: bool, leaves: str = "") -> bool:
        """False if the hold is gone, as when this proxy was frozen and taken for dead."""
        if not hold.is_recorded:
            return True
        lost = hold.request.lost(hold.output_tokens) if is_sent else (0, 0)
        try:
            is_held = await self.ledger.amend(Amendment(hold.request.id, lost, leaves))
        except LedgerUnavailable:
            self.is_reachable = False
            return False
        self.lines.wake([leaves])
        return is_held
