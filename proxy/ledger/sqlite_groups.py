"""The figures of tagged calls, in SQLite.

Each customer's rows lie on pages of their own, and every page that a transaction touches is written whole. So a
settlement only appends its cost to `new_costs`, which is folded in when the calls' other figures are.
"""

from collections.abc import AsyncIterator, Mapping, Sequence

import msgspec

from proxy.ledger.contract import GROUPS_READ, GroupFigures
from proxy.ledger.sqlite_database import Database
from proxy.ledger.totals import FIGURES, month_of

_ADD = "INSERT INTO groups VALUES (?, ?, {}) ON CONFLICT DO UPDATE SET {}".format(
    ", ".join("?" * len(FIGURES)), ", ".join(f"{figure} = {figure} + excluded.{figure}" for figure in FIGURES)
)
_NO_OTHER_FIGURES = (0,) * (len(FIGURES) - 2)
# One statement, so that a cost is seen once while it is being folded in. It gives one text, since a thread that builds
# many rows takes Python's lock from the calls for each of them.
_READ = f"""
    WITH stretch AS (
        SELECT * FROM groups WHERE key = ?1 AND name > ?2 AND instr(name, ?3) ORDER BY name LIMIT {GROUPS_READ}
    ), last AS (SELECT max(name) AS name FROM stretch)
    SELECT json_group_array(json_array(name, json_array({", ".join(FIGURES)}))), (SELECT name FROM last) FROM (
        SELECT * FROM stretch UNION ALL
        SELECT *, {", ".join(map(str, _NO_OTHER_FIGURES))} FROM new_costs
        WHERE name > ?2 AND name <= coalesce((SELECT name FROM last), name) AND instr(day, ?1) = 1 AND instr(name, ?3)
    )"""
_decode = msgspec.json.Decoder(list[tuple[str, tuple[int, ...]]]).decode


async def read(database: Database, period: str, tag: str) -> AsyncIterator[Sequence[GroupFigures]]:
    last = ""
    while last is not None:
        ((rows, last),) = await database.read(_READ, (period, last, tag))
        yield _decode(rows)


def add(database: Database, groups: Mapping[tuple[str, str], Sequence[int]]) -> None:
    """Also folds in the new costs."""
    database.accounts.flush()
    sums = {key: list(figures) for key, figures in groups.items()}
    costs = database.execute("SELECT day, name, sum(nanousd), sum(estimated) FROM new_costs GROUP BY 1, 2").fetchall()
    for day, name, nanousd, estimated in costs:
        for period in (day, month_of(day)):
            figures = sums.setdefault((period, name), [0] * len(FIGURES))
            figures[0], figures[1] = figures[0] + nanousd, figures[1] + estimated
    if costs:
        database.execute("DELETE FROM new_costs")
    database.db.executemany(_ADD, [(*key, *figures) for key, figures in sums.items()])


def merge(database: Database, period: str, into: Mapping[str, str]) -> None:
    add(database, {})
    for name, other in into.items():
        if row := database.execute("SELECT * FROM groups WHERE key = ? AND name = ?", (period, name)).fetchone():
            database.execute("DELETE FROM groups WHERE key = ? AND name = ?", (period, name))
            database.execute(_ADD, (period, other, *row[2:]))
