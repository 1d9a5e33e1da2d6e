"""Accounts within one SQLite transaction. Many calls share a budget, and it is read and written once for all."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import astuple

from proxy.budget.room import UNSPENT, Balance
from proxy.core.clock import NEVER

COLUMNS = "nanousd, tokens, steps, held_nanousd, held_tokens, holds"
ADD_TOTAL = "INSERT INTO totals VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET value = value + excluded.value"


class Accounts:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self._read: dict[str, tuple[Balance, float]] = {}  # with its expiry
        self._changed: set[str] = set()
        self._costs: defaultdict[tuple[str, str], int] = defaultdict(int)
        self._group_costs: list[tuple[str, str, int, int]] = []

    def balance(self, account: str, now: float) -> Balance:
        if account not in self._read:
            row = self.db.execute(f"SELECT {COLUMNS}, expires_at FROM accounts WHERE key = ?", (account,)).fetchone()
            self._read[account] = (Balance(*row[:6]), row[6]) if row else (UNSPENT, 0)
        balance, expires_at = self._read[account]
        return balance if expires_at > now or balance.holds else UNSPENT

    def balances(self, accounts: Iterable[str], now: float) -> dict[str, Balance]:
        return {account: self.balance(account, now) for account in accounts}

    def put(self, account: str, balance: Balance, expires_at: float | None = None) -> None:
        self._read[account] = balance, self._read[account][1] if expires_at is None else expires_at
        self._changed.add(account)

    def add(self, account: str, nanousd: int, tokens: int, steps: int, held: int, held_tokens: int, holds: int) -> None:
        """To each field of its balance, unless it has been swept away."""
        if (b := self.balance(account, 0)) is not UNSPENT:
            sums = b.nanousd + nanousd, b.tokens + tokens, b.steps + steps
            sums_held = b.held_nanousd + held, b.held_tokens + held_tokens, b.holds + holds
            self.put(account, Balance(*[each if each > 0 else 0 for each in (*sums, *sums_held)]))

    def add_cost(self, day: str, total: str, group: str, nanousd: int, estimated: int) -> None:
        if nanousd:
            self._costs[day, total] += nanousd
        if estimated:
            self._costs[day, total.removesuffix("nanousd") + "estimated"] += estimated
        if group and (nanousd or estimated):
            self._group_costs.append((day, group, nanousd, estimated))

    def flush(self) -> None:
        if self._changed:
            rows = [(account, *astuple(self._read[account][0]), self._read[account][1]) for account in self._changed]
            self.db.executemany("REPLACE INTO accounts VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
        if self._costs:
            self.db.executemany(ADD_TOTAL, [(*key, nanousd, NEVER) for key, nanousd in self._costs.items()])
        if self._group_costs:
            self.db.executemany("INSERT INTO new_costs VALUES (?, ?, ?, ?)", self._group_costs)
        self.forget()

    def forget(self) -> None:
        self._read.clear()
        self._changed.clear()
        self._costs.clear()
        self._group_costs.clear()
