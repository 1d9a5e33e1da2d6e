"""The ledger in one SQLite file. Proxies on one machine may share it."""

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from proxy.clock import Clock
from proxy.ledger.contract import (
    LEASE_SECONDS,
    NEVER,
    Balance,
    Conversation,
    Found,
    Grant,
    History,
    HoldRequest,
    Ledger,
    LedgerUnavailable,
    Lookup,
    Probe,
    Query,
    Settlement,
    Tally,
    output_room,
)
from proxy.ledger.sqlite_accounts import ADD_TOTAL, COLUMNS
from proxy.ledger.sqlite_file import SqliteFile

_CONVERSATION = (
    "c.key, agent, label, opening, started_at, last_at, c.expires_at, status, model, burn_nanousd, memory, halted, "
    "granted_nanousd, resumes, as_of"
)
_SAVE_CONVERSATION = """
    INSERT INTO conversations VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0, 0, 0, ?, ?) ON CONFLICT DO UPDATE SET
    last_at = excluded.last_at, expires_at = excluded.expires_at, status = excluded.status, model = excluded.model,
    burn_nanousd = excluded.burn_nanousd, as_of = excluded.as_of, memory = excluded.memory
    WHERE excluded.as_of >= as_of"""
_FIND_MARK = f"""
    SELECT taken, at, {_CONVERSATION} FROM marks m CROSS JOIN conversations c ON c.key = m.conversation
    WHERE m.key = ?1 AND m.expires_at > ?2 AND c.expires_at > ?2 AND (?3 = 0 OR uses < ?3) AND last_at >= ?4
    ORDER BY taken, at DESC LIMIT 1"""
_ORDER = {"recent": "last_at", "spend": "a.nanousd", "burn": "burn_nanousd"}
_STATUS = {
    "": "1",
    "running": "status = 'running' AND NOT halted",
    "finished": "status = 'finished' AND NOT halted",
    "stopped": "(halted OR status NOT IN ('running', 'finished'))",
}
# Expired rows are found by walking each table a stretch at a time, which spares every write an index on expiry.
_SWEPT = {"accounts": "AND holds = 0", "conversations": "", "marks": "", "tallies": "", "calls": "", "totals": ""}
_SWEEP_ROWS = 500


