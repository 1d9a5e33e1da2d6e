"""Finding and saving conversations and their threads, within a SQLite transaction."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import astuple

from proxy.budget.accounts import thread_account
from proxy.budget.room import Balance
from proxy.core.clock import Clock
from proxy.ledger.contract import OPEN_CALLS_READ, Counter, Found, Lookup, Missed, Save
from proxy.ledger.sqlite_database import Database
from proxy.runs.conversation import MAIN, MARKS_READ, Conversation, Probe, StoredMark, Thread, choose_mark

CONVERSATION = (
    "c.key, agent, label, opening, started_at, last_at, c.expires_at, status, model, burn_nanousd, memory, halted, "
    "granted_nanousd, resumes, as_of, tags, would_stop"
)
_FIND_MARKS = f"""
    SELECT taken, at, uses, c.key, thread, last_at, status, {CONVERSATION}
    FROM marks m CROSS JOIN conversations c ON c.key = m.conversation
    WHERE m.key = ?1 AND m.expires_at > ?2 AND c.expires_at > ?2 AND ?3 IN ('', c.key)
    ORDER BY taken, at DESC LIMIT {MARKS_READ}"""
_SAVE_CONVERSATION = """
    INSERT INTO conversations
    VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, iif(?8 = '', 'running', ?8), ?9, ?10, 0, 0, 0, ?11, ?12, ?14, ?15)
    ON CONFLICT DO UPDATE SET last_at = ?6, expires_at = ?7, model = ?9, burn_nanousd = ?10, as_of = max(as_of, ?11),
    tags = ?14, would_stop = max(would_stop, ?15),
    status = iif(?13 AND ?11 >= as_of AND ?8 != '', ?8, status),
    memory = iif(?13 AND ?11 >= as_of AND length(?12), ?12, memory)"""
_SAVE_THREAD = """
    INSERT INTO threads VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10) ON CONFLICT DO UPDATE SET
    status = ?6, state = ?7, as_of = ?8, prompt = iif(length(?9), ?9, prompt), expires_at = ?10 WHERE ?8 >= as_of"""
_FIND_TWIN = """
    SELECT 1 FROM (SELECT key, status, last_at FROM conversations WHERE opening = ? ORDER BY started_at DESC LIMIT 1000)
    LEFT JOIN accounts USING (key)
    WHERE key != ? AND status IN ('running', 'finished') AND (last_at >= ? OR holds > 0) LIMIT 1"""


class SqliteConversations:
    def __init__(self, database: Database, clock: Clock) -> None:
        self._sql, self._accounts, self._clock = database.execute, database.accounts, clock
        self._look_up, self._last_mark_at = database.look_up, 0.0

    def find(self, lookup: Lookup) -> Found | Missed:
        now, new = self._clock.now(), lookup.new
        index, mark, row = self._take_first(lookup.probes, lookup, now)
        is_continued = mark is not None or lookup.is_thread_named
        if mark is None:
            open_calls = self._open_calls(lookup.scope, now) if lookup.reads_open_calls else []
            if open_calls or lookup.is_tentative:
                return Missed(open_calls)
            index, mark, row = self._take_first(lookup.last_probes, lookup, now)
            index += len(lookup.probes) if mark else 0
            row = row or self._read_or_start(new, now)
        conversation = Conversation(*row) if row else new
        id, thread_id = conversation.id, mark.thread if mark and not lookup.is_thread_named else lookup.thread
        thread = self._sql(
            "SELECT id, kind, parent, started_at, status, state, as_of, prompt FROM threads "
            "WHERE key = ? AND id = ? AND expires_at > ?", (id, thread_id, now),
        ).fetchone()  # fmt: skip
        if is_continued:
            self._sql("DELETE FROM open_calls WHERE key = ? AND thread = ?", (lookup.scope, f"{id}/{thread_id}"))
        accounts = [id, *[id + suffix for suffix in lookup.suffixes], *lookup.accounts]
        accounts += [thread_account(id, thread_id)] * (thread_id != MAIN)
        return Found(
            conversation, self._accounts.balances(accounts, now), index, not row,
            [(0, now) if row and each.only_if_new else self.count(each) for each in lookup.counters],
            bool(self._look_up("SELECT 1 FROM paused WHERE key = ?", new.agent)),
            thread_id, thread and Thread(*thread[:-1]), thread[-1] if thread else b"", bool(mark and mark.taken),
            self.overrides(lookup.overrides),
        )  # fmt: skip

    def overrides(self, names: Sequence[str]) -> dict[str, int]:
        query = "SELECT key, max_nanousd FROM overrides WHERE key = ?"
        return dict([row for name in names if (row := self._look_up(query, name))])

    def _take_first(self, probes: Sequence[Probe], lookup: Lookup, now: float) -> tuple[int, StoredMark | None, Any]:
        """(which probe matched, the mark that it took, that conversation's row)"""
        for index, probe in enumerate(probes):
            within = lookup.new.id if lookup.is_named else ""
            rows = self._sql(_FIND_MARKS, (probe.key, now, within)).fetchall()
            if rows and probe.unless_shared:
                others = self._sql(_FIND_MARKS, (probe.unless_shared, now, within))
                rows = rows if len({row[3] for row in others}) < 2 else []
            if rows and (mark := choose_mark(probe, marks := [StoredMark(*row[:7]) for row in rows], now)):
                self._sql(
                    "UPDATE OR REPLACE marks SET taken = 1, uses = uses + 1 "
                    "WHERE (key, taken, at, conversation) = (?, ?, ?, ?)",
                    (probe.key, mark.taken, mark.at, mark.conversation),
                )
                return index, mark, rows[marks.index(mark)][7:]
            if rows and probe.is_decisive:
                break
        return -1, None, None

    def _open_calls(self, scope: str, now: float) -> list[bytes]:
        query = "SELECT calls FROM open_calls WHERE key = ? AND expires_at > ? ORDER BY expires_at DESC LIMIT ?"
        return [row[0] for row in self._sql(query, (scope, now, OPEN_CALLS_READ))]

    def _read_or_start(self, new: Conversation, now: float) -> Any:
        row = self._sql(f"SELECT {CONVERSATION} FROM conversations c WHERE key = ?", (new.id,)).fetchone()
        if row and row[6] > now:
            return row
        if row:  # the caller's id again, after expiry and before the sweep
            self._sql("DELETE FROM conversations WHERE key = ?", (new.id,))
        self._write(new, is_current=True)
        return None

    def _write(self, c: Conversation, *, is_current: bool) -> None:
        self._sql(
            _SAVE_CONVERSATION,
            (c.id, c.agent, c.label, c.opening, c.started_at, c.last_at, c.expires_at, c.status, c.model,
             c.burn_nanousd, c.as_of if is_current else 0, c.state, is_current, c.tags, c.would_stop),
        )  # fmt: skip

    def save(self, save: Save) -> dict[str, Balance]:
        now, conversation, thread, is_current = self._clock.now(), save.conversation, save.thread, True
        if conversation and thread:
            row = save.id, *astuple(thread), save.prompt, conversation.expires_at
            is_current = self._sql(_SAVE_THREAD, row).rowcount > 0
        elif save.prompt:
            self._sql("UPDATE threads SET prompt = ? WHERE key = ? AND id = ?", (save.prompt, save.id, save.thread_id))
        if conversation:
            self._write(conversation, is_current=is_current)
        if save.open_calls:
            scope, calls, expires_at = save.open_calls
            self._sql(
                "REPLACE INTO open_calls VALUES (?, ?, ?, ?)", (scope, f"{save.id}/{save.thread_id}", calls, expires_at)
            )
        if not (conversation and save.unless_twin_since and self._has_twin(conversation, save.unless_twin_since)):
            for mark in save.marks:
                if mark.is_only:
                    self._sql("DELETE FROM marks WHERE key = ?", (mark.key,))
                self._last_mark_at = at = max(now, self._last_mark_at + 1e-6)  # so that twins have an order
                self._sql(
                    "REPLACE INTO marks VALUES (?, 0, ?, ?, 0, ?, ?)",
                    (mark.key, at, save.id, mark.expires_at, mark.thread),
                )
        return self._accounts.balances(save.accounts, now)

    def _has_twin(self, conversation: Conversation, since: float) -> bool:
        self._accounts.flush()
        return self._sql(_FIND_TWIN, (conversation.opening, conversation.id, since)).fetchone() is not None

    def count(self, counter: Counter) -> tuple[int, float]:
        now = self._clock.now()
        row = self._sql(
            "SELECT count, expires_at FROM tallies WHERE key = ? AND expires_at > ?", (counter.key, now)
        ).fetchone()
        count, expires_at = (row[0] + 1, row[1]) if row else (1, now + counter.seconds)
        self._sql("REPLACE INTO tallies VALUES (?, ?, ?)", (counter.key, count, expires_at))
        return count, expires_at
