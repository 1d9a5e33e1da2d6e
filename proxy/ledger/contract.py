"""What a ledger does. Each operation is one atomic, durable step, so any number of proxies can share a store."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct, json

from proxy.budget.outage_share import OutageShare
from proxy.budget.room import Balance, HoldRequest
from proxy.core.clock import NEVER
from proxy.core.errors import Refusal
from proxy.ledger.journals import Journals
from proxy.ledger.sums import Figures, Row, RowKey
from proxy.runs.conversation import MAIN, Conversation, Mark, Probe, Thread
from proxy.runs.waiting import WaitingCall

LEASE_SECONDS = 30  # a proxy that has not renewed for this long is dead, and its holds are charged
LOST_KEPT_SECONDS = 86400
IN_USE_SECONDS = 3600  # a conversation with a call in flight lasts at least this long, however short its expiry
QUESTION_KEPT_SECONDS = 35 * 86400  # after its time is up, so that it is not asked again
NAMESAKES_READ = 50
OPEN_CALLS_READ = 32
LISTED_READ = 1000  # values under one key of the index
THREADS_READ = 2000
ACCOUNTS_READ = 100
MOST_CALLS = 5000  # records of one conversation that are kept; Redis keeps fewer
ROWS_READ = 500  # of a sheet, at a time


class LedgerUnavailable(Refusal):
    """Passing trouble. The operation may or may not have happened."""

    def __init__(self, cause: Exception) -> None:
        message = "loopfuse can't reach its ledger, so it can't keep to its caps. Try again shortly."
        super().__init__("ledger_unavailable", message, limit="on_ledger_failure", status=503, retry_after=2)
        self.why = str(cause) or "it did not answer"  # for the operator, never for a caller


class LedgerUnusable(Exception):
    """It can't be opened, and was left as it was."""


class Counter(Struct, frozen=True, gc=False):
    """A count that starts again `seconds` after its first count."""

    key: str
    seconds: float
    only_if_new: bool = False
    only_looks: bool = False  # give the count that it would have, and add nothing


class Pace(Struct, frozen=True, gc=False):
    """One call's turn at an upstream, and how long it keeps the next away under each of its rates."""

    key: str
    request_seconds: float
    token_seconds: float
    horizon: float | None  # a turn further off is not taken. None: only correct an earlier turn's `token_seconds`


class Lookup(Struct, frozen=True):
    """How to find a request's conversation, and what to read with it.

    The ledger tries `probes`. If none matches it may answer `Missed`. Otherwise it tries `last_probes`, and then takes
    `new`, which it starts unless that id exists.
    """

    new: Conversation
    probes: Sequence[Probe] = ()
    last_probes: Sequence[Probe] = ()
    is_named: bool = False  # only marks of `new` count
    is_tentative: bool = False  # give `Missed` if no probe matches...
    reads_open_calls: bool = False  # ...or if the scope has open calls
    scope: str = ""  # of open calls. A thread's own are closed when a request continues it
    thread: str = MAIN  # to read, unless a mark names one
    is_thread_named: bool = False  # then no mark does
    marks_last_until: float = 0  # a mark taken by a probe that may use it any number of times is kept until then
    accounts: Sequence[str] = ()
    suffixes: Sequence[str] = ()  # also read the accounts named by the conversation's id and each of these
    overrides: Sequence[str] = ()
    counters: Sequence[Counter] = ()
    only_looks: bool = False  # take no mark, close no open calls, and neither start nor prolong a conversation


class Missed(Struct, frozen=True):
    """No probe matched, and no conversation was started."""

    open_calls: Sequence[bytes]  # the `OPEN_CALLS_READ` that expire last


class Found(Struct, frozen=True):
    """A request's conversation, with all that its `Lookup` asked to read."""

    conversation: Conversation
    balances: dict[str, Balance]
    probe: int = -1  # which one matched, `last_probes` counted after the others
    is_new: bool = False
    counts: Sequence[tuple[int, float]] = ()  # for each counter: its count, and when it starts again
    paused: bool = False  # the agent is
    thread_id: str = MAIN
    thread: Thread | None = None  # None until its first call has ended
    prompt: bytes = b""  # its `PromptState`
    was_taken: bool = False  # the mark was, by another request
    overrides: dict[str, int] = {}  # those that exist


class Grant(Struct, frozen=True):
    """The output tokens that are now held, if any, and the account that had no room for more."""

    output_tokens: int | None
    balances: dict[str, Balance]
    blocked_by: str = ""
    halted: bool = False
    losses: int = 0  # the ledger's, before this hold
    has_peers: bool = False  # other proxies are at work on this ledger
    step: int = 0  # the call's number, if the request asked for one


class Settlement(Struct, frozen=True):
    """What an attempt cost, which ends its hold."""

    hold: str
    nanousd: int = 0
    tokens: int = 0
    steps: int = 0
    without_steps: str = ""  # an account in which they don't count
    is_estimated: bool = False
    outage_shares: Sequence[OutageShare] = ()  # their accounts are charged no more money than is left of them
    parts: Mapping[str, int] = {}  # accounts of the hold that are charged only so many of the nanodollars


