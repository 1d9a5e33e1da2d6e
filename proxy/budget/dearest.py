"""The most that a call can cost, with all that the provider may add to it."""

from proxy.budget.estimate import UNKNOWN_WINDOW, Prompt
from proxy.policy.models import Deployment

_MOST_USES = 1000  # of one tool, beyond which a request's bound is no bound


def dearest_cost(prompt: Prompt, deployment: Deployment, now: float, learned_tier: str) -> tuple[int, int]:
    """(nanodollars whatever the reply's length, nanodollars for each of its tokens)"""
    request = prompt.request
    tiers = {"", learned_tier, request.tier, *(call.tier for call in request.fallbacks)}
    # A workspace may choose a region for requests that name none.
    may_default = deployment.tariff.is_claude and request.api.name == "messages"
    regional = request.region != "global" if request.region else may_default

    def most(model: Deployment, tokens: int, tiers: set[str], caches: bool = False) -> tuple[int, int]:
        kinds = {"audio": prompt.counted.audio, "long_cache": prompt.counted.long_cache or caches}
        costs = [model.price(now, tier, regional).dearest(tokens, **kinds) for tier in tiers]
        return max([cost[0] for cost in costs]), max([cost[1] for cost in costs])

    fees = 0
    if request.most_searches or request.most_file_searches:
        rates = deployment.price(now).rates(0)
        searches, file_searches = min(request.most_searches, _MOST_USES), min(request.most_file_searches, _MOST_USES)
        fees = -(-max(searches * rates.search, file_searches * rates.file_search) // 1000)  # they share one bound
    if not request.advisors and not request.fallbacks:
        fixed, each = most(deployment, prompt.bound, tiers)
        return fixed + fees, each

    def unit_costs(model: Deployment, tokens: int, tiers: set[str], caches: bool = False) -> tuple[int, int]:
        """Nanodollars an input token and an output token, in a prompt of up to this size."""
        whole, each = most(model, tokens, tiers, caches)
        return -(-whole // tokens), each

    # Each later run of a model reads the prompt again, with all that has been written since.
    advisors = [(call, deployment.sibling(call.model), min(call.uses, _MOST_USES)) for call in request.advisors]
    advice = sum(uses * min(call.limit or model.ceiling, model.ceiling) for call, model, uses in advisors)
    own_limits = sum(min(call.limit or 0, UNKNOWN_WINDOW) for call in request.fallbacks)
    context = max(prompt.bound, min(prompt.bound + advice + own_limits, UNKNOWN_WINDOW))
    replies = 1 + sum(call.limit is None for call in request.fallbacks)  # attempts that the call's limit bounds
    longest = context + replies * min(request.limit or UNKNOWN_WINDOW, UNKNOWN_WINDOW)
    consultations = sum(uses for _, _, uses in advisors)

    reading, each = unit_costs(deployment, longest * (1 + consultations), tiers)
    fixed, rereading = fees + prompt.bound * reading, 0
    for call in request.fallbacks:
        candidates = [deployment.sibling(call.model), *[deployment] * call.is_assumed]
        costs = [unit_costs(model, longest * (1 + consultations), tiers) for model in candidates]
        inward, outward = max(cost[0] for cost in costs), max(cost[1] for cost in costs)
        reading, rereading = max(reading, inward), rereading + inward
        fixed += min(call.limit or 0, UNKNOWN_WINDOW) * outward
        each += outward * (call.limit is None)
    for call, model, uses in advisors:
        inward, outward = unit_costs(model, longest, {""}, call.caches)
        rereading += uses * (inward + reading)  # the advisor, then the model that asked it
        fixed += uses * min(call.limit or model.ceiling, model.ceiling) * outward
    return fixed + context * rereading, each + replies * rereading
