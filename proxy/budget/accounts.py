"""The caps that apply to one call, and the ledger accounts behind them."""

import calendar
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from proxy.budget.room import PARTS_OF_OWN_CAP, PARTS_OF_SHARED_BUDGET, UNSPENT, Balance, Limit
from proxy.core.clock import NEVER
from proxy.core.money import nanousd
from proxy.core.tags import Tags, escaped
from proxy.policy.schema import Budget, ConversationLimits
from proxy.runs.conversation import Conversation

BUDGET_PREFIX = "b/"
SUB_AGENTS = "/sub"  # after a conversation's id, the account of all its sub-agents
_KEPT_AFTER_WINDOW = 86400


class Cap(Struct, frozen=True, gc=False):
    limit: Limit
    key: str  # the policy key of its dollar limit
    budget: Budget | None = None  # unless it is the conversation's
    holder: str = ""  # whose account in that budget it is: a key's print, an agent, or a tag's value
    override: str = ""  # the name under which an operator may give it a size of its own

    @property
    def identity(self) -> str:
        """Changes when the cap is changed or its window ends."""
        return f"{self.limit.account} {self.limit.max_nanousd} {self.limit.max_tokens}"

    @property
    def is_shut(self) -> bool:
        """A customer with a cap of nothing is out of money, whatever the size of the call."""
        return self.limit.max_nanousd == 0 and bool(self.budget and self.budget.tag)

    def dollar_share(self, balance: Balance) -> float:
        cap = self.limit.max_nanousd
        return balance.nanousd / cap if cap else 0

    def share(self, balance: Balance) -> float:
        cap = self.limit.max_tokens
        return max(self.dollar_share(balance), balance.tokens / cap if cap else 0)


class Spender(Struct, frozen=True):
    """All that decides which accounts a call spends."""

    key: str
    agent: str
    tags: Tags = {}


def day_name(now: float) -> str:
    return _numbered_day(int(now // 86400))


@lru_cache(maxsize=2)
def _numbered_day(day: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(day * 86400))


def window_of(window: str, now: float) -> tuple[str, float]:
    """(its name, when it ends)"""
    if window == "total":
        return "total", NEVER
    if window == "month":
        year, month = time.gmtime(now)[:2]
        return f"{year}-{month:02d}", calendar.timegm((year + month // 12, month % 12 + 1, 1, 0, 0, 0))
    seconds = 3600 if window == "hour" else 86400
    return f"{window[0]}{int(now // seconds)}", (now // seconds + 1) * seconds


def _scope_name(budget: Budget) -> str:
    return f"tag:{budget.tag}" if budget.tag else budget.scope


def budget_prefix(budget: Budget, owner: str, now: float) -> str:
    return f"{BUDGET_PREFIX}{owner}/{budget.name}/{window_of(budget.window, now)[0]}/{_scope_name(budget)}/"


def override_prefix(budget: Budget, owner: str) -> str:
    """It names no window, so an override outlasts them."""
    return f"{owner}/{budget.name}/{_scope_name(budget)}/"


def tag_suffix(tag: str, value: str) -> str:
    """Of every account and override of one tag's value."""
    return f"/tag:{tag}/{escaped(value)}"


def budget_cap(budget: Budget, owner: str, holder: str, now: float) -> Cap:
    name, expires_at = escaped(holder), min(NEVER, window_of(budget.window, now)[1] + _KEPT_AFTER_WINDOW)
    cap = None if budget.max_usd is None else nanousd(budget.max_usd)
    parts = PARTS_OF_OWN_CAP if budget.is_one_task else PARTS_OF_SHARED_BUDGET
    limit = Limit(budget_prefix(budget, owner, now) + name, expires_at, cap, parts=parts)
    return Cap(limit, budget.policy_key(owner), budget, holder, override_prefix(budget, owner) + name)


def budget_caps(budgets: Iterable[tuple[str, Budget]], spender: Spender, now: float) -> list[Cap]:
    """`budgets` come with the agent that owns them, or "" for the top level."""
    caps, tags = [], spender.tags
    for owner, budget in budgets:
        if all(tags.get(name) in values for name, values in budget.when.items()):
            holders = {"key": spender.key, "agent": spender.agent, "all": "", "tag": tags.get(budget.tag or "", "")}
            caps.append(budget_cap(budget, owner, holders[budget.scope], now))
    return caps


def with_overrides(caps: Iterable[Cap], overrides: Mapping[str, int]) -> list[Cap]:
    return [
        replace(cap, limit=replace(cap.limit, max_nanousd=overrides[cap.override]))
        if cap.override in overrides
        else cap
        for cap in caps
    ]


def thread_account(conversation: str, thread: str) -> str:
    """The main thread has none: it has spent what the others have not."""
    return f"{conversation}/t/{thread}"


def all_steps(conversation: str, balances: Mapping[str, Balance]) -> int:
    """A conversation's own account leaves its sub-agents' steps out, as they count against limits of their own."""
    return balances.get(conversation, UNSPENT).steps + balances.get(conversation + SUB_AGENTS, UNSPENT).steps


def day_suffix(limits: ConversationLimits, now: float) -> str:
    return f"/{window_of('day', now)[0]}" if limits.window == "day" else ""


def conversation_caps(
    conversation: Conversation, limits: ConversationLimits, callers_cap: int | None, now: float
) -> list[Cap]:
    """The first is always the conversation's own account, which counts its steps."""
    key = "conversation.max_usd"
    cap = None if limits.max_usd is None else nanousd(limits.max_usd) + conversation.granted_nanousd
    if callers_cap is not None and (cap is None or callers_cap + conversation.granted_nanousd < cap):
        key, cap = "x-loopfuse-max-usd", callers_cap + conversation.granted_nanousd
    if limits.window == "total":
        return [
            Cap(
                Limit(conversation.id, conversation.expires_at, cap, limits.max_total_tokens, parts=PARTS_OF_OWN_CAP),
                key,
            )
        ]
    ends = window_of("day", now)[1] + _KEPT_AFTER_WINDOW
    return [
        Cap(Limit(conversation.id, conversation.expires_at), key),
        Cap(
            Limit(
                conversation.id + day_suffix(limits, now), ends, cap, limits.max_total_tokens, parts=PARTS_OF_OWN_CAP
            ),
            key,
        ),
    ]


def tightest(caps: Sequence[Cap], balances: Mapping[str, Balance]) -> tuple[int, Cap] | None:
    """The fewest nanodollars left in any cap."""
    least = None
    for cap in caps:
        if cap.limit.max_nanousd is not None:
            left = max(0, cap.limit.max_nanousd - balances.get(cap.limit.account, UNSPENT).nanousd)
            if least is None or left < least[0]:
                least = left, cap
    return least


def passed_warning(share: float, limits: ConversationLimits) -> float:
    """The highest share in `warn_at` that has been reached, or 0."""
    return max([level for level in limits.warn_at if share >= level] or [0])


def warnings(
    caps: Sequence[Cap], balances: Mapping[str, Balance], limits: ConversationLimits
) -> list[tuple[Cap, float]]:
    """The caps that have reached a share in `warn_at`, with the highest such share."""
    least = min(limits.warn_at, default=math.inf)
    return [
        (cap, passed_warning(share, limits))
        for cap in caps
        if (share := cap.share(balances.get(cap.limit.account, UNSPENT))) >= least
    ]
