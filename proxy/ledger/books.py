"""This proxy's dealings with its ledger: what it holds, what it still owes it, and who waits for room."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from proxy.ledger.contract import Balance, Grant, HoldRequest, Ledger, LedgerUnavailable, Limit, Settlement

MAX_OWED = 200_000


class Books:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.held_nanousd = 0
        self.is_reachable = True
        self.waiting = 0
        self._holds: dict[str, tuple[int, HoldRequest]] = {}
        self._unwritten: set[str] = set()  # holds that we allowed ourselves while the ledger was away
        self._owed: deque[tuple[HoldRequest | None, Settlement]] = deque()
        self._lines: dict[str, OrderedDict[asyncio.Event, None]] = {}

    @property
    def owed(self) -> int:
        return len(self._owed)

    async def hold(self, request: HoldRequest) -> Grant:
        try:
            grant = await self.ledger.hold(request)
        except LedgerUnavailable:
            self.is_reachable = False
            self._owe(None, Settlement(request.id))  # it may have been taken, with only the answer lost
            raise
        if grant.output_tokens is not None:
            self._note(request, grant.output_tokens)
        return grant

    def hold_unwritten(self, request: HoldRequest) -> None:
        """Failing open: the call goes ahead, and is charged when the ledger is back."""
        self._unwritten.add(request.id)
        self._note(request, request.most)

    def _note(self, request: HoldRequest, output_tokens: int) -> None:
        self._holds[request.id] = request.nanousd(output_tokens), request
        self.held_nanousd += request.nanousd(output_tokens)

    async def settle(self, settlement: Settlement) -> dict[str, Balance]:
        amount, request = self._holds.pop(settlement.hold, (0, None))
        try:
            if request and request.id in self._unwritten:
                self._unwritten.remove(request.id)
                self._owe(request, settlement)
                return {}
            return await self.ledger.settle(settlement)
        except LedgerUnavailable:
            self.is_reachable = False
            self._owe(None, settlement)
            return {}
        finally:
            self.held_nanousd -= amount
            for limit in request.limits if request and self._lines else ():
                self._wake(limit.account)

    def _owe(self, unwritten: HoldRequest | None, settlement: Settlement) -> None:
        if len(self._owed) < MAX_OWED or (settlement.hold and not unwritten and settlement.nanousd):
            self._owed.append((unwritten, settlement))

    async def upkeep(self) -> int:
        """Gives what dead proxies' holds were charged."""
        try:
            await self.pay_debts()
            charged = await self.ledger.upkeep()
        except LedgerUnavailable:
            self.is_reachable = False
            return 0
        self.is_reachable = True
        return charged

    async def pay_debts(self) -> None:
        while self._owed:
            unwritten, settlement = self._owed[0]
            if unwritten:
                uncapped = [Limit(limit.account, limit.expires_at) for limit in unwritten.limits]
                await self.ledger.hold(replace(unwritten, conversation="", limits=uncapped))
                self._owed[0] = None, settlement  # or a lost answer to the settlement would take the hold again
            await self.ledger.settle(settlement)
            self._owed.popleft()

    @contextmanager
    def place_in_line(self, account: str) -> Iterator[asyncio.Event]:
        """The event is set when the call is first in line and room may have come free."""
        turn = asyncio.Event()
        line = self._lines.setdefault(account, OrderedDict())
        line[turn] = None
        self.waiting += 1
        try:
            yield turn
        finally:
            self.waiting -= 1
            del line[turn]
            if line:
                self._wake(account)
            else:
                del self._lines[account]

    def _wake(self, account: str) -> None:
        if line := self._lines.get(account):
            next(iter(line)).set()

    def wake_all(self) -> None:
        """For room that another proxy freed, or a reload made."""
        for account in self._lines:
            self._wake(account)
