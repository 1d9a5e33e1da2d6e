"""What a thread has seen in its life, as two bounded tables of hashes. The least recent entries go first."""

from array import array
from collections.abc import Collection
from struct import Struct
from typing import NamedTuple

REMEMBERED_STEPS = 160
REMEMBERED_LINES = 768
_HASH = Struct("<I")
_SIGHTING = Struct("<5IB")


class Sighting(NamedTuple):
    """The last time that an action had a result."""

    action: int
    shape: int
    result: int
    step: int
    progress: int  # the steps that had shown something new by then
    times: int


def last_sighting(table: bytes, *key: int) -> Sighting | None:
    """`key` is an action, then perhaps a shape, and then perhaps a result."""
    at = table.rfind(b"".join(map(_HASH.pack, key)))
    return Sighting._make(_SIGHTING.unpack_from(table, at)) if at >= 0 and not at % _SIGHTING.size else None


def with_sighting(table: bytes, sighting: Sighting, replaces: Sighting | None) -> bytes:
    others = table.replace(_SIGHTING.pack(*replaces), b"") if replaces else table
    return (others + _SIGHTING.pack(*sighting))[-REMEMBERED_STEPS * _SIGHTING.size :]


def unseen_lines(table: bytes, lines: Collection[int]) -> set[int]:
    return set(lines).difference(array("I", table))


def with_lines(table: bytes, lines: Collection[int]) -> bytes:
    return (table + array("I", lines).tobytes())[-REMEMBERED_LINES * _HASH.size :]
