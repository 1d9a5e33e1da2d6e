"""Erasing records from a SQLite ledger. They are found by a reader and deleted in batches, so calls go on."""

import json
from collections.abc import Sequence

from proxy.ledger.sqlite_database import Database

_BATCH = 200
_LISTED = "IN (SELECT value FROM json_each(?1))"
_OF_CONVERSATIONS = {
    "marks": ("key, taken, at, conversation", f"conversation {_LISTED}"),
    "open_calls": ("key, thread", f"substr(thread, 1, instr(thread, '/') - 1) {_LISTED}"),
    "calls": ("key", f"conversation {_LISTED}"),
    "threads": ("key, id", f"key {_LISTED}"),
    "accounts": ("key", f"substr(key, 1, instr(key || '/', '/') - 1) {_LISTED}"),
    "conversations": ("key", f"key {_LISTED}"),  # last, so that an erasure that fails can be repeated
}
_OF_SUFFIX = {
    "accounts": ("key", "substr(key, -length(?1)) = ?1"),
    "overrides": ("key", "substr(key, -length(?1)) = ?1"),
    "lost": ("key", "instr(accounts || char(10), ?1 || char(10))"),
}


async def erase(database: Database, conversations: Sequence[str], suffix: str) -> None:
    for tables, parameter in ((_OF_SUFFIX, suffix), (_OF_CONVERSATIONS, json.dumps(list(conversations)))):
        for table, (key, which) in tables.items() if parameter else ():
            rows = await database.read(f"SELECT {key} FROM {table} WHERE {which}", (parameter,))
            delete = f"DELETE FROM {table} WHERE ({key}) = ({', '.join('?' * len(key.split()))})"
            for start in range(0, len(rows), _BATCH):
                await database.write(_delete, database, delete, rows[start : start + _BATCH])
    await database.empty_log()


def _delete(database: Database, delete: str, rows: Sequence[Sequence[object]]) -> None:
    database.accounts.flush()
    database.forget()
    database.db.executemany(delete, rows)
