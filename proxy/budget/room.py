"""Accounts, and how much of one a hold may take."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from proxy.core.clock import NEVER

# With no output limit from the caller and other calls in flight, a call may hold this part of what is free, but at
# least this many tokens. A hundred such calls at $40 a million tokens then fit in the default $100.
SHARE_BESIDE_OTHERS = 50
LEAST_BESIDE_OTHERS = 8192


class Balance(Struct, array_like=True, frozen=True, gc=False):
    nanousd: int = 0
    tokens: int = 0
    steps: int = 0
    held_nanousd: int = 0
    held_tokens: int = 0
    holds: int = 0


class Limit(Struct, frozen=True, gc=False):
    """An account, and what it may not pass."""

    account: str
    expires_at: float = NEVER
    max_nanousd: int | None = None
    max_tokens: int | None = None
    max_steps: int | None = None
    max_holds: int | None = None


class HoldRequest(Struct, frozen=True):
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


UNSPENT = Balance()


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


def uncapped(request: HoldRequest) -> HoldRequest:
    """It is granted whatever the balances, and whether or not an operator has stopped its conversation."""
    return replace(
        request, conversation="", limits=[Limit(limit.account, limit.expires_at) for limit in request.limits]
    )