class Amendment(Struct, frozen=True):
    """A change to a hold that stays open."""

    hold: str
    lost: tuple[int, int]  # the nanodollars and tokens to charge if its proxy dies
    leaves: str = ""  # an account in which it no longer counts


class Moment(Struct, frozen=True, array_like=True, order=True, gc=False):
    """When a call arrived. Of two calls that change one thing, the later one's change stands, whichever ends first."""

    run: int = 0  # as `SharedLimits.starts`: a call that had not heard of a person's turn counts as earlier than it
    at: float = 0


class CallEnd(Struct, frozen=True, gc=False):
    """What the end of any call means for its conversation."""

    expires_at: float  # unless other calls are still in flight
    nanousd: int = 0  # to add to its burn rate
    unused_step: int = 0  # a number that the call took and did not use. It is given again, unless a later one has been
    model: str = ""  # to show as the conversation's, if any
    would_stop: bool = False  # in shadow mode, the call would have stopped it


class Change(Struct, frozen=True, kw_only=True):
    """What one call changes in its conversation. Whatever it leaves empty stays as it is."""

    moment: Moment = Moment()
    parts: Mapping[str, bytes] = {}  # of the shared state, by name
    status: str = ""
    tags: str = ""  # to set beside those that it has. A conversation's customer is never replaced
    end: CallEnd | None = None


class OpenCallsToKeep(Struct, frozen=True, gc=False):
    """A thread's open calls, in place of any that it had."""

    scope: str
    calls: bytes
    expires_at: float
    entries: Sequence[tuple[str, str]] = ()  # for the scope's index: keys, and a value to list under each until then


class Save(Struct, frozen=True):
    """What a call leaves for the next. Whatever it leaves empty stays as it is."""

    id: str
    conversation: Conversation | None = None  # as the call found it. It is stored only if the ledger has lost it
    thread: Thread | None = None
    thread_id: str = MAIN
    prompt: bytes = b""  # the thread's `PromptState`
    change: Change | None = None
    marks: Sequence[Mark] = ()
    unless_twin_since: float = 0  # leave no marks if a run with the same opening ran or finished after this time
    open_calls: OpenCallsToKeep | None = None
    accounts: Sequence[str] = ()  # whose balances to give


class Seated(Struct, frozen=True, kw_only=True):
    """A call may wait. The times are its question's, as the first call to ask it set them."""

    asked_at: float
    until: float
    is_first: bool


def waiting_call_from(body: bytes, asked_at: float, until: float) -> WaitingCall:
    """From what both stores keep of one."""
    return json.decode(body, type=WaitingCall).with_times(asked_at, until)


class Query(Struct, frozen=True):
    """Which conversations to list."""

    sort: Literal["recent", "spend", "burn"] = "recent"  # admin/listing.py sorts by burn itself, as that fades
    agent: str = ""
    status: str = ""  # as stored: running, finished or stopped; or unfinished, resumed, looped or would_stop
    active_since: float = 0
    offset: int = 0
    limit: int = 50
    tag: str = ""  # as `tag_pattern` writes it
    text: str = ""  # the start of its id, or part of the caller's name for it; compared as `folded`
    started_before: float = NEVER
    is_whole_name: bool = False  # `text` must be all of that name


class Records(Struct, frozen=True):
    """What reports read. It is written in batches, off the calls' path."""

    calls: Sequence[tuple[str, bytes]] = ()  # a conversation and a record, which is kept only as long as that
    sums: Mapping[RowKey, Figures] = {}  # to add


class Rewrite(Struct, frozen=True):
    """A call's new record, and what else changes with it."""

    conversation: str
    old: bytes
    new: bytes
    accounts: Mapping[str, int] = {}  # nanodollars to add to each that still exists
    sums: Mapping[RowKey, Figures] = {}  # to add


class LostHold(Struct, frozen=True):
    """What a hold was charged because its proxy died."""

    hold: str
    nanousd: int
    tokens: int


