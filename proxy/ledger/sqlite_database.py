"""Running transactions on a SQLite database without stalling the event loop."""

import asyncio
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from proxy.ledger.contract import LedgerUnavailable
from proxy.ledger.sqlite_accounts import Accounts
from proxy.ledger.sqlite_format import migrate

LOCK_PATIENCE_SECONDS = 2
T = TypeVar("T")
Write = tuple[Callable[..., Any], tuple[Any, ...], "asyncio.Future[Any]"]


def _is_locked(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


class Database:
    """Writes run on the event loop, a turn's in one transaction: they only copy pages to the system's cache."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db, self.accounts = db, Accounts(db)
        self.losses = 0
        self._looked_up: dict[tuple[str, Any], Any] = {}
        self._queue: list[Write] = []
        self._locked_since: float | None = None

    def execute(self, sql: str, parameters: Any = ()) -> sqlite3.Cursor:
        return self.db.execute(sql, parameters)

    def look_up(self, sql: str, *parameters: Any) -> Any:
        """One row, read once for all the calls in a transaction. Whatever changes such a row must `forget`."""
        if (key := (sql, parameters)) not in self._looked_up:
            self._looked_up[key] = self.db.execute(sql, parameters).fetchone()
        return self._looked_up[key]

    def forget(self) -> None:
        self._looked_up.clear()

    def write(self, operation: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        loop = asyncio.get_running_loop()
        if not self._queue:
            loop.call_soon(self._commit)
        future: asyncio.Future[T] = loop.create_future()
        self._queue.append((operation, arguments, future))
        return future

    def _commit(self) -> None:
        batch, self._queue = self._queue, []
        error = self._transact(batch)
        if error is None:
            self._locked_since = None
        elif self._will_retry(error):
            self._queue = batch
        else:
            for write in batch:
                # Where the fault is not the file's, it is one write's, and must not fail the others.
                fault = error if isinstance(error, sqlite3.OperationalError) else self._transact([write])
                if fault and not write[2].done():
                    write[2].set_exception(LedgerUnavailable(fault) if isinstance(fault, sqlite3.Error) else fault)

    def _transact(self, batch: list[Write]) -> Exception | None:
        try:
            self._begin()
            self.forget()
            results = [operation(*arguments) for operation, arguments, _ in batch]
            self.accounts.flush()
            self._end()
        except Exception as error:
            self.accounts.forget()
            with suppress(sqlite3.Error):
                self.db.execute("ROLLBACK")
            return error
        for (_, _, future), result in zip(batch, results, strict=True):
            if not future.done():
                future.set_result(result)
        return None

    def _begin(self) -> None:
        self.db.execute("BEGIN IMMEDIATE")

    def _end(self) -> None:
        self.db.execute("COMMIT")

    def _will_retry(self, error: Exception) -> bool:
        if not (isinstance(error, sqlite3.Error) and _is_locked(error)):
            return False
        loop = asyncio.get_running_loop()
        self._locked_since = self._locked_since or loop.time()
        if loop.time() - self._locked_since > LOCK_PATIENCE_SECONDS:
            self._locked_since = None
            return False
        loop.call_later(0.002, self._commit)
        return True

    async def read(self, sql: str, parameters: Any = ()) -> list[Any]:
        try:
            return self.db.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise LedgerUnavailable(error) from None

    async def follow_path(self) -> None:
        pass

    async def checkpoint(self) -> None:
        pass

    async def empty_log(self) -> None:
        pass

    def close(self) -> None:
        pass


class ReadOnly(Database):
    """For a command that reads a ledger by itself."""

    def _begin(self) -> None:
        self.db.execute("BEGIN")

    def close(self) -> None:
        self.db.close()


def in_memory() -> Database:
    """For `replay`."""
    migrate(db := sqlite3.connect(":memory:", isolation_level=None))
    return Database(db)
