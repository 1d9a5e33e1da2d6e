"""A ledger in a SQLite file: doing what is slow in threads, and noticing when the file has lost a write."""

import asyncio
import secrets
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from proxy.ledger.contract import LedgerUnavailable, LedgerUnusable
from proxy.ledger.sqlite_database import Database, Write
from proxy.ledger.sqlite_opening import LOG_LIMIT, OpenFile

_WRITERS_KEPT_SECONDS = 30 * 86400


def _lacks_room(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


class SqliteFile(Database):
    """What waits for the disk (checkpoints) or reads much (reports) runs in threads with connections of their own."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._file = OpenFile(path)
        super().__init__(self._file.writer)
        self._name, self._commits = secrets.token_hex(8), 0
        self._is_closed = self._has_lost = self._has_made_room = False
        self._read_thread, self._checkpoint_thread = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def _transact(self, batch: list[Write]) -> Exception | None:
        if not self._is_closed:
            return super()._transact(batch)
        error = sqlite3.OperationalError("the file is being opened again")
        error.sqlite_errorcode = sqlite3.SQLITE_BUSY  # so writes wait, as for a lock
        return error

    def _begin(self) -> None:
        """The file counts this proxy's commits, so a new one, or one restored from a backup, has too few."""
        super()._begin()
        now, count = time.time(), "UPDATE writers SET commits = ?1 + 1, at = ?2 WHERE key = ?3 AND commits >= ?1"
        is_counted = self.execute(count, (self._commits, now, self._name)).rowcount
        self._has_lost = self._commits > 0 and not is_counted
        if not is_counted:
            self.execute("DELETE FROM writers WHERE at < ?", (now - _WRITERS_KEPT_SECONDS,))
            self.execute("REPLACE INTO writers VALUES (?, ?, ?)", (self._name, self._commits + 1, now))

    def _end(self) -> None:
        super()._end()
        self._commits += 1
        self.losses += self._has_lost
        self._has_made_room = False

    def _will_retry(self, error: Exception) -> bool:
        """After a checkpoint the log is written from its start again, and needs no new room."""
        if not _lacks_room(error):
            return super()._will_retry(error)
        self._has_made_room = not self._has_made_room
        if self._has_made_room:
            self._start_checkpoint().add_done_callback(lambda _: self._commit())
        return self._has_made_room

    async def follow_path(self) -> None:
        """If the file was deleted or replaced, goes on with what a restart would find."""
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._read_thread)  # so no read is under way
        if not self._is_closed and not self._file.is_at(self._path):
            self._is_closed = True
            await self._start_checkpoint()  # a file that was moved away is left whole
            await in_thread(self._file.abandon)
        if self._is_closed:
            try:
                self._file = await in_thread(OpenFile, self._path)
            except LedgerUnusable as error:
                raise LedgerUnavailable(error) from None
            self.db = self.accounts.db = self._file.writer
            self._is_closed = False

    async def read(self, sql: str, parameters: Any = ()) -> list[Any]:
        def run() -> list[Any]:
            return self._file.reader.execute(sql, parameters).fetchall()

        try:
            return await asyncio.get_running_loop().run_in_executor(self._read_thread, run)
        except sqlite3.Error as error:
            raise LedgerUnavailable(error) from None

    async def checkpoint(self) -> None:
        await self._start_checkpoint()

    async def empty_log(self) -> None:
        """It holds old copies of deleted rows. The first write after a checkpoint cuts it to its limit."""
        await self.write(self.execute, "PRAGMA journal_size_limit = 0")
        await self.checkpoint()
        await self.write(self.execute, "SELECT 1")
        await self.write(self.execute, LOG_LIMIT)

    def _start_checkpoint(self) -> asyncio.Future[None]:
        return asyncio.get_running_loop().run_in_executor(self._checkpoint_thread, self._file.checkpoint)

    def close(self) -> None:
        self._read_thread.shutdown()
        self._checkpoint_thread.shutdown()
        self._file.close()
