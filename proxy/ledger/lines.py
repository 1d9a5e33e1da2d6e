"""Calls that wait for room in an account, in order of arrival."""

import asyncio
from collections.abc import Iterable, Mapping
from itertools import dropwhile, islice
from typing import Self

from proxy.budget.room import Balance, HoldRequest, grantable

MOST_PASSES = 16  # after that many calls have gone ahead of the first in line, the rest wait for it
_LOOKED_AT = 200


class Lines:
    def __init__(self) -> None:
        self.by_account: dict[str, dict[Waiter, None]] = {}
        self.waiting = 0

    def wake(self, accounts: Iterable[str]) -> None:
        """Room may have come free. The first in each line tries, and tells the next if it is too little."""
        for account in accounts:
            if line := self.by_account.get(account):
                next(iter(line)).turn.set()


class Waiter:
    """A call's place in line. It keeps the place until its `with` block ends."""

    request: HoldRequest

    def __init__(self, lines: Lines) -> None:
        self._lines, self._account, self.passes = lines, "", 0

    def ahead(self, request: HoldRequest) -> dict[str, "Waiter"]:
        """By account, the others that are first in line."""
        lines = self._lines.by_account
        firsts = {each.account: next(iter(lines[each.account])) for each in request.limits if each.account in lines}
        return {account: first for account, first in firsts.items() if first is not self}

    async def wait(self, account: str, request: HoldRequest, balances: Mapping[str, Balance]) -> None:
        if self._account != account:
            self.__exit__()
            self._account, self.turn = account, asyncio.Event()
            self._lines.by_account.setdefault(account, {})[self] = None
            self._lines.waiting += 1
        self.request, line = request, self._lines.by_account[account]
        if next(iter(line)).passes < MOST_PASSES:
            behind = islice(dropwhile(lambda other: other is not self, islice(line, _LOOKED_AT)), 1, None)
            if fitting := next((each for each in behind if grantable(each.request, balances)[0] is not None), None):
                fitting.turn.set()
        await self.turn.wait()
        self.turn.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if account := self._account:
            self._lines.waiting -= 1
            del self._lines.by_account[account][self]
            if not self._lines.by_account[account]:
                del self._lines.by_account[account]
            self._lines.wake([account])
