"""What a ledger does. Each operation is one atomic, durable step, so any number of proxies can share a store."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

LEASE_SECONDS = 30  # a proxy that has not renewed for this long is dead, and its holds are charged
BURN_SECONDS = 60
NEVER = 1e11  # an expiry time that does not come

# With no output limit from the caller and other calls in flight, a call may hold this part of what is free, but at
# least this many tokens. A hundred such calls at $40 a million tokens then fit in the default $100.
SHARE_BESIDE_OTHERS = 50
LEAST_BESIDE_OTHERS = 8192


class LedgerUnavailable(Exception):
    """Passing trouble. The operation may or may not have happened."""


class LedgerUnusable(Exception):
    """It can't be opened, and was left as it was."""


class Balance(Struct, array_like=True, gc=False):
    nanousd: int = 0
    tokens: int = 0
    steps: int = 0
    held_nanousd: int = 0
    held_tokens: int = 0
    holds: int = 0


class Limit(Struct, gc=False):
    """An account, and what it may not pass."""

    account: str
    expires_at: float = NEVER
    max_nanousd: int | None = None
    max_tokens: int | None = None
    max_steps: int | None = None
    max_holds: int | None = None


class Conversation(Struct, gc=False):
    id: str
    agent: str = ""
    label: str = ""  # the caller's own id for it
    opening: str = ""  # a fingerprint of its first request
    started_at: float = 0
    last_at: float = 0
    expires_at: float = NEVER
    status: str = "running"  # or finished, or the code that stopped it
    model: str = ""
    burn_nanousd: int = 0  # a minute, lately
    memory: bytes = b""
    # Only an operator changes these three; saving a conversation leaves them alone.
    halted: bool = False
    granted_nanousd: int = 0
    resumes: int = 0
    as_of: float = 0  # when the call that saved it arrived; a slow call's save never replaces a later call's

    def burn_at(self, now: float) -> float:
        """Its burn rate, which fades to nothing over an idle minute."""
        return self.burn_nanousd * max(0.0, 1 - (now - self.last_at) / BURN_SECONDS)


class Mark(Struct, gc=False):
    """A fingerprint by which a later request finds its conversation. Twins leave equal marks."""

    key: str
    expires_at: float


class Probe(Struct, gc=False):
    """Takes the newest mark with this key that nobody has taken, else the newest."""

    key: str
    max_uses: int = 0  # 0: any number
    active_within: float = 0  # seconds; 0: however long ago


class Tally(Struct, gc=False):
    """A counter that starts again `seconds` after its first count."""

    key: str
    seconds: float
    only_if_new: bool = False


class Lookup(Struct):
    new: Conversation  # the one to return, or to start, when no probe matches
    probes: Sequence[Probe] = ()
    accounts: Sequence[str] = ()
    day_suffix: str = ""  # also read the account named by the conversation's id and this
    tallies: Sequence[Tally] = ()


class Found(Struct):
    conversation: Conversation
    balances: dict[str, Balance]
    probe: int = -1  # which one matched
    is_new: bool = False
    counts: Sequence[tuple[int, float]] = ()  # for each tally: its count, and when it starts again
    paused: bool = False  # the agent is


class HoldRequest(Struct):
    id: str
    conversation: str
    limits: Sequence[Limit]
    input_nanousd: int
    input_tokens: int
    nanousd_per_token: int  # of the output limit, all choices counted
    choices: int
    least: int  # output tokens
    most: int
    total: tuple[str, str]  # the period and name under which its cost is also summed

    def nanousd(self, output_tokens: int) -> int:
        return self.input_nanousd + output_tokens * self.nanousd_per_token

    def tokens(self, output_tokens: int) -> int:
        return self.input_tokens + output_tokens * self.choices


class Grant(Struct):
    """Either the output tokens that are now held, or the account that had no room."""

    output_tokens: int | None
    balances: dict[str, Balance]
    blocked_by: str = ""
    halted: bool = False


