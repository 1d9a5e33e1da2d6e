"""The caps that apply to one call, and the ledger accounts behind them."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from proxy.budget.room import PARTS_OF_OWN_CAP, PARTS_OF_SHARED_BUDGET, UNSPENT, Balance, Limit
from proxy.budget.windows import window_of
from proxy.core.clock import NEVER
from proxy.core.money import nanousd
from proxy.core.tags import Tags, escaped
from proxy.policy.schema.budgets import Budget
from proxy.policy.schema.rules import ConversationLimits
from proxy.runs.conversation import Conversation

BUDGET_PREFIX = "b/"
SUB_AGENTS = "/sub"  # after a conversation's id, the account of all its sub-agents
_KEPT_AFTER_WINDOW = 86400


class Cap(Struct, frozen=True, gc=False):
    """An account's limit, with where in the policy it comes from."""

    limit: Limit
    key: str  # the policy key of its dollar limit
    budget: Budget | None = None  # unless it is the conversation's
    holder: str = ""  # whose account in that budget it is: a key's print, an agent, or a tag's value
    override: str = ""  # the name under which an operator may give it a size of its own
    models: tuple[str, ...] = ()  # globs, if its budget is for some models only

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


def _scope_name(budget: Budget) -> str:
    return f"tag:{budget.tag}" if budget.tag else budget.scope


def budget_prefix(budget: Budget, owner: str, now: float) -> str:
    window = window_of(budget.window, now, budget.timezone)
    return f"{BUDGET_PREFIX}{owner}/{budget.stored_name}/{window.name}/{_scope_name(budget)}/"


def override_prefix(budget: Budget, owner: str) -> str:
    """It names no window, so an override outlasts them."""
    return f"{owner}/{budget.stored_name}/{_scope_name(budget)}/"


def tag_suffix(tag: str, value: str) -> str:
    """Of every account and override of one tag's value."""
    return f"/tag:{tag}/{escaped(value)}"


def key_suffix(identity: str) -> str:
    """Of every account and override of one caller."""
    return f"/key/{escaped(identity)}"


def holder_in(name: str) -> str:
    """Whose a budget's account or override is, from its name."""
    return unquote(name.rpartition("/")[2])


def budget_cap(budget: Budget, owner: str, holder: str, now: float) -> Cap:
    """One account of a budget. `owner` is the agent whose budget it is, or "" for the top level."""
    name = escaped(holder)
    limit = Limit(
        budget_prefix(budget, owner, now) + name,
        expires_at=min(NEVER, window_of(budget.window, now, budget.timezone).ends_at + _KEPT_AFTER_WINDOW),
        max_nanousd=None if budget.max_usd is None else nanousd(budget.max_usd),
        parts=PARTS_OF_OWN_CAP if budget.is_one_task else PARTS_OF_SHARED_BUDGET,
    )
    return Cap(
        limit,
        budget.policy_key(owner),
        budget,
        holder,
        override=override_prefix(budget, owner) + name,
        models=budget.models,
    )


def budget_caps(budgets: Iterable[tuple[str, Budget]], spender: Spender, now: float) -> list[Cap]:
    """The accounts that a spender's calls spend. Each budget comes with its owner."""
    return [
        budget_cap(budget, owner, _holder(budget, spender), now)
        for owner, budget in budgets
        if not budget.when or all(spender.tags.get(name) in values for name, values in budget.when.items())
    ]


def _holder(budget: Budget, spender: Spender) -> str:
    match budget.scope:
        case "key":
            return spender.key
        case "agent":
            return spender.agent
        case "tag":
            return spender.tags.get(budget.tag or "", "")
    return ""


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
    return f"/{window_of('day', now).name}" if limits.window == "day" else ""


def own_account(conversation: Conversation, account: str) -> Limit:
    """An account that only counts, and that the ledger keeps as long as the conversation."""
    return Limit(account, conversation.expires_at, is_owned=True)


def conversation_caps(
    conversation: Conversation, limits: ConversationLimits, callers_cap: int | None, now: float
) -> list[Cap]:
    """The first is always the conversation's own account, which counts its steps."""
    key = "conversation.max_usd"
    most = None if limits.max_usd is None else nanousd(limits.max_usd)
    if callers_cap is not None and (most is None or callers_cap < most):
        key = "x-loopfuse-max-usd"
        most = callers_cap
    capped = Limit(
        conversation.id,
        conversation.expires_at,
        max_nanousd=None if most is None else most + conversation.granted_nanousd,
        max_tokens=limits.max_total_tokens,
        parts=PARTS_OF_OWN_CAP,
        is_owned=True,
    )
    if limits.window == "total":
        return [Cap(capped, key)]
    # A day's account lasts out its day, so that a short `idle_expiry` can't renew the cap.
    todays = replace(
        capped,
        account=conversation.id + day_suffix(limits, now),
        expires_at=window_of("day", now).ends_at + _KEPT_AFTER_WINDOW,
        is_owned=False,
    )
    return [Cap(own_account(conversation, conversation.id), key), Cap(todays, key)]


def tightest(caps: Sequence[Cap], balances: Mapping[str, Balance]) -> tuple[int, Cap] | None:
    """The fewest nanodollars left in any cap, and that cap."""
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
