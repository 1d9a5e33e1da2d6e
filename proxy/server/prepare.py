"""Judging a request, and applying the verdict: the draft that goes upstream."""

from proxy.apis.api import ConversationApi
from proxy.apis.single_shot import EMBEDDINGS
from proxy.apis.view import View
from proxy.conversation.memory import Stopped
from proxy.conversation.recognise import digest
from proxy.guards import budget, context, judge, tools
from proxy.guards.routing import choose_route
from proxy.policy.schema import Context, overridden
from proxy.refusal import Refusal
from proxy.server.call import Call
from proxy.server.draft import Draft, window_room
from proxy.server.forward import forward
from proxy.upstream.failures import Failure
from proxy.upstream.targets import Target

DIGEST_TOKENS = 400
_DIGEST_INPUT_CHARS = 24_000
_DIGEST_REQUEST = "Summarise these steps of an agent's work in under 200 words. Keep findings, names and numbers.\n\n"
NO_TRIMMING = Context()


async def prepare(call: Call) -> Draft:
    rules, targets = call.rules, choose_targets(call)
    verdict = judge.judge(call.view, call.standing, rules)
    call.decision.judged(verdict, call.memory)
    if verdict.stop:
        call.refuse(Stopped(verdict.stop))
    call.act_all(verdict.actions)
    notes = verdict.notes + _warnings(call)
    if verdict.looping:
        call.decision.limit = "loops"
        if rules.loops.model and not call.view.references:
            call.act("switched", "loops.model")
            targets = targets if call.is_shadow else [_priced(call, rules.loops.model)[0], *targets]
    view = await trimmed(call, judge.with_notes(judge.edited(call.view, verdict, rules), notes), targets[0])
    is_step = call.api is not EMBEDDINGS
    if call.is_shadow:
        return Draft(call.view, targets, NO_TRIMMING, is_step)
    holds_back = tools.holds_streams_back(view, rules.tools) or is_too_early_to_answer(call)
    return Draft(
        view, list(dict.fromkeys(targets)), rules.context, is_step, will_recur=not notes, holds_back=holds_back
    )


def is_too_early_to_answer(call: Call) -> bool:
    least, memory = call.rules.tools.min_steps, call.memory
    return least is not None and not memory.reasked_early_answer and call.decision.step - memory.turn_first_step < least


def choose_targets(call: Call) -> list[Target]:
    view, memory = call.view, call.memory
    route = choose_route(view, call.settings.policy.routes, memory)
    if route:
        call.timeouts = overridden(call.rules.timeouts, route.timeouts)
        call.decision.findings.append("routed")
    targets = _priced(call, route.model if route else view.model)
    call.home = targets[0].endpoint
    call.decision.label = call.runtime.metrics.model_label(targets[0])
    if view.references or view.stored_prompt:  # only one upstream holds that state
        keeper = memory.upstream if view.references and memory.upstream else call.home.name
        return [target for target in targets if target.endpoint.name == keeper] or targets[:1]
    return targets


def _priced(call: Call, model: str) -> list[Target]:
    targets = call.settings.targets.chain(model, call.api.name)
    if not targets[0].is_priced:
        message = (
            "loopfuse knows no price for this model. Give it one under models in the policy, or change unknown_models."
        )
        call.refuse(Refusal("unpriced_model", message, limit="unknown_models"))
    return targets


def _warnings(call: Call) -> list[str]:
    limits, memory, notes = call.rules.conversation, call.memory, []
    spent = warn_of_spend(call)
    steps = (call.standing.steps - memory.turn_first_step) / limits.max_steps if limits.max_steps else 0
    if used := budget.passed_warning(steps, limits):
        call.act("warned", "conversation.max_steps")
    if limits.tell_model and not call.standing.is_aside:
        if spent > memory.told_budget:
            notes.append(f"{spent:.0%} of the budget for this task is spent. Plan to finish soon.")
        if used > memory.told_steps:
            notes.append(f"{used:.0%} of the steps allowed for this task are used. Plan to finish soon.")
        memory.told_budget, memory.told_steps = spent, used
    if notes:
        call.act("told")
    return notes


def warn_of_spend(call: Call) -> float:
    """Gives the highest share in `warn_at` that any budget has reached."""
    highest = 0.0
    for cap in call.caps:
        balance = call.balances[cap.limit.account]
        if level := budget.passed_warning(cap.share(balance), call.rules.conversation):
            highest = max(highest, level)
            call.act("warned", "" if call.decision.limit else cap.key)
            call.runtime.alerts.budget_warning(call.settings, call.decision, cap, balance, level)
    return highest


async def trimmed(call: Call, view: View, target: Target) -> View:
    rules = call.rules.context
    room = window_room(view, target, rules)
    if rules.max_input_tokens or rules.max_messages:
        tokens = min(filter(None, (rules.max_input_tokens, room.tokens if room else None)), default=None)
        key = "context.max_input_tokens" if rules.max_input_tokens else "context.max_messages"
        room = context.Room(tokens, rules.max_messages, rules.keep_steps, key)
    try:
        result = context.trim(view, room) if room else None
    except Refusal as refusal:
        call.refuse(refusal)
        return view
    if not (room and result):
        return view
    call.act("trimmed", room.key)
    if rules.digest_model and result.dropped and not call.is_shadow:
        steps = "\n".join(context.transcript_line(turn, 600) for turn in result.dropped)[-_DIGEST_INPUT_CHARS:]
        if summary := await _summary(call, rules.digest_model, steps):
            result = context.trim(view, room, summary) or result
    return result.view


async def _summary(call: Call, model: str, steps: str) -> str | None:
    assert isinstance(call.api, ConversationApi)
    key = digest(call.decision.conversation, model, steps)
    if summary := call.runtime.digests.get(key):
        return summary
    try:
        question = call.api.question(model, _DIGEST_REQUEST + steps, DIGEST_TOKENS)
        served = await forward(call, Draft(question, _priced(call, model), NO_TRIMMING, is_step=False, holds_back=True))
    except (Refusal, Stopped, Failure):
        return None  # the plain list of steps will do
    call.act("summarised")
    return call.runtime.digests.put(key, served.reply.text.strip()[:4000])
