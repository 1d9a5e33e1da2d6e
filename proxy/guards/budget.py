"""Which model answers, and with what output limit, given what has been spent. Other calls' holds don't count here."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from proxy.apis.view import View
from proxy.conversation.memory import Memory, Stop, Stopped
from proxy.guards.caps import Cap
from proxy.ledger.contract import LEAST_BESIDE_OTHERS, Balance
from proxy.policy.schema import ConversationLimits
from proxy.refusal import Refusal
from proxy.upstream.targets import Target

LEAST_USEFUL_TOKENS = 256
_TYPICAL_OUTPUT = 1000  # for telling which of two models is cheaper
_UNSPENT = Balance()


class Quote(Struct):
    """The worst case of one request on one model."""

    target: Target
    input_tokens: int
    input_nanousd: int
    nanousd_per_token: int  # all choices counted
    choices: int
    wanted: int | None  # the caller's output limit, or the policy's
    ceiling: int
    least: int  # below this it is not worth making the call

    def is_cheaper_than(self, other: "Quote") -> bool:
        output = min(self.wanted or _TYPICAL_OUTPUT, _TYPICAL_OUTPUT)
        return (
            self.input_nanousd + output * self.nanousd_per_token
            < other.input_nanousd + output * other.nanousd_per_token
        )


class Plan(Struct):
    quote: Quote
    least: int  # the ledger holds what it can between these two
    most: int
    bound_by: str = ""  # the policy key that lowered the limit or changed the model
    downgraded: bool = False


def quote(
    view: View, target: Target, input_tokens: int, per_call: int | None, now: float, tier: str = "",
    least: int = LEAST_USEFUL_TOKENS,
) -> Quote:  # fmt: skip
    kinds = {"audio": view.media.audio, "long_cache": view.long_cache}
    fixed, each = target.price(now).dearest(input_tokens, **kinds)
    for other in {tier, view.tier} - {"", "auto", "default"}:
        dearer = target.price(now, other).dearest(input_tokens, **kinds)
        fixed, each = max(fixed, dearer[0]), max(each, dearer[1])
    ceiling = view.api.ceiling(target.endpoint.dialect) or target.ceiling
    floor = max(view.least_limit, target.endpoint.dialect.least_limit)
    wanted = view.limit
    if per_call is not None and (ceiling if wanted is None else wanted) > per_call:
        wanted = max(per_call, floor)
    least = min(max(least, floor), ceiling if wanted is None else wanted)
    return Quote(target, input_tokens, fixed, each * view.choices, view.choices, wanted, ceiling, least)


def _affordable(quote: Quote, caps: Sequence[Cap], balances: Mapping[str, Balance]) -> tuple[int, Cap | None, str]:
    """(output tokens, or -1 if not even the input fits; the cap that allows fewest; its policy key)"""
    best: tuple[int, Cap | None, str] = (quote.ceiling if quote.wanted is None else quote.wanted), None, ""
    for cap in caps:
        limit, spent = cap.limit, balances.get(cap.limit.account, _UNSPENT)
        for size, used, fixed, each, key in (
            (limit.max_nanousd, spent.nanousd, quote.input_nanousd, quote.nanousd_per_token, cap.key),
            (limit.max_tokens, spent.tokens, quote.input_tokens, quote.choices, "conversation.max_total_tokens"),
        ):
            if size is not None and (fixed or each):
                left = size - used - fixed
                tokens = -1 if left < 0 else left // each if each else best[0]
                if tokens < best[0]:
                    best = tokens, cap, key
    return best


def _plan(quote: Quote, tokens: int, key: str, downgraded: bool) -> Plan:
    least = tokens if quote.wanted is not None else min(tokens, max(LEAST_BESIDE_OTHERS, quote.least))
    return Plan(quote, least, tokens, key, downgraded)


def _running_low(caps: Sequence[Cap], balances: Mapping[str, Balance], at: float | None, memory: Memory) -> Cap | None:
    for cap in caps:
        if at is not None and cap.dollar_share(balances[cap.limit.account]) >= at:
            return cap
        if memory.downgraded_for and memory.downgraded_for == cap.identity:
            return cap
    return None


def plan_call(
    targets: Sequence[Target],
    quote_for: Callable[[Target], Quote],
    caps: Sequence[Cap],
    balances: Mapping[str, Balance],
    limits: ConversationLimits,
    memory: Memory,
) -> Plan:
    first = quote_for(targets[0])
    tokens, cap, key = _affordable(first, caps, balances)
    fits = tokens >= (first.least if first.wanted is None else first.wanted)
    low = _running_low(caps, balances, limits.downgrade_at, memory) if len(targets) > 1 else None
    if fits and not low:
        return _plan(first, tokens, key, False)
    cheaper = [other for other in map(quote_for, targets[1:]) if other.is_cheaper_than(first)]
    options = [(other, *_affordable(other, caps, balances)) for other in cheaper]
    whole = [option for option in options if option[1] >= (option[0].wanted or option[0].least)]
    lowered = sorted((option for option in options if option[1] >= option[0].least), key=lambda option: -option[1])
    if whole or (lowered and lowered[0][1] > tokens):
        chosen, allowed, _, own_key = (whole or lowered)[0]
        reason = low or cap
        assert reason
        memory.downgraded_for = reason.identity
        return _plan(chosen, allowed, own_key or reason.key, True)
    if tokens >= first.least:
        return _plan(first, tokens, key, False)
    untouched = [(other, *_affordable(other, caps, {})) for other in (first, *cheaper)]
    if all(allowed < other.least for other, allowed, _, _ in untouched):
        raise _too_costly(first.target, untouched[0][3])
    assert cap
    raise Stopped(Stop("budget_exceeded", _spent_message(first.target, cap, key), key, cap.identity))


def _advice(target: Target, key: str) -> str:
    advice = f"raise {key}" + {"x-": " or leave that header out.", "--": "."}.get(key[:2], " in the policy.")
    if target.is_guess and not key.endswith("tokens"):
        advice += " This model has no known price, so unknown_models.price was used:"
        advice += " set its real price under models, or with --price."
    return advice


def _spent_message(target: Target, cap: Cap, key: str) -> str:
    whose = "a budget that it shares" if cap.budget else "its budget"
    return f"loopfuse stopped this run: {whose} can't cover another call. To allow more, {_advice(target, key)}"


def _too_costly(target: Target, key: str) -> Refusal:
    message = (
        f"loopfuse refused this call: it could cost more than a whole budget. Send less, or {_advice(target, key)}"
    )
    return Refusal("request_too_costly", message, limit=key)


def still_stopped(stop: Stop, caps: Sequence[Cap]) -> bool:
    return not stop.cap or any(cap.identity == stop.cap for cap in caps)


def passed_warning(share: float, limits: ConversationLimits) -> float:
    """The highest share in `warn_at` that has been reached, or 0."""
    return max((level for level in limits.warn_at if share >= level), default=0)