class Ledger(Protocol):
    """The store of spend and conversations. SQLite and Redis both keep this contract."""

    journals: Journals

    @property
    def losses(self) -> int:
        """How often the store was found to lack writes that it had confirmed to this proxy."""

    @property
    def last_loss(self) -> str:
        """What is known of the latest one's cause, for the operator."""
        return "it was emptied, replaced or rolled back"

    @property
    def has_newer_format(self) -> bool:
        """A newer release has upgraded the store, so every write fails. This is no outage, and no call may pass."""

    def now(self) -> float:
        """The store's time, which all its proxies share."""

    async def find(self, lookup: Lookup) -> Found | Missed:
        """A conversation that is found does not expire before its call has had time to take a hold."""

    async def namesakes(self, ids: Sequence[str], name: str) -> list[Conversation]:
        """Those of `ids` that exist, and the `NAMESAKES_READ` last active that have this `Conversation.name`."""

    async def listed(self, scope: str, keys: Sequence[str]) -> dict[str, list[str]]:
        """For each key that the index of open calls has, the `LISTED_READ` values that expire last."""

    async def open_calls(self, scope: str, places: Sequence[str]) -> list[bytes]:
        """Those that are still open. A place is a conversation's id, a slash and a thread's."""

    async def hold(self, request: HoldRequest) -> Grant:
        """Holds against every account or none. Asked again under one id, it gives the same grant and holds no more."""

    def settle(self, settlement: Settlement) -> asyncio.Future[Any]:
        """Ends a hold, once. It is queued when called, so a save that follows at once shares its trip to the store.

        For `LOST_KEPT_SECONDS` after a hold was charged as a dead proxy's, this corrects that charge.
        The result is false if the store knows no such hold.
        """

    async def amend(self, amendment: Amendment) -> bool:
        """False if the hold is gone."""

    async def save(self, save: Save) -> dict[str, Balance]:
        """Gives the balances of `save.accounts`."""

    async def upkeep(self) -> int:
        """Renews this proxy's lease, charges dead proxies' holds and drops what has expired. Gives the charge."""

    async def reconcile(self, holds: Sequence[str]) -> tuple[int, list[str]]:
        """After a loss. Charges this proxy's holds, but for these, as a dead proxy's.

        Gives that charge, and those of `holds` that the store does not know.
        """

    async def count(self, counter: Counter) -> int: ...

    def pace(self, pace: Pace) -> asyncio.Future[float]:
        """The seconds until the next free turn."""

    async def knows(self, mark_keys: Sequence[str]) -> bool:
        """Whether all of these marks exist."""

    async def balances(self, accounts: Sequence[str]) -> dict[str, Balance]: ...

    async def account_names(self, prefix: str, most: int) -> list[str]:
        """The budget accounts whose name starts so, the biggest spender first."""

    async def conversations(self, ids: Sequence[str]) -> list[Conversation]:
        """Those of them that exist."""

    async def threads(self, conversation: str) -> list[Thread]:
        """The first `THREADS_READ`, oldest first and without their state."""

    async def matching(self, query: Query) -> list[str]:
        """The ids, in order."""

    async def search(self, query: Query) -> list[Conversation]:
        return await self.in_order(await self.matching(query))

    async def in_order(self, ids: Sequence[str]) -> list[Conversation]:
        found = {conversation.id: conversation for conversation in await self.conversations(ids)}
        return [found[id] for id in ids if id in found]

    async def halt(self, conversation: str) -> bool: ...

    async def resume(self, conversation: str, add_nanousd: int) -> bool: ...

    async def pause(self, agent: str, paused: bool) -> None: ...

    async def paused_agents(self) -> set[str]: ...

    async def begin_wait(self, call: WaitingCall) -> Seated | None:
        """Asks the call's question, unless one with its key has been asked.

        None if that one's time is up, or if `MOST_WAITING` of the caller's calls are waiting.
        """

    async def end_wait(self, call: WaitingCall) -> None: ...

    async def waiting_calls(self) -> list[WaitingCall]:
        """Those of every proxy that is alive."""

    async def record(self, records: Records) -> None: ...

    async def rewrite(self, rewrite: Rewrite) -> bool:
        """False, with nothing changed, unless the old record is still there. So a correction can't count twice."""

    async def lost(self, conversation: str) -> list[LostHold]:
        """Those of its holds that `settle` can still correct."""

    async def calls(self, conversation: str, most: int) -> list[bytes]:
        """The latest records, oldest first."""

    def sums(self, sheet: str, tag: str = "") -> AsyncIterator[Sequence[Row]]:
        """A sheet's rows, a few at a time so that calls can go on meanwhile. A row may come in several parts.

        On a sheet of tagged groups, `tag` picks those that have it.
        """

    async def sheet(self, sheet: str) -> dict[str, Figures]:
        """All the rows of a small sheet, by name."""
        rows: dict[str, Figures] = {}
        async for some in self.sums(sheet):
            for name, figures in some:
                rows[name] = rows[name] + figures if name in rows else figures
        return rows

    async def merge_rows(self, sheet: str, into: Mapping[str, str]) -> None:
        """On a sheet of tagged groups, removes each row and adds its figures to the other's."""

    async def override(self, name: str, max_nanousd: int | None, until: float = NEVER) -> None:
        """None removes it. One with an end then gives way to the last that had none, if there is one."""

    async def overrides(self, names: Sequence[str]) -> dict[str, int]:
        """Those of them that are in force."""

    async def override_ends(self, names: Sequence[str]) -> dict[str, float]:
        """Of those of them whose end is yet to come."""

    async def overrides_under(self, prefix: str) -> dict[str, int]:
        """Those in force, among the first `ACCOUNTS_READ`."""

    async def erase(self, conversations: Sequence[str], suffix: str = "") -> None:
        """All that is kept of these, and any account or override whose name ends in `suffix`."""

    async def close(self) -> None: ...
