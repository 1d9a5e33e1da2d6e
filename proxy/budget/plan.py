"""Which model answers, and with what output limit, given what has been spent. Other calls' holds don't count here."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from proxy.budget.accounts import Cap
from proxy.budget.dearest import dearest_cost
from proxy.budget.estimate import Prompt
from proxy.budget.room import LARGEST_FORECAST, LEAST_OPEN_ENDED, PARTS_OF_OWN_CAP, UNSPENT, Balance
from proxy.core.errors import TOO_COSTLY, CallError, Refusal, Stop, Stopped
from proxy.policy.models import Deployment
from proxy.policy.schema import ConversationLimits

LEAST_USEFUL_TOKENS = 256
_TYPICAL_OUTPUT = 1000  # for telling which of two models is cheaper


class Quote(Struct, frozen=True):
    """The worst case of one request on one model."""

    deployment: Deployment
    prompt: Prompt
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


class Plan(Struct, frozen=True):
    """The model for one attempt, and its output limit."""

    quote: Quote
    least: int  # the ledger holds what it can between these two
    most: int
    bound_by: str = ""  # the policy key that lowered the limit or changed the model
    downgraded_for: str = ""  # as Stop.cap


def quote(prompt: Prompt, deployment: Deployment, per_call: int | None, now: float, tier: str, least: int) -> Quote:
    request, input_tokens = prompt.request, prompt.bound
    fixed, each = dearest_cost(prompt, deployment, now, tier)
    ceiling = request.api.ceiling(deployment.upstream.dialect, input_tokens) or deployment.ceiling
    if not request.api.takes_limit:  # so nothing keeps it within a small hold
        ceiling, per_call, least = min(ceiling, deployment.ceiling), None, LEAST_OPEN_ENDED
    floor = max(request.least_limit, deployment.upstream.dialect.least_limit)
    wanted = request.limit
    if per_call is not None and (ceiling if wanted is None else wanted) > per_call:
        wanted = max(per_call, floor)
    least = min(max(least, floor), ceiling if wanted is None else wanted)
    return Quote(deployment, prompt, fixed, each * request.choices, request.choices, wanted, ceiling, least)


def _affordable(quote: Quote, caps: Sequence[Cap], balances: Mapping[str, Balance]) -> tuple[int, Cap | None, str]:
    """(output tokens, or -1 if not even the input fits; the cap that allows fewest; its policy key)"""
    best: tuple[int, Cap | None, str] = (quote.ceiling if quote.wanted is None else quote.wanted), None, ""
    for cap in caps:
        limit, spent = cap.limit, balances.get(cap.limit.account, UNSPENT)
        for size, used, fixed, each, key in (
            (limit.max_nanousd, spent.nanousd, quote.input_nanousd, quote.nanousd_per_token, cap.key),
            (limit.max_tokens, spent.tokens, quote.prompt.bound, quote.choices, "conversation.max_total_tokens"),
        ):
            if size is not None and (fixed or each):
                left = size - used - fixed
                tokens = -1 if left < 0 else left // each if each else best[0]
                if tokens < best[0]:
                    best = tokens, cap, key
    return best


def _plan(quote: Quote, tokens: int, key: str, downgraded_for: str = "") -> Plan:
    is_open_ended = quote.wanted is None or quote.wanted > LARGEST_FORECAST
    least = min(tokens, max(LEAST_OPEN_ENDED, quote.least)) if is_open_ended else tokens
    return Plan(quote, least, tokens, key, downgraded_for)


def _running_low(
    caps: Sequence[Cap], balances: Mapping[str, Balance], at: float | None, downgraded_for: str
) -> Cap | None:
    for cap in caps:
        if at is not None and cap.dollar_share(balances.get(cap.limit.account, UNSPENT)) >= at:
            return cap
        if downgraded_for and downgraded_for == cap.identity:
            return cap
    return None


def plan_call(
    deployments: Sequence[Deployment],
    quote_for: Callable[[Deployment], Quote],
    caps: Sequence[Cap],
    balances: Mapping[str, Balance],
    limits: ConversationLimits,
    downgraded_for: str,
) -> Plan:
    first = quote_for(deployments[0])
    tokens, cap, key = _affordable(first, caps, balances)
    is_ceiling = (first.wanted or 0) > LARGEST_FORECAST and cap and cap.limit.parts == PARTS_OF_OWN_CAP
    fits = tokens >= (first.least if first.wanted is None or is_ceiling else first.wanted)
    low = _running_low(caps, balances, limits.downgrade_at, downgraded_for) if len(deployments) > 1 else None
    if fits and not low:
        return _plan(first, tokens, key)
    cheaper = [other for other in map(quote_for, deployments[1:]) if other.is_cheaper_than(first)]
    options = [(other, *_affordable(other, caps, balances)) for other in cheaper]
    whole = [option for option in options if option[1] >= (option[0].wanted or option[0].least)]
    lowered = sorted((option for option in options if option[1] >= option[0].least), key=lambda option: -option[1])
    if whole or (lowered and lowered[0][1] > tokens):
        chosen, allowed, _, own_key = (whole or lowered)[0]
        reason = low or cap
        assert reason
        return _plan(chosen, allowed, own_key or reason.key, reason.identity)
    if tokens >= first.least:
        return _plan(first, tokens, key)
    untouched = [(other, *_affordable(other, caps, {})) for other in (first, *cheaper)]
    error: CallError
    if all(allowed < other.least for other, allowed, _, _ in untouched) and not (cap and cap.is_shut):
        error = _too_costly(first.deployment, untouched[0][2], untouched[0][3])
    else:
        assert cap
        error = Stopped(Stop("budget_exceeded", _spent_message(first.deployment, cap, key), key, cap.identity))
    error.least_nanousd = min(each.input_nanousd + each.least * each.nanousd_per_token for each in (first, *cheaper))
    raise error


def _advice(deployment: Deployment, cap: Cap | None, key: str) -> str:
    advice = f"raise {key}" + {"x-": " or leave that header out.", "--": "."}.get(key[:2], " in the policy.")
    if cap and cap.budget and cap.budget.tag:  # an operator may have given this account a cap of its own
        advice = f"raise this one account with `loopfuse budget`, or {advice}"
    if deployment.is_guess and not key.endswith("tokens"):
        advice += " This model has no known price, so "
        advice += f"that of {deployment.priced_like}" if deployment.priced_like else "unknown_models.price"
        advice += " was used:"
        advice += " set its real price under models, or with --price."
    return advice


def _spent_message(deployment: Deployment, cap: Cap, key: str) -> str:
    whose = "a budget that it shares" if cap.budget else "its budget"
    return (
        f"loopfuse stopped this run: {whose} can't cover another call. To allow more, {_advice(deployment, cap, key)}"
    )


def _too_costly(deployment: Deployment, cap: Cap | None, key: str) -> Refusal:
    advice = _advice(deployment, cap, key)
    message = f"loopfuse refused this call: it could cost more than a whole budget. Send less, or {advice}"
    return Refusal(TOO_COSTLY, message, limit=key)
