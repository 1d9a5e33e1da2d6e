"""The ledger in SQLite: a file that the proxies of one machine may share, or memory."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict, replace

from proxy.budget.room import Balance, HoldRequest, grantable
from proxy.core.clock import NEVER, Clock
from proxy.ledger import sqlite_groups
from proxy.ledger.contract import (
    ACCOUNTS_READ,
    LEASE_SECONDS,
    LOST_KEPT_SECONDS,
    THREADS_READ,
    Amendment,
    Counter,
    Found,
    Grant,
    GroupFigures,
    Ledger,
    LedgerUnavailable,
    Lookup,
    Missed,
    Pace,
    Query,
    Records,
    Save,
    Settlement,
)
from proxy.ledger.sqlite_accounts import ADD_TOTAL, COLUMNS
from proxy.ledger.sqlite_conversations import CONVERSATION, SqliteConversations
from proxy.ledger.sqlite_database import Database
from proxy.ledger.sqlite_erasing import erase
from proxy.ledger.totals import oldest_month
from proxy.runs.conversation import Conversation, Thread

_ORDER = {"recent": "last_at", "spend": "a.nanousd"}
_STATUS = {
    "": "1",
    "running": "status = 'running' AND NOT halted",
    "finished": "status = 'finished' AND NOT halted",
    "stopped": "(halted OR status NOT IN ('running', 'finished'))",
    "unfinished": "status != 'finished'",
    "resumed": "status = 'running' AND resumes",
    "would_stop": "would_stop",
}
# Expired rows are found by walking each table a stretch at a time, which spares every write an index on expiry.
_SWEPT = ("accounts", "conversations", "threads", "open_calls", "marks", "tallies", "calls", "totals", "lost")
_SWEEP_ROWS = 500


class SqliteLedger(Ledger):
    def __init__(self, database: Database, clock: Clock) -> None:
        self._clock = clock
        self._database = database
        self._sql = self._database.execute
        self._accounts = self._database.accounts
        self._balance = self._accounts.balance
        self._owner = secrets.token_hex(8)
        self._swept_to: dict[str, Any] = dict.fromkeys(_SWEPT, -1)  # in SQLite a number sorts before any text
        self._runs = SqliteConversations(database, clock)
        self._recorded = 0  # calls since the last sweep
        self._lease_until = self._reap_from = 0.0

    @property
    def losses(self) -> int:
        return self._database.losses

    def now(self) -> float:
        return self._clock.now()

    async def find(self, lookup: Lookup) -> Found | Missed:
        return await self._database.write(self._runs.find, lookup)

    async def hold(self, request: HoldRequest) -> Grant:
        grant = await self._database.write(self._hold, request)
        return replace(grant, losses=self.losses)

    def _hold(self, request: HoldRequest) -> Grant:
        now = self.now()
        balances = {limit.account: self._balance(limit.account, now) for limit in request.limits}
        if self._sql("SELECT 1 FROM conversations WHERE key = ? AND halted", (request.conversation,)).fetchone():
            return Grant(None, balances, halted=True)
        granted, tightest = grantable(request, balances)
        if granted is None:
            return Grant(None, balances, tightest)
        if now > self._lease_until - LEASE_SECONDS / 2:
            self._renew(now)
        nanousd, tokens = request.nanousd(granted), request.tokens(granted)
        row = (request.id, self._owner, "\n".join(balances), nanousd, tokens, *request.total, *request.lost(granted))
        if self._sql(
            "INSERT OR IGNORE INTO holds VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (*row, request.tagged)
        ).rowcount:
            for limit in request.limits:
                b = balances[limit.account]
                balances[limit.account] = b = Balance(
                    b.nanousd, b.tokens, b.steps, b.held_nanousd + nanousd, b.held_tokens + tokens, b.holds + 1
                )
                self._accounts.put(limit.account, b, limit.expires_at)
        peer = self._database.look_up("SELECT 1 FROM owners WHERE key != ? AND lease_until > ?", self._owner, int(now))
        return Grant(granted, balances, tightest, has_peers=peer is not None)

    def settle(self, settlement: Settlement) -> asyncio.Future[Any]:
        return self._database.write(self._release, settlement)

    def _release(self, s: Settlement) -> bool:
        columns, key = "accounts, nanousd, tokens, period, total, tagged", (s.hold,)
        is_held = row = self._sql(f"SELECT {columns} FROM holds WHERE key = ?", key).fetchone()
        if not (row := row or self._sql(f"SELECT {columns} FROM lost WHERE key = ?", key).fetchone()):
            return False
        self._sql(f"DELETE FROM {'holds' if is_held else 'lost'} WHERE key = ?", key)
        accounts, nanousd, tokens, day, total, group = row
        estimated = s.nanousd * s.is_estimated - (0 if is_held else nanousd)
        held = (-nanousd, -tokens, -1) if is_held else (0, 0, 0)
        nanousd, tokens = (s.nanousd, s.tokens) if is_held else (s.nanousd - nanousd, s.tokens - tokens)
        for account in accounts.split("\n"):
            self._accounts.add(account, nanousd, tokens, s.steps * (account != s.without_steps), *held)
        self._accounts.add_cost(day, total, group, nanousd, estimated)
        return True

    async def amend(self, amendment: Amendment) -> bool:
        return await self._database.write(self._amend, amendment)

    def _amend(self, amendment: Amendment) -> bool:
        row = self._sql("SELECT accounts, nanousd, tokens FROM holds WHERE key = ?", (amendment.hold,)).fetchone()
        if row is None:
            return False
        if amendment.leaves in (accounts := row[0].split("\n")):
            accounts.remove(amendment.leaves)
            self._accounts.add(amendment.leaves, 0, 0, 0, -row[1], -row[2], -1)
        self._sql(
            "UPDATE holds SET accounts = ?, lost_nanousd = ?, lost_tokens = ? WHERE key = ?",
            ("\n".join(accounts), *amendment.lost, amendment.hold),
        )
        return True

    async def save(self, save: Save) -> dict[str, Balance]:
        return await self._database.write(self._runs.save, save)

    async def upkeep(self) -> int:
        await self._database.follow_path()
        # The walk must outpace the tables' growth, or it would never come round to their oldest rows again.
        least, self._recorded = 1 + 4 * self._recorded // _SWEEP_ROWS, 0
        for table in _SWEPT:
            for stretches in range(1, least + 20):
                if not await self._database.write(self._sweep, table) and stretches >= least:
                    break
        await self._change(
            f"DELETE FROM groups WHERE (key, name) IN (SELECT key, name FROM groups WHERE key < ? LIMIT {_SWEEP_ROWS})",
            oldest_month(self.now()),
        )
        charged = await self._database.write(self._reap)  # the last write, so that no failure hides its charge
        await self._database.checkpoint()
        return charged

    async def reconcile(self, holds: Sequence[str]) -> tuple[int, list[str]]:
        def write() -> tuple[int, list[str]]:
            ids = json.dumps(list(holds))
            unknown = self._sql(
                "SELECT value FROM json_each(?) "
                "WHERE value NOT IN (SELECT key FROM holds) AND value NOT IN (SELECT key FROM lost)", (ids,),
            ).fetchall()  # fmt: skip
            charged = self._lose("owner = ? AND key NOT IN (SELECT value FROM json_each(?))", self._owner, ids)
            return charged, [id for (id,) in unknown]

        return await self._database.write(write)

    def _renew(self, now: float) -> None:
        if self._lease_until and now > self._lease_until - LEASE_SECONDS / 2:
            self._reap_from = now + LEASE_SECONDS  # whatever kept us from renewing may have kept the others too
        self._lease_until = now + LEASE_SECONDS
        self._sql("REPLACE INTO owners VALUES (?, ?)", (self._owner, self._lease_until))

    def _reap(self) -> int:
        now = self.now()
        self._renew(now)
        if now < self._reap_from:
            return 0
        self._sql("DELETE FROM owners WHERE lease_until < ?", (now,))
        return self._lose("owner NOT IN (SELECT key FROM owners)")

    def _lose(self, which: str, *parameters: str) -> int:
        orphans = self._sql(
            f"SELECT key, accounts, lost_nanousd, lost_tokens, period, total, tagged FROM holds WHERE {which}",
            parameters,
        ).fetchall()
        for row in orphans:
            self._release(Settlement(row[0], row[2], row[3], is_estimated=True))
            kept = (*row[:6], self.now() + LOST_KEPT_SECONDS, row[6])
            self._sql("REPLACE INTO lost VALUES (?, ?, ?, ?, ?, ?, ?, ?)", kept)
        return sum(row[2] for row in orphans)

    def _sweep(self, table: str) -> bool:
        """Whether this stretch had expired rows, and more of the table is left."""
        self._accounts.flush()
        start = self._swept_to[table]
        row = self._sql(
            f"SELECT key FROM {table} WHERE key > ? ORDER BY key LIMIT 1 OFFSET {_SWEEP_ROWS}", (start,)
        ).fetchone()
        end = row[0] if row else b""  # and a blob sorts after it
        self._swept_to[table] = end if row else -1
        unheld = "AND holds = 0" * (table == "accounts")
        deleted = self._sql(
            f"DELETE FROM {table} WHERE key > ? AND key <= ? AND expires_at <= ? {unheld}",
            (start, end, self.now()),
        )
        return bool(row and deleted.rowcount)

    async def count(self, counter: Counter) -> int:
        return (await self._database.write(self._runs.count, counter))[0]

    def pace(self, pace: Pace) -> asyncio.Future[float]:
        return self._database.write(self._pace, pace)

    def _pace(self, pace: Pace) -> float:
        """Each rate's next free moment is a row of `tallies` that expires then."""
        now, keys = self.now(), (f"{pace.key}/requests", f"{pace.key}/tokens")
        stored = dict(self._sql("SELECT key, expires_at FROM tallies WHERE key IN (?, ?)", keys))
        free = [max(now, stored.get(key, 0)) for key in keys]
        if pace.horizon is None or max(free) - now <= pace.horizon:
            starts = free if pace.horizon is None else [max(free)] * 2
            ends = starts[0] + pace.request_seconds, starts[1] + pace.token_seconds
            self._database.db.executemany("REPLACE INTO tallies VALUES (?, 0, ?)", zip(keys, ends, strict=True))
        return float(max(free) - now)

    async def knows(self, mark_keys: Sequence[str]) -> bool:
        query = "SELECT 1 FROM marks WHERE key = ? AND expires_at > ?"
        return await self._database.write(
            lambda: all(self._sql(query, (key, self.now())).fetchone() for key in mark_keys)
        )

    async def balances(self, accounts: Sequence[str]) -> dict[str, Balance]:
        return await self._database.write(lambda: self._accounts.balances(accounts, self.now()))

    async def accounts(self, prefix: str) -> dict[str, Balance]:
        rows = await self._database.read(
            f"SELECT key, {COLUMNS} FROM accounts WHERE key >= ?1 AND key < ?1 || char(127) "
            f"AND expires_at > ?2 ORDER BY nanousd DESC LIMIT {ACCOUNTS_READ}",
            (prefix, self.now()),
        )
        return {row[0]: Balance(*row[1:]) for row in rows}

    async def conversations(self, ids: Sequence[str]) -> list[Conversation]:
        rows = await self._database.read(
            f"SELECT {CONVERSATION} FROM conversations c "
            "WHERE key IN (SELECT value FROM json_each(?)) AND expires_at > ?",
            (json.dumps(list(ids)), self.now()),
        )
        return [Conversation(*row) for row in rows]

    async def threads(self, conversation: str) -> list[Thread]:
        rows = await self._database.read(
            "SELECT id, kind, parent, started_at, status FROM threads WHERE key = ? AND expires_at > ? "
            f"ORDER BY started_at, rowid LIMIT {THREADS_READ}",
            (conversation, self.now()),
        )
        return [Thread(*row) for row in rows]

    async def matching(self, query: Query) -> list[str]:
        join = "LEFT JOIN accounts a USING (key)" if query.sort == "spend" else ""
        rows = await self._database.read(
            f"SELECT c.key FROM conversations c {join} WHERE c.expires_at > :now AND last_at >= :active_since "
            "AND started_at < :started_before AND :agent IN ('', agent) AND instr(tags, :tag) "
            f"AND (instr(c.key, :text) = 1 OR instr(lower(label), :text)) AND {_STATUS[query.status]} "
            f"ORDER BY {_ORDER[query.sort]} DESC, last_at DESC, c.key LIMIT :limit OFFSET :offset",
            asdict(query) | {"now": self.now()},
        )
        return [id for (id,) in rows]

    async def _change(self, sql: str, *parameters: Any) -> bool:
        def write() -> bool:
            self._database.forget()
            return self._sql(sql, parameters).rowcount > 0

        return await self._database.write(write)

    async def halt(self, conversation: str) -> bool:
        return await self._change(
            "UPDATE conversations SET halted = 1 WHERE key = ? AND expires_at > ?", conversation, self.now()
        )

    async def resume(self, conversation: str, add_nanousd: int) -> bool:
        return await self._change(
            "UPDATE conversations SET halted = 0, status = iif(status = 'finished', status, 'running'), "
            "resumes = resumes + 1, "
            "granted_nanousd = granted_nanousd + ? WHERE key = ? AND expires_at > ?",
            add_nanousd, conversation, self.now(),
        )  # fmt: skip

    async def pause(self, agent: str, paused: bool) -> None:
        await self._change("REPLACE INTO paused VALUES (?)" if paused else "DELETE FROM paused WHERE key = ?", agent)

    async def paused_agents(self) -> set[str]:
        return {row[0] for row in await self._database.read("SELECT key FROM paused")}

    async def record(self, records: Records) -> None:
        def write() -> None:
            self._database.db.executemany("INSERT INTO calls VALUES (NULL, ?, ?, ?)", records.calls)
            expiry = records.brief_periods
            self._database.db.executemany(
                ADD_TOTAL, [(*key, value, expiry.get(key[0], NEVER)) for key, value in records.totals.items()]
            )
            sqlite_groups.add(self._database, records.groups)

        self._recorded += len(records.calls)
        await self._database.write(write)

    async def calls(self, conversation: str, most: int) -> list[bytes]:
        rows = await self._database.read(
            "SELECT record FROM calls WHERE conversation = ? AND expires_at > ? ORDER BY key DESC LIMIT ?",
            (conversation, self.now(), most),
        )
        return [row[0] for row in reversed(rows)]

    async def totals(self, periods: Sequence[str]) -> Mapping[str, Mapping[str, int]]:
        totals: dict[str, dict[str, int]] = {period: {} for period in periods}
        query = "SELECT key, name, value FROM totals WHERE key IN (SELECT value FROM json_each(?))"
        for period, name, value in await self._database.read(query, (json.dumps(list(periods)),)):
            totals[period][name] = value
        return totals

    def groups(self, period: str, tag: str = "") -> AsyncIterator[Sequence[GroupFigures]]:
        return sqlite_groups.read(self._database, period, tag)

    async def merge_groups(self, period: str, into: Mapping[str, str]) -> None:
        await self._database.write(sqlite_groups.merge, self._database, period, into)

    async def override(self, name: str, max_nanousd: int | None) -> None:
        if max_nanousd is None:
            await self._change("DELETE FROM overrides WHERE key = ?", name)
        else:
            await self._change("REPLACE INTO overrides VALUES (?, ?)", name, max_nanousd)

    async def overrides(self, names: Sequence[str]) -> dict[str, int]:
        return await self._database.write(self._runs.overrides, names)

    async def overrides_under(self, prefix: str) -> dict[str, int]:
        query = f"SELECT * FROM overrides WHERE key >= ?1 AND key < ?1 || char(127) LIMIT {ACCOUNTS_READ}"
        return dict(await self._database.read(query, (prefix,)))

    async def erase(self, conversations: Sequence[str], suffix: str = "") -> None:
        await erase(self._database, conversations, suffix)

    async def close(self) -> None:
        with suppress(LedgerUnavailable):
            await self._change("DELETE FROM owners WHERE key = ?", self._owner)
        self._database.close()