class Settlement(Struct):
    """Ends a hold, once: for a hold that is gone, only the conversation and marks are saved."""

    hold: str = ""
    nanousd: int = 0
    tokens: int = 0
    steps: int = 0
    conversation: Conversation | None = None
    marks: Sequence[Mark] = ()
    unless_twin_since: float = 0  # leave no marks if a run with the same opening was running after this time


class Query(Struct):
    sort: Literal["recent", "spend", "burn"] = "recent"
    agent: str = ""
    status: str = ""  # running, finished or stopped
    active_since: float = 0
    offset: int = 0
    limit: int = 50


class History(Struct):
    """What reports read. It is written in batches, off the calls' path."""

    calls: list[tuple[str, bytes, float]]  # conversation, record, expiry
    totals: dict[tuple[str, str], int]  # (period, name) to the amount to add
    brief_periods: dict[str, float]  # periods that expire, and when


def output_room(request: HoldRequest, limit: Limit, balance: Balance) -> int:
    """The output tokens that this account can hold for the request; negative when not even its input fits."""
    if limit.max_steps is not None and balance.steps + balance.holds >= limit.max_steps:
        return -1
    if limit.max_holds is not None and balance.holds >= limit.max_holds:
        return -1
    room = request.most
    for cap, used, fixed, each in (
        (limit.max_nanousd, balance.nanousd + balance.held_nanousd, request.input_nanousd, request.nanousd_per_token),
        (limit.max_tokens, balance.tokens + balance.held_tokens, request.input_tokens, request.choices),
    ):
        if cap is None or not (fixed or each):
            continue
        free = cap - used
        if free < fixed:
            return -1
        if each:
            room = min(room, (free - fixed) // each)
            if balance.holds:
                room = min(room, max(request.least, (free // SHARE_BESIDE_OTHERS - fixed) // each))
    return room


class Ledger(ABC):
    @abstractmethod
    def now(self) -> float:
        """The store's time, which all its proxies share."""

    @abstractmethod
    async def find(self, lookup: Lookup) -> Found: ...

    @abstractmethod
    async def hold(self, request: HoldRequest) -> Grant:
        """Holds against every account or none. A hold is never taken twice under one id."""

    @abstractmethod
    async def settle(self, settlement: Settlement) -> dict[str, Balance]:
        """Gives the balances of the hold's accounts afterwards."""

    @abstractmethod
    async def upkeep(self) -> int:
        """Renews this proxy's lease, charges dead proxies' holds and drops what has expired. Gives the charge."""

    @abstractmethod
    async def count(self, tally: Tally) -> int: ...

    @abstractmethod
    async def knows(self, mark_keys: Sequence[str]) -> bool:
        """Whether all of these marks exist."""

    @abstractmethod
    async def balances(self, accounts: Sequence[str]) -> dict[str, Balance]: ...

    @abstractmethod
    async def accounts(self, prefix: str) -> dict[str, Balance]:
        """The budget accounts whose name starts so: at most the thousand that have spent most."""

    @abstractmethod
    async def conversations(self, ids: Sequence[str]) -> list[Conversation]:
        """Those of them that exist."""

    @abstractmethod
    async def search(self, query: Query) -> list[Conversation]: ...

    @abstractmethod
    async def halt(self, conversation: str) -> bool: ...

    @abstractmethod
    async def halted(self, conversations: Sequence[str]) -> set[str]:
        """Those of them that an operator has stopped."""

    @abstractmethod
    async def resume(self, conversation: str, add_nanousd: int) -> bool: ...

    @abstractmethod
    async def pause(self, agent: str, paused: bool) -> None: ...

    @abstractmethod
    async def paused_agents(self) -> set[str]: ...

    @abstractmethod
    async def record(self, history: History) -> None: ...

    @abstractmethod
    async def calls(self, conversation: str, most: int) -> list[bytes]:
        """The latest records, oldest first."""

    @abstractmethod
    async def totals(self, periods: Sequence[str]) -> Mapping[str, Mapping[str, int]]: ...

    @abstractmethod
    async def close(self) -> None: ...
