"""The SQLite file: its format, opening it safely, and running transactions without stalling the event loop."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from proxy.ledger.contract import LedgerUnavailable, LedgerUnusable
from proxy.ledger.sqlite_accounts import Accounts

APPLICATION_ID = 0x4C465553  # "LFUS"
LOCK_PATIENCE_SECONDS = 2
_RESTART_WAL_PAGES = 4000

# The format's version is the number of these that have run. Add to the end; never change one that was released.
MIGRATIONS = [
    """
    CREATE TABLE accounts (
        key TEXT PRIMARY KEY, nanousd INT, tokens INT, steps INT, held_nanousd INT, held_tokens INT, holds INT,
        expires_at REAL
    ) WITHOUT ROWID;
    CREATE TABLE conversations (
        key TEXT PRIMARY KEY, agent TEXT, label TEXT, opening TEXT, started_at REAL, last_at REAL, expires_at REAL,
        status TEXT, model TEXT, burn_nanousd INT, halted INT, granted_nanousd INT, resumes INT, as_of REAL,
        memory BLOB
    );
    CREATE INDEX conversations_by_opening ON conversations (opening, started_at);
    CREATE TABLE marks (
        key TEXT, taken INT, at REAL, conversation TEXT, uses INT, expires_at REAL,
        PRIMARY KEY (key, taken, at DESC, conversation)
    ) WITHOUT ROWID;
    CREATE TABLE holds (
        key TEXT PRIMARY KEY, owner TEXT, accounts TEXT, nanousd INT, tokens INT, period TEXT, total TEXT
    ) WITHOUT ROWID;
    CREATE TABLE owners (key TEXT PRIMARY KEY, lease_until REAL) WITHOUT ROWID;
    CREATE TABLE tallies (key TEXT PRIMARY KEY, count INT, expires_at REAL) WITHOUT ROWID;
    CREATE TABLE paused (key TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE calls (key INTEGER PRIMARY KEY, conversation TEXT, record BLOB, expires_at REAL);
    CREATE INDEX calls_by_conversation ON calls (conversation);
    CREATE TABLE totals (key TEXT, name TEXT, value INT, expires_at REAL, PRIMARY KEY (key, name)) WITHOUT ROWID;
    """
]

T = TypeVar("T")
_Write = tuple[Callable[..., Any], tuple[Any, ...], "asyncio.Future[Any]"]


def _connect(path: Path, timeout: float) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=timeout, isolation_level=None, check_same_thread=False)


def _is_locked(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


def _inspect(path: Path) -> None:
    """Read-only, so that a file we refuse is left as it was."""
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True, timeout=5)) as db:
        application, version = (
            db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
        )
        if application != APPLICATION_ID and db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise LedgerUnusable(
                f"{path} is another program's database, not a loopfuse ledger; choose another --ledger"
            )
        if version > len(MIGRATIONS):
            raise LedgerUnusable(
                f"{path} has ledger format {version}, from a newer loopfuse; this one reads up to {len(MIGRATIONS)}. "
                "Upgrade loopfuse, or choose another --ledger"
            )
        if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(" ".join(verdict.split()))


def _migrate(db: sqlite3.Connection) -> None:
    db.execute("BEGIN IMMEDIATE")
    for migration in MIGRATIONS[db.execute("PRAGMA user_version").fetchone()[0] :]:
        for statement in migration.split(";"):
            db.execute(statement)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
    db.execute("COMMIT")


def _end_leases_if_alone(path: Path) -> None:
    """An exclusive lock is had only when no other process has the file open. Then every lease's owner is dead."""
    with closing(_connect(path, 0)) as db, suppress(sqlite3.OperationalError):
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("DELETE FROM owners")


class SqliteFile:
    """Writes run on the event loop, all of one turn's in one transaction: they only copy pages to the system's cache.
    What waits for the disk (checkpoints) or reads much (reports) runs in threads with connections of their own."""

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                _inspect(path)
                _end_leases_if_alone(path)
            else:
                path.touch(0o600)
            self.db = _connect(path, 5)
            self.db.execute("PRAGMA journal_mode = WAL")
            _migrate(self.db)
            for setting in ("synchronous = NORMAL", "wal_autocheckpoint = 0", "busy_timeout = 0", "cache_size = -8000"):
                self.db.execute(f"PRAGMA {setting}")
            self.db.execute("PRAGMA journal_size_limit = 67108864")
            self._reader, self._checkpointer = _connect(path, 1), _connect(path, 0.05)
        except (sqlite3.OperationalError, OSError) as error:
            raise LedgerUnusable(f"can't open the ledger {path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise LedgerUnusable(
                f"{path} is corrupt or not a ledger ({error}). It was left untouched: restore a backup, "
                "or move it away to start with no spend on record"
            ) from None
        self.accounts = Accounts(self.db)
        self._read_thread, self._checkpoint_thread = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._queue: list[_Write] = []
        self._locked_since: float | None = None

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
                fault = (
                    LedgerUnavailable(error) if isinstance(error, sqlite3.OperationalError) else self._transact([write])
                )
                if fault and not write[2].done():
                    write[2].set_exception(LedgerUnavailable(fault) if isinstance(fault, sqlite3.Error) else fault)

    def _transact(self, batch: list[_Write]) -> Exception | None:
        try:
            self.db.execute("BEGIN IMMEDIATE")
            results = [operation(*arguments) for operation, arguments, _ in batch]
            self.accounts.flush()
            self.db.execute("COMMIT")
        except Exception as error:
            self.accounts.forget()
            with suppress(sqlite3.Error):
                self.db.execute("ROLLBACK")
            return error
        for (_, _, future), result in zip(batch, results, strict=True):
            if not future.done():
                future.set_result(result)
        return None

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
        def run() -> list[Any]:
            return self._reader.execute(sql, parameters).fetchall()

        try:
            return await asyncio.get_running_loop().run_in_executor(self._read_thread, run)
        except sqlite3.Error as error:
            raise LedgerUnavailable(error) from None

    async def checkpoint(self) -> None:
        def run() -> None:
            with suppress(sqlite3.OperationalError):  # a full disk or a lock: the writers report it
                pages = self._checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()[1]
                if pages > _RESTART_WAL_PAGES:  # under constant writes, a passive checkpoint never catches up
                    self._checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)")
                    self._checkpointer.execute("PRAGMA wal_checkpoint(RESTART)")

        await asyncio.get_running_loop().run_in_executor(self._checkpoint_thread, run)

    def close(self) -> None:
        self._read_thread.shutdown()
        self._checkpoint_thread.shutdown()
        for connection in (self._reader, self._checkpointer, self.db):
            connection.close()
