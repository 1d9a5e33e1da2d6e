"""A ledger's SQLite file: opening it safely, and doing what is slow in threads."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from proxy.ledger.contract import LedgerUnavailable, LedgerUnusable
from proxy.ledger.sqlite_database import Database
from proxy.ledger.sqlite_format import APPLICATION_ID, MIGRATIONS

_RESTART_WAL_PAGES = 4000


def _connect(path: Path, timeout: float) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=timeout, isolation_level=None, check_same_thread=False)


def _inspect(path: Path) -> None:
    """Read-only, so that a file we refuse is left as it was."""
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True, timeout=5)) as db:
        (application,) = db.execute("PRAGMA application_id").fetchone()
        (version,) = db.execute("PRAGMA user_version").fetchone()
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


def _end_leases_if_alone(path: Path) -> None:
    """An exclusive lock is had only when no other process has the file open. Then every lease's owner is dead."""
    with closing(_connect(path, 0)) as db, suppress(sqlite3.OperationalError):
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("DELETE FROM owners")


class SqliteFile(Database):
    """What waits for the disk (checkpoints) or reads much (reports) runs in threads with connections of their own."""

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                _inspect(path)
                _end_leases_if_alone(path)
            else:
                path.touch(0o600)
            db = _connect(path, 5)
            db.execute("PRAGMA journal_mode = WAL")
            super().__init__(db)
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
        self._read_thread, self._checkpoint_thread = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def read(self, sql: str, parameters: Any = ()) -> list[Any]:
        def run() -> list[Any]:
            return self._reader.execute(sql, parameters).fetchall()

        try:
            return await asyncio.get_running_loop().run_in_executor(self._read_thread, run)
        except sqlite3.Error:
            raise LedgerUnavailable() from None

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
