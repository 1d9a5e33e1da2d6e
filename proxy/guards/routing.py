"""Which models may answer a request, also for an alias such as `auto`."""

import math
import re
from collections.abc import Sequence

from msgspec.structs import replace

from proxy.apis.messages import MESSAGES
from proxy.apis.request import Request
from proxy.budget.plan import Plan
from proxy.core.errors import Refusal
from proxy.guards.context import estimated_tokens
from proxy.guards.verdict import Run, Verdict
from proxy.policy.caller import Caller
from proxy.policy.models import Deployment, Upstream
from proxy.policy.schema import Route, overridden
from proxy.runs.conversation import MAIN
from proxy.runs.recognise import digest
from proxy.runs.state import RoutingState, SharedState

_STORED_FILE = re.compile(rb'"file_id" ?: ?"(?:file|assistant)[-_]|"vector_store_ids" ?: ?\[\s*"')


def choose(run: Run, verdict: Verdict) -> Verdict:
    request, state, settings = run.request, verdict.state.routing, run.caller.settings
    model = request.model
    if offered := [route for route in settings.policy.routes if route.alias == model]:
        # The conversation keeps its first choice for as long as the policy offers it.
        route = next((route for route in offered if route.model == state.route), None)
        route = route or next(route for route in offered if _matches(route, request))
        model, verdict = route.model, verdict.found("routed").with_state(routing=replace(state, route=route.model))
        verdict = replace(verdict, timeouts=overridden(verdict.timeouts, route.timeouts))
    deployments = settings.models.chain(model, request.api.name)
    verdict = replace(verdict, homes=homes(run.caller, deployments), deployments=_usable(run, deployments))
    if request.unmetered:
        return verdict.refused(Refusal("unguarded_endpoint", request.unmetered))
    is_priced = all(deployments[0].sibling(name).is_priced for name in ("", *request.other_models))
    return verdict if is_priced else verdict.refused(unpriced())


def homes(caller: Caller, chain: Sequence[Deployment]) -> list[Upstream]:
    upstreams = [each.upstream for each in chain if each.alias == chain[0].alias]
    keyless = [upstream for upstream in upstreams if upstream.key is None]
    return keyless[:1] if keyless and caller.upstream_key else upstreams


def _usable(run: Run, chain: Sequence[Deployment]) -> Sequence[Deployment]:
    """In order of preference, and without those that lack what a provider keeps for this request."""
    request, state, first = run.request, run.state.routing, chain[0]
    kept = _in_preferred_order(run, chain) if any([each.is_one_of_several for each in chain]) else chain
    if request.references or request.stored_prompt:
        keeper = _keeper(run, chain, is_history=bool(request.references))
        kept = [each for each in kept if each.upstream.name == keeper]
    elif first.is_one_of_several and (request.compaction or _STORED_FILE.search(request.body.raw)):
        keeper = _keeper(run, chain, is_history=bool(request.compaction))
        kept = [each for each in kept if each.upstream.name == keeper or each.alias != first.alias]
    if request.references and request.api is MESSAGES:  # only the model that began it has that
        kept = [each for each in kept if each.alias == (state.model or first.alias)]
    return kept or chain[:1]


def _keeper(run: Run, chain: Sequence[Deployment], *, is_history: bool) -> str:
    """The upstream that wrote the history. Files and prompts were stored through the default one."""
    if is_history and (writer := run.state.routing.upstream or run.shared.deployment.partition("/")[0]):
        return writer
    default = run.caller.settings.models.default(run.request.api.name)
    own = [each.upstream for each in chain if each.alias == chain[0].alias]
    return (default if default in own else own[0]).name


def _in_preferred_order(run: Run, chain: Sequence[Deployment]) -> list[Deployment]:
    """First where the thread is. Then by a weighted draw from the conversation's id, on which all replicas agree."""
    models, own, shared = [each.alias for each in chain], run.state.routing.deployment, run.shared.deployment

    def rank(each: Deployment) -> tuple[int, bool, bool, float]:
        draw = (int(digest(run.conversation.id, each.key)[:12], 16) + 1) / 16**12
        return models.index(each.alias), each.key != own, each.key != shared, -math.log(draw) / each.weight

    return sorted(chain, key=rank)


def is_foreign(run: Run, verdict: Verdict, deployment: Deployment) -> bool:
    """Whether the request was written for another provider than this deployment's."""
    is_asked_for = deployment.is_one_of_several and deployment.alias == (
        verdict.state.routing.route or run.request.model
    )
    return not (is_asked_for or deployment.upstream in verdict.homes) or _is_mixed(run, deployment)


def _is_mixed(run: Run, deployment: Deployment) -> bool:
    """Like deployments take each other's histories, except the Responses API's encrypted reasoning."""
    state, upstream = run.state.routing, deployment.upstream
    if state.mixed or state.upstream in ("", upstream.name):
        return state.mixed
    writer = run.caller.settings.models.upstreams.get(state.upstream)
    is_like = writer and writer.dialect is upstream.dialect and state.model == deployment.alias
    return not is_like or run.request.api.name == "responses"


def unpriced() -> Refusal:
    message = (
        "loopfuse knows no price for this model. Give it one under models in the policy, or change unknown_models."
    )
    return Refusal("unpriced_model", message, limit="unknown_models")


def after_reply(run: Run, state: RoutingState, plan: Plan, *, is_fallback: bool) -> RoutingState:
    deployment = plan.quote.deployment
    downgraded_for = state.downgraded_for if is_fallback else plan.downgraded_for or state.downgraded_for
    return RoutingState(
        deployment.upstream.name, _is_mixed(run, deployment), state.route, downgraded_for, deployment.alias,
        deployment.key if deployment.is_one_of_several and not is_fallback else state.deployment,
    )  # fmt: skip


def share(run: Run, shared: SharedState, state: RoutingState) -> SharedState:
    is_news = state.deployment not in ("", shared.deployment) and (run.thread.id == MAIN or not shared.deployment)
    return replace(shared, deployment=state.deployment) if is_news else shared


def _matches(route: Route, request: Request) -> bool:
    if route.tools not in (None, bool(request.tools)) or route.images not in (None, bool(request.images)):
        return False
    if route.min_input_tokens or route.max_input_tokens:
        tokens = estimated_tokens(request)
        if not (route.min_input_tokens or 0) <= tokens <= (route.max_input_tokens or tokens):
            return False
    task = next((turn.text for turn in request.turns if turn.role == "user"), "").casefold()
    return not route.keywords or any(_has_word(task, word.casefold()) for word in route.keywords)


def _has_word(text: str, word: str) -> bool:
    """At the start of a word, so that "test" finds "tests" but not "latest". Scripts without spaces match anywhere."""
    at = text.find(word)
    while at > 0 and word.isascii() and text[at - 1].isascii() and text[at - 1].isalnum():
        at = text.find(word, at + 1)
    return at >= 0
