"""The most that a call can cost, with all that the provider may add to it."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from proxy.apis.request import Request
from proxy.budget.estimate import UNKNOWN_WINDOW, Prompt
from proxy.core.chat import Usage
from proxy.policy.models import Deployment

_MOST_TOOL_CALLS = 1000  # a larger bound in a request is held as this


class _Pass(NamedTuple):
    """One run of a model within a call. It reads the prompt, and all that earlier passes wrote."""

    models: Sequence[Deployment]  # any one of them
    tiers: Collection[str]
    limit: int | None  # of its output; None: the call's own


def dearest_cost(prompt: Prompt, deployment: Deployment, now: float, learned_tier: str) -> tuple[int, int]:
    """(nanodollars whatever the reply's length, nanodollars for each of its tokens)"""
    request = prompt.request
    fees, passes = _tool_fees(request, deployment, now), list(_passes(request, deployment, learned_tier))
    regional = _may_be_regional(request, deployment)
    if len(passes) == 1:
        fixed, each = _dearest(passes[0], prompt, prompt.bound, now, regional)
        return fees + fixed, each

    # A model's passes are reported as one sum, which decides whether long-context rates apply.
    written = sum((request.limit or 0) if run.limit is None else run.limit for run in passes)
    size = max(1, prompt.bound + written) * (1 + sum(call.uses for call in request.advisors))
    fixed, each, context, replies = fees, 0, prompt.bound, 0
    for run in passes:
        whole, per_output = _dearest(run, prompt, size, now, regional)
        per_input = -(-whole // size)
        fixed += context * per_input
        each += replies * per_input
        if run.limit is None:
            each, replies = each + per_output, replies + 1
        else:
            fixed, context = fixed + run.limit * per_output, min(context + run.limit, UNKNOWN_WINDOW)
    return fixed, each


def _passes(request: Request, deployment: Deployment, learned_tier: str) -> Iterator[_Pass]:
    tiers = {"", learned_tier, request.tier, *(call.tier for call in request.fallbacks)}
    answering = [deployment]
    if deployment.upstream.dialect.reports_cost:
        answering += map(deployment.sibling, request.alternatives)
    yield _Pass(tuple(answering), tiers, None)
    for call in request.fallbacks:
        model = deployment.sibling(call.model)
        answering.append(model)
        limit = call.limit and min(call.limit, model.ceiling)
        yield _Pass((model, deployment) if call.is_assumed else (model,), tiers, limit)
    for call in request.advisors:
        model = deployment.sibling(call.model)
        for _ in range(call.uses):
            yield _Pass((model,), {""}, min(call.limit or model.ceiling, model.ceiling))
            yield _Pass(answering, tiers, 0)  # it reads the advice, and goes on with the same reply


def _dearest(run: _Pass, prompt: Prompt, tokens: int, now: float, regional: bool) -> tuple[int, int]:
    """(nanodollars for this much input, nanodollars an output token)"""
    audio, long_cache = prompt.counted.audio, prompt.counted.long_cache
    costs = [
        model.price(now, tier, regional).dearest(tokens, audio=audio, long_cache=long_cache)
        for model in run.models
        for tier in run.tiers
    ]
    return max([cost[0] for cost in costs]), max([cost[1] for cost in costs])


def _may_be_regional(request: Request, deployment: Deployment) -> bool:
    """An Anthropic workspace may choose a region for requests that name none."""
    if request.region:
        return request.region != "global"
    return deployment.tariff.is_claude and request.api.name == "messages"


def _tool_fees(request: Request, deployment: Deployment, now: float) -> int:
    """Only where the request bounds the calls. Its tools share that bound, so the dearest may take it all."""
    if not request.most_tool_calls:
        return 0

    def cost(call: Usage) -> int:
        return deployment.sibling(call.model).price(now).rates(call.input).cost_nanousd(call)

    return min(request.most_tool_calls, _MOST_TOOL_CALLS) * max(map(cost, request.paid_tools), default=0)
