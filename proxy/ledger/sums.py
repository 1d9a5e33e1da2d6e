"""The sums that reports read: named rows of `Figures`, on sheets that are read whole and expire whole.

    Sheet                   Has a row for each                          Kept for
    day/2026-12-25          group, of whose tags only a star is left    ever
    2026-12-25 and 2026-12  group that has tags                         `MONTHS_KEPT` after its own month
    latency/2026-12-25      group without its tags, and latency bucket  ever
    hour-499500             minute                                      `HOURS_KEPT`
    tags                    tag, and month in which it was used         ever

So a report that ignores tags reads nothing for each customer, and a month's report reads each customer once.
"""

import calendar
import time
from collections.abc import Iterable
from operator import add
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from proxy.core.clock import NEVER
from proxy.core.tags import Tags, tags_from

TAGS_SHEET = "tags"
MONTHS_KEPT = 13
HOURS_KEPT = 48
SOME_TAGS = "*"

RowKey = tuple[str, str]  # a sheet, and the name of one of its rows


class Figures(Struct, array_like=True, gc=False):
    """What is summed of calls. Ledgers store these in order, so add only to the end, and with a new format."""

    nanousd: int = 0
    estimated: int = 0  # of those nanodollars
    # Calls, by how they ended.
    ok: int = 0
    stopped: int = 0
    refused: int = 0
    failed: int = 0
    abandoned: int = 0
    # Tokens.
    input: int = 0
    cached: int = 0
    cache_write: int = 0
    output: int = 0
    reasoning: int = 0
    microseconds: int = 0  # that the `ok` calls took
    stops: int = 0
    # What shadow mode let pass: stops, calls, and the nanodollars of those calls.
    would_stops: int = 0
    would_refuse: int = 0
    would_save: int = 0
    guessed: int = 0  # the nanodollars that rest on a guessed price
    free: int = 0  # calls to routes that cost nothing
    downgraded: int = 0  # calls
    downgrade_saved: int = 0  # nanodollars, against the first model's price
    cap_left: int = 0  # nanodollars, when runs were stopped

    def __add__(self, other: "Figures") -> "Figures":
        return Figures(*map(add, astuple(self), astuple(other)))


Row = tuple[str, Figures]  # with its name


def sum_of(figures: Iterable[Figures]) -> Figures:
    return Figures(*map(sum, zip(*map(astuple, figures), strict=True)))


class Group(NamedTuple):
    """Calls that no report can tell apart."""

    agent: str
    model: str
    upstream: str
    tags: str  # as `tags_text` writes them
    provider_model: str = ""  # if `model` is an alias

    @property
    def name(self) -> str:
        """The tags come last, and a field that formats 1 to 3 lack is left out when it is empty."""
        if self.provider_model:
            return f"{self.agent}\t{self.model}\t{self.upstream}\t{self.provider_model}\t{self.tags}"
        return f"{self.agent}\t{self.model}\t{self.upstream}\t{self.tags}"


def tags_of_group(name: str) -> Tags:
    return tags_from(name.rpartition("\t")[2])


def rows_of_group(day: str, group: str) -> list[RowKey]:
    """The rows in which a call counts, from its group's name. The Redis script's `add_cost` finds the same."""
    start, _, tags = group.rpartition("\t")
    if not tags:
        return [(day_sheet(day), group)]
    return [(day_sheet(day), f"{start}\t{SOME_TAGS}"), (day, group), (month_of(day), group)]


def latency_row(day: str, group: Group, bucket: int) -> RowKey:
    """It is named as a group is, with the bucket in place of the tags."""
    provider_model = f"{group.provider_model}\t" if group.provider_model else ""
    return latency_sheet(day), f"{group.agent}\t{group.model}\t{group.upstream}\t{provider_model}{bucket}"


def minute_row(minute: int) -> RowKey:
    """Minutes and hours are counted from 1970."""
    return hour_sheet(minute // 60), str(minute)


def tag_row(tag: str, month: str) -> RowKey:
    """It has no figures. That it exists says that the tag was used."""
    return TAGS_SHEET, f"{tag}\t{month}"


def day_sheet(day: str) -> str:
    return f"day/{day}"


def latency_sheet(day: str) -> str:
    return f"latency/{day}"


def hour_sheet(hour: int) -> str:
    return f"hour-{hour}"


def month_of(day: str) -> str:
    return day[:7]


def oldest_month(now: float) -> str:
    """The first month whose tagged groups are still kept."""
    today = time.gmtime(now)
    months_since_year_0 = today.tm_year * 12 + today.tm_mon - 1
    year, months_into_year = divmod(months_since_year_0 - MONTHS_KEPT, 12)
    return f"{year}-{months_into_year + 1:02d}"


def sheet_expiry(sheet: str) -> float:
    """When `expired_sheets` comes to include it."""
    if sheet.startswith("hour-"):
        return (int(sheet.removeprefix("hour-")) + HOURS_KEPT + 1) * 3600
    if not sheet[:1].isdigit():
        return NEVER
    year, months_into_year = divmod(int(sheet[:4]) * 12 + int(sheet[5:7]) + MONTHS_KEPT, 12)
    return calendar.timegm((year, months_into_year + 1, 1, 0, 0, 0))


def expired_sheets(now: float) -> list[tuple[str, str]]:
    """Ranges of sheets' names, each from its first up to the first that is still kept."""
    oldest_hour = int(now // 3600) - HOURS_KEPT
    return [("0", oldest_month(now)), (hour_sheet(0), hour_sheet(oldest_hour))]
