"""Which models may answer a request, also for an alias such as `auto`."""

from msgspec.structs import replace

from proxy.apis.messages import MESSAGES
from proxy.apis.request import Request
from proxy.budget.plan import Plan
from proxy.core.errors import Refusal
from proxy.guards.context import estimated_tokens
from proxy.guards.verdict import Run, Verdict
from proxy.policy.schema import Route, overridden
from proxy.runs.state import RoutingState


def choose(run: Run, verdict: Verdict) -> Verdict:
    request, state, settings = run.request, verdict.state.routing, run.caller.settings
    model = request.model
    if offered := [route for route in settings.policy.routes if route.alias == model]:
        # The conversation keeps its first choice for as long as the policy offers it.
        route = next((route for route in offered if route.model == state.route), None)
        route = route or next(route for route in offered if _matches(route, request))
        model, verdict = route.model, verdict.found("routed").with_state(routing=replace(state, route=route.model))
        verdict = replace(verdict, timeouts=overridden(verdict.timeouts, route.timeouts))
    deployments = kept = settings.models.chain(model, request.api.name)
    if request.references or request.stored_prompt:  # only one upstream holds that state
        keeper = (request.references and state.upstream) or deployments[0].upstream.name
        kept = [deployment for deployment in deployments if deployment.upstream.name == keeper]
    if request.references and request.api is MESSAGES:  # and here only the model that began it
        kept = [deployment for deployment in kept if deployment.alias == (state.model or model)]
    verdict = replace(verdict, home=deployments[0].upstream, deployments=kept or deployments[:1])
    if request.unmetered:
        return verdict.refused(Refusal("unguarded_endpoint", request.unmetered))
    is_priced = all(deployments[0].sibling(name).is_priced for name in ("", *request.other_models))
    return verdict if is_priced else verdict.refused(unpriced())


def unpriced() -> Refusal:
    message = (
        "loopfuse knows no price for this model. Give it one under models in the policy, or change unknown_models."
    )
    return Refusal("unpriced_model", message, limit="unknown_models")


def after_reply(state: RoutingState, plan: Plan, *, is_fallback: bool) -> RoutingState:
    upstream = plan.quote.deployment.upstream.name
    downgraded_for = state.downgraded_for if is_fallback else plan.downgraded_for or state.downgraded_for
    return RoutingState(
        upstream,
        state.mixed or state.upstream not in ("", upstream),
        state.route,
        downgraded_for,
        plan.quote.deployment.alias,
    )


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
