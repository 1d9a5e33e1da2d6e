"""Opening a ledger's SQLite file safely, while other processes may be doing the same."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from proxy.ledger.contract import LedgerUnusable
from proxy.ledger.sqlite_format import APPLICATION_ID, MIGRATIONS, migrate

LOG_LIMIT = "PRAGMA journal_size_limit = 67108864"
_TURN_PATIENCE_SECONDS = 5


def _connect(path: Path, timeout: float) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=timeout, isolation_level=None, check_same_thread=False)
    db.execute("PRAGMA wal_autocheckpoint = 0")  # see `OpenFile.checkpoint`
    return db


def _read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True, timeout=5, isolation_level=None)


def _inspect(path: Path, *, checks_pages: bool = True) -> None:
    """Read-only, so that a file we refuse is left as it was."""
    with closing(_read_only(path)) as db:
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
        if checks_pages and (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(" ".join(verdict.split()))


def open_to_read(path: Path) -> sqlite3.Connection:
    """An older format is brought up to date in a temporary copy, as the release that wrote it may still use it."""
    if not path.is_file():
        raise LedgerUnusable(f"there is no ledger at {path}")
    try:
        _inspect(path, checks_pages=False)
        if (db := _read_only(path)).execute("PRAGMA user_version").fetchone()[0] == len(MIGRATIONS):
            return db
        with closing(db):
            db.backup(copy := sqlite3.connect("", isolation_level=None))
        migrate(copy)
        return copy
    except sqlite3.Error as error:
        raise LedgerUnusable(f"can't read the ledger {path}: {error}") from None


def _end_leases_if_alone(path: Path) -> None:
    """An exclusive lock is had only when no other process has the file open. Then every lease's owner is dead."""
    with closing(_connect(path, 0)) as db, suppress(sqlite3.OperationalError):
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("DELETE FROM owners")


@contextmanager
def _in_turn(folder: Path) -> Iterator[None]:
    """The folder is locked, since the file may be missing and a lock file could be deleted with it."""
    with ExitStack() as stack:
        with suppress(OSError):  # not every file system can
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            deadline = time.monotonic() + _TURN_PATIENCE_SECONDS  # the holder may be frozen, or another program
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.005)
        yield


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_dev, found.st_ino


class OpenFile:
    """The connections to one file, which stay with it even if its path comes to name another."""

    def __init__(self, path: Path) -> None:
        try:
            self._path = path.resolve()  # SQLite keeps its log beside a link's target
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with _in_turn(self._path.parent), ExitStack() as opened:
                self._open(path, opened)
                self.close = opened.pop_all().close
        except (sqlite3.OperationalError, OSError) as error:
            raise LedgerUnusable(f"can't open the ledger {path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise LedgerUnusable(
                f"{path} is corrupt or not a ledger ({error}). It was left untouched: restore a backup, "
                "or move it away to start with no spend on record"
            ) from None

    def _open(self, path: Path, opened: ExitStack) -> None:
        log = Path(f"{self._path}-wal"), Path(f"{self._path}-shm")
        if path.exists():
            _inspect(path)
            _end_leases_if_alone(path)
        else:
            for name in log:  # another proxy may still be using them, with the file that was deleted
                name.unlink(missing_ok=True)
            path.touch(0o600)
        self.writer, self.reader, self._gate, self._checkpointer = (
            opened.enter_context(closing(_connect(path, timeout))) for timeout in (5, 1, 0.25, 0.05)
        )
        self.writer.execute("PRAGMA journal_mode = WAL")
        migrate(self.writer)
        for setting in ("synchronous = NORMAL", "busy_timeout = 0", "cache_size = -32000", "secure_delete = ON"):
            self.writer.execute(f"PRAGMA {setting}")
        self.writer.execute(LOG_LIMIT)
        # Some connections open the log at their first read, and by then its name might be another file's.
        for connection in (self.reader, self._gate, self._checkpointer):
            connection.execute("SELECT 1 FROM paused").fetchall()
        self._identity = _identity(path)
        self._log = {name: _identity(name) for name in log}
        self._wal = opened.enter_context(log[0].open("rb"))

    def is_at(self, path: Path) -> bool:
        with suppress(OSError):  # a folder that can't be read just now proves nothing
            return _identity(path) == self._identity
        return True

    def abandon(self) -> None:
        """Closes it and removes its log, which SQLite would apply to the file that has taken its place."""
        with _in_turn(self._path.parent), suppress(OSError):
            for name, identity in self._log.items():
                if not self.is_at(self._path) and _identity(name) == identity:
                    name.unlink(missing_ok=True)
        self.close()

    def checkpoint(self) -> None:
        """Holds the write lock meanwhile, which binds other processes too.

        SQLite before 3.51.3 can corrupt a file if one connection commits while another checkpoints. Its own blocking
        modes will not do, as they go ahead without the lock when they can't get it.
        """
        with suppress(sqlite3.Error, OSError):  # a full disk or a lock: the writers report it
            os.fsync(self._wal.fileno())  # the slow part, done before writers have to wait
            self._gate.execute("BEGIN IMMEDIATE")
            try:
                self._checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            finally:
                self._gate.rollback()
