"""What an attempt cost."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from proxy.budget.plan import Quote
from proxy.core.chat import Reply, Usage
from proxy.policy.models import Deployment

# What to assume of an attempt that reported no usage.
Billing = Literal["nothing", "estimate", "unanswered", "hold"]
UNANSWERED_TOKENS = 4096  # of output, when none was seen; or the thread's longest reply, if that is more
UNSEEN_TOKENS_A_SECOND = 300  # what a model may have thought, unseen, in a reply that was cut


class Charge(Struct, frozen=True, gc=False):
    usage: Usage = Usage()
    nanousd: int = 0
    estimated: bool = False

    @property
    def tokens(self) -> int:
        return sum([part.input + part.output for part in (self.usage, *self.usage.extras)])


def price_of(usage: Usage, deployment: Deployment, at: float) -> int:
    if usage.reported_nanousd is not None:
        return usage.reported_nanousd
    return sum(
        deployment.sibling(part.model).price(at, part.tier, part.regional).rates(part.input).cost_nanousd(part)
        for part in (usage, *usage.extras)
    )


def worst_case(quote: Quote, output_tokens: int) -> Charge:
    usage = Usage(quote.prompt.bound, output_tokens * quote.choices)
    return Charge(usage, quote.input_nanousd + output_tokens * quote.nanousd_per_token, estimated=True)


def estimate(quote: Quote, output_tokens: int, at: float) -> Charge:
    """At the plain rates of the tier asked for. The hold also covers fees and surcharges that may never arise."""
    worst = worst_case(quote, output_tokens)
    if quote.prompt.counted.audio:  # we can't tell which tokens are sound
        return worst
    usage = replace(worst.usage, tier=quote.prompt.request.tier)
    return replace(worst, nanousd=min(worst.nanousd, price_of(usage, quote.deployment, at)))


def charge_for(
    reply: Reply, billing: Billing | None, quote: Quote, limit: int, at: float, seconds: float, unanswered: int | None
) -> Charge:
    """`billing` of None trusts the reply's usage, if it has any. `limit` is the output that was held.

    `unanswered` is the output to assume when none was seen. None takes the worst case whenever usage is missing.
    """
    if billing == "nothing":
        return Charge()
    if billing is None and reply.usage:
        return Charge(reply.usage, price_of(reply.usage, quote.deployment, at))
    if billing == "hold" or unanswered is None:
        return worst_case(quote, limit)
    seen = max(reply.output_bytes // 3, reply.pieces, reply.usage.output if reply.usage else 0)
    unseen = unanswered if billing == "unanswered" else int(seconds * UNSEEN_TOKENS_A_SECOND) + 1
    output = min(limit, max(-(-seen // quote.choices), unseen))
    if reply.usage and reply.usage.input:  # a stream may report its input before it is cut
        usage = replace(reply.usage, output=output * quote.choices, reported_nanousd=None)
        return Charge(usage, min(price_of(usage, quote.deployment, at), worst_case(quote, limit).nanousd), True)
    return estimate(quote, output, at)
