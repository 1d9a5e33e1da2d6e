"""How ledgers name the figures that reports read.

Every call counts in its day's totals, which are few. A call with tags also counts in its group's figures, for the day
and for the month. So a report that ignores tags reads no group, and a month's reads each group once.
"""

import time
from typing import NamedTuple

# The order in which a group's figures are stored. Add to the end only, with a new format.
FIGURES = (
    "nanousd", "estimated", "ok", "stopped", "refused", "failed", "abandoned", "input", "cached", "cache_write",
    "output", "reasoning", "microseconds", "stops", "would_stops", "would_refuse", "would_save",
)  # fmt: skip
TAG_MONTHS = "tags"  # a period whose names are a tag and a month in which it was used
MONTHS_KEPT = 13  # of groups, before the current one
_TAGGED = "*"


class Group(NamedTuple):
    """Calls that no report can tell apart."""

    agent: str
    model: str
    upstream: str
    tags: str  # as `tags_text` writes them

    @property
    def name(self) -> str:
        return "\t".join(self)

    def total(self, figure: str) -> str:
        return f"{self.agent}\t{self.model}\t{self.upstream}\t{_TAGGED if self.tags else ''}\t{figure}"


def read_total(name: str) -> list[tuple[Group, str]]:
    """Its group, of whose tags only their presence is known, and the figures that it counts in."""
    *group, figure = name.split("\t")
    if len(group) == 4:
        return [(Group(*group), figure)]
    # Formats 1 and 2 named no upstream, and counted each stopped call as a stop.
    return [(Group(group[0], group[1], "", ""), each) for each in (figure, *["stops"] * (figure == "stopped"))]


def month_of(day: str) -> str:
    return day[:7]


def oldest_month(now: float) -> str:
    """Whose groups are still kept."""
    year, month = time.gmtime(now)[:2]
    year, month = divmod(year * 12 + month - 1 - MONTHS_KEPT, 12)
    return f"{year}-{month + 1:02d}"