class SqliteLedger(Ledger):
    def __init__(self, path: Path, clock: Clock) -> None:
        self._clock = clock
        self._file = SqliteFile(path)
        self._sql = self._file.db.execute
        self._accounts = self._file.accounts
        self._balance = self._accounts.balance
        self._owner = secrets.token_hex(8)
        self._swept_to: dict[str, Any] = dict.fromkeys(_SWEPT, -1)  # in SQLite a number sorts before any text
        self._last_mark_at = 0.0
        self._recorded = 0  # calls since the last sweep
        self._lease_until = self._reap_from = 0.0

    def now(self) -> float:
        return self._clock.now()

    async def find(self, lookup: Lookup) -> Found:
        return await self._file.write(self._find, lookup)

    def _find(self, lookup: Lookup) -> Found:
        now, found = self.now(), Found(lookup.new, {})
        for index, probe in enumerate(lookup.probes):
            if conversation := self._take_mark(probe, now):
                found.conversation, found.probe = conversation, index
                break
        else:
            row = self._sql(f"SELECT {_CONVERSATION} FROM conversations c WHERE key = ?", (lookup.new.id,)).fetchone()
            if row and row[6] > now:
                found.conversation = Conversation(*row)
            else:
                if row:  # the caller's id again, after expiry and before the sweep
                    self._sql("DELETE FROM conversations WHERE key = ?", (lookup.new.id,))
                self._save(lookup.new)
                found.is_new = True
        own = found.conversation.id
        for account in (own, *([own + lookup.day_suffix] if lookup.day_suffix else ()), *lookup.accounts):
            found.balances[account] = self._balance(account, now)
        found.counts = [
            self._count(tally) if found.is_new or not tally.only_if_new else (0, now) for tally in lookup.tallies
        ]
        found.paused = bool(self._sql("SELECT 1 FROM paused WHERE key = ?", (lookup.new.agent,)).fetchone())
        return found

    def _take_mark(self, probe: Probe, now: float) -> Conversation | None:
        since = now - probe.active_within if probe.active_within else 0
        row = self._sql(_FIND_MARK, (probe.key, now, probe.max_uses, since)).fetchone()
        if row is None:
            return None
        self._sql(
            "UPDATE OR REPLACE marks SET taken = 1, uses = uses + 1 "
            "WHERE (key, taken, at, conversation) = (?, ?, ?, ?)",
            (probe.key, *row[:3]),
        )
        return Conversation(*row[2:])

    def _save(self, c: Conversation) -> None:
        self._sql(
            _SAVE_CONVERSATION,
            (c.id, c.agent, c.label, c.opening, c.started_at, c.last_at, c.expires_at, c.status, c.model,
             c.burn_nanousd, c.as_of, c.memory),
        )  # fmt: skip

    async def hold(self, request: HoldRequest) -> Grant:
        return await self._file.write(self._hold, request)

    def _hold(self, request: HoldRequest) -> Grant:
        now = self.now()
        balances = {limit.account: self._balance(limit.account, now) for limit in request.limits}
        if self._sql("SELECT 1 FROM conversations WHERE key = ? AND halted", (request.conversation,)).fetchone():
            return Grant(None, balances, halted=True)
        granted = request.most
        for limit in request.limits:
            granted = min(granted, output_room(request, limit, balances[limit.account]))
            if granted < request.least:
                return Grant(None, balances, limit.account)
        if now > self._lease_until - LEASE_SECONDS / 2:
            self._renew(now)
        nanousd, tokens = request.nanousd(granted), request.tokens(granted)
        row = (request.id, self._owner, "\n".join(balances), nanousd, tokens, *request.total)
        if self._sql("INSERT OR IGNORE INTO holds VALUES (?, ?, ?, ?, ?, ?, ?)", row).rowcount:
            for limit in request.limits:
                b = balances[limit.account]
                b.held_nanousd += nanousd
                b.held_tokens += tokens
                b.holds += 1
                self._accounts.put(limit.account, b, limit.expires_at)
        return Grant(granted, balances)

    async def settle(self, settlement: Settlement) -> dict[str, Balance]:
        return await self._file.write(self._settle, settlement)

    def _settle(self, settlement: Settlement) -> dict[str, Balance]:
        balances = self._release(settlement) if settlement.hold else {}
        if conversation := settlement.conversation:
            self._save(conversation)
            if settlement.unless_twin_since and self._has_twin(conversation, settlement.unless_twin_since):
                return balances
            for mark in settlement.marks:
                self._last_mark_at = at = max(self.now(), self._last_mark_at + 1e-6)  # so that twins have an order
                self._sql(
                    "REPLACE INTO marks VALUES (?, 0, ?, ?, 0, ?)", (mark.key, at, conversation.id, mark.expires_at)
                )
        return balances

    def _release(self, settlement: Settlement) -> dict[str, Balance]:
        row = self._sql(
            "SELECT accounts, nanousd, tokens, period, total FROM holds WHERE key = ?", (settlement.hold,)
        ).fetchone()
        if row is None:
            return {}
        self._sql("DELETE FROM holds WHERE key = ?", (settlement.hold,))
        accounts, held_nanousd, held_tokens, period, total = row
        balances = {account: self._balance(account, 0) for account in accounts.split("\n")}
        for account, b in balances.items():
            b.nanousd += settlement.nanousd
            b.tokens += settlement.tokens
            b.steps += settlement.steps
            b.held_nanousd -= held_nanousd
            b.held_tokens -= held_tokens
            b.holds -= 1
            self._accounts.put(account, b)
        if settlement.nanousd:
            self._accounts.costs[period, total] += settlement.nanousd
        return balances

    def _has_twin(self, conversation: Conversation, since: float) -> bool:
        self._accounts.flush()
        twin = self._sql(
            "SELECT 1 FROM (SELECT key, status, last_at FROM conversations WHERE opening = ? ORDER BY started_at DESC "
            "LIMIT 1000) c LEFT JOIN accounts a USING (key) "
            "WHERE key != ? AND status = 'running' AND (last_at >= ? OR holds > 0) LIMIT 1",
            (conversation.opening, conversation.id, since),
        )
        return twin.fetchone() is not None

    async def upkeep(self) -> int:
        charged = await self._file.write(self._reap)
        # The walk must outpace the tables' growth, or it would never come round to their oldest rows again.
        least, self._recorded = 1 + 4 * self._recorded // _SWEEP_ROWS, 0
        for table in _SWEPT:
            for stretches in range(1, least + 20):
                if not await self._file.write(self._sweep, table) and stretches >= least:
                    break
        await self._file.checkpoint()
        return charged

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
        orphans = self._sql(
            "SELECT key, nanousd, tokens FROM holds WHERE owner NOT IN (SELECT key FROM owners)"
        ).fetchall()
        for hold, nanousd, tokens in orphans:
            self._release(Settlement(hold, nanousd, tokens))
        return sum(nanousd for _, nanousd, _ in orphans)

    def _sweep(self, table: str) -> bool:
        """Whether this stretch had expired rows, and more of the table is left."""
        self._accounts.flush()
        start = self._swept_to[table]
        row = self._sql(
            f"SELECT key FROM {table} WHERE key > ? ORDER BY key LIMIT 1 OFFSET {_SWEEP_ROWS}", (start,)
        ).fetchone()
        end = row[0] if row else b""  # and a blob sorts after it
        self._swept_to[table] = end if row else -1
        deleted = self._sql(
            f"DELETE FROM {table} WHERE key > ? AND key <= ? AND expires_at <= ? {_SWEPT[table]}",
            (start, end, self.now()),
        )
        return bool(row and deleted.rowcount)

    async def count(self, tally: Tally) -> int:
        return (await self._file.write(self._count, tally))[0]

    def _count(self, tally: Tally) -> tuple[int, float]:
        now = self.now()
        row = self._sql(
            "SELECT count, expires_at FROM tallies WHERE key = ? AND expires_at > ?", (tally.key, now)
        ).fetchone()
        count, expires_at = (row[0] + 1, row[1]) if row else (1, now + tally.seconds)
        self._sql("REPLACE INTO tallies VALUES (?, ?, ?)", (tally.key, count, expires_at))
        return count, expires_at

    async def knows(self, mark_keys: Sequence[str]) -> bool:
        query = "SELECT 1 FROM marks WHERE key = ? AND expires_at > ?"
        return await self._file.write(lambda: all(self._sql(query, (key, self.now())).fetchone() for key in mark_keys))

    async def balances(self, accounts: Sequence[str]) -> dict[str, Balance]:
        return await self._file.write(lambda: {account: self._balance(account, self.now()) for account in accounts})

    async def accounts(self, prefix: str) -> dict[str, Balance]:
        rows = await self._file.read(
            f"SELECT key, {COLUMNS} FROM accounts WHERE key >= ?1 AND key < ?1 || '~' AND expires_at > ?2 "
            "ORDER BY nanousd DESC LIMIT 1000",
            (prefix, self.now()),
        )
        return {row[0]: Balance(*row[1:]) for row in rows}

    async def conversations(self, ids: Sequence[str]) -> list[Conversation]:
        rows = await self._file.read(
            f"SELECT {_CONVERSATION} FROM conversations c "
            "WHERE key IN (SELECT value FROM json_each(?)) AND expires_at > ?",
            (json.dumps(list(ids)), self.now()),
        )
        return [Conversation(*row) for row in rows]

    async def search(self, query: Query) -> list[Conversation]:
        join = "LEFT JOIN accounts a USING (key)" if query.sort == "spend" else ""
        rows = await self._file.read(
            f"SELECT c.key FROM conversations c {join} WHERE c.expires_at > ?1 AND last_at >= ?2 AND ?3 IN ('', agent) "
            f"AND {_STATUS[query.status]} ORDER BY {_ORDER[query.sort]} DESC, last_at DESC, c.key LIMIT ?4 OFFSET ?5",
            (self.now(), query.active_since, query.agent, query.limit, query.offset),
        )
        found = {conversation.id: conversation for conversation in await self.conversations([row[0] for row in rows])}
        return [found[key] for (key,) in rows if key in found]

    async def _change(self, sql: str, *parameters: Any) -> bool:
        return await self._file.write(lambda: self._sql(sql, parameters).rowcount > 0)

    async def halt(self, conversation: str) -> bool:
        return await self._change(
            "UPDATE conversations SET halted = 1 WHERE key = ? AND expires_at > ?", conversation, self.now()
        )

    async def halted(self, conversations: Sequence[str]) -> set[str]:
        query = "SELECT key FROM conversations WHERE key IN (SELECT value FROM json_each(?)) AND halted"
        return {row[0] for row in await self._file.read(query, (json.dumps(list(conversations)),))}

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
        return {row[0] for row in await self._file.read("SELECT key FROM paused")}

    async def record(self, history: History) -> None:
        def write() -> None:
            self._file.db.executemany("INSERT INTO calls VALUES (NULL, ?, ?, ?)", history.calls)
            expiry = history.brief_periods
            self._file.db.executemany(
                ADD_TOTAL, [(*key, value, expiry.get(key[0], NEVER)) for key, value in history.totals.items()]
            )

        self._recorded += len(history.calls)
        await self._file.write(write)

    async def calls(self, conversation: str, most: int) -> list[bytes]:
        rows = await self._file.read(
            "SELECT record FROM calls WHERE conversation = ? AND expires_at > ? ORDER BY key DESC LIMIT ?",
            (conversation, self.now(), most),
        )
        return [row[0] for row in reversed(rows)]

    async def totals(self, periods: Sequence[str]) -> Mapping[str, Mapping[str, int]]:
        totals: dict[str, dict[str, int]] = {period: {} for period in periods}
        query = "SELECT key, name, value FROM totals WHERE key IN (SELECT value FROM json_each(?))"
        for period, name, value in await self._file.read(query, (json.dumps(list(periods)),)):
            totals[period][name] = value
        return totals

    async def close(self) -> None:
        with suppress(LedgerUnavailable):
            await self._change("DELETE FROM owners WHERE key = ?", self._owner)
        self._file.close()
