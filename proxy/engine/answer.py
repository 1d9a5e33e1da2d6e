"""Carrying a verdict out: asking the model, and then doing what the guards want done about its reply.

In shadow mode the request and the reply pass as they came, and the outcome says what enforcing would have done.
"""

from contextlib import suppress

from msgspec.structs import replace

from proxy import guards
from proxy.apis.api import ConversationApi
from proxy.core.actions import GuardAction
from proxy.core.chat import Reply, Usage
from proxy.core.errors import Refusal
from proxy.core.offload import regroup
from proxy.engine.attempts.question import Question
from proxy.engine.call import Call
from proxy.engine.last_answers import with_last_answer
from proxy.engine.outcome import Outcome, judged
from proxy.engine.services import Client, Services
from proxy.engine.summaries import summarised
from proxy.guards import notes
from proxy.guards.guard import Reask, Review
from proxy.guards.verdict import Run, Verdict

_NOTE_ACTIONS = ("nudged", "told", "notes-kept")


async def answer(services: Services, run: Run, verdict: Verdict, client: Client) -> Outcome:
    call = Call(services, client, run, verdict)
    outcome = judged(run, verdict)
    if not run.rules.is_enforced:
        return await _in_shadow(call, outcome)
    client.interrupts.conversation = run.conversation
    if not outcome.error:
        outcome = await _enforced(call, outcome)
    if outcome.served:
        return outcome
    return await with_last_answer(call, _without_unsent_notes(outcome))


async def _in_shadow(call: Call, outcome: Outcome) -> Outcome:
    request = call.run.request
    outcome = await call.ask(Question(request, call.verdict.deployments, is_step=request.api.is_step), outcome)
    if not outcome.reply or not isinstance(request.api, ConversationApi):
        return outcome
    review = _review(call, outcome, outcome.reply, request.api)
    outcome = outcome.found(review.findings)
    if review.reask:
        outcome = outcome.acted(GuardAction("reasked", review.reask.limit))
    outcome = outcome.acted(*review.edits)
    if not review.refusal:
        return outcome
    return replace(outcome.refused(review.refusal), would_pay_anyway=outcome.would_refuse is None)


async def _enforced(call: Call, outcome: Outcome) -> Outcome:
    run = call.run
    verdict = call.verdict
    request = verdict.request
    if verdict.trimming:
        outcome, request = await summarised(call, outcome, verdict)
    deployments = verdict.deployments
    if verdict.switch_to:
        deployments = [*dict.fromkeys([verdict.switch_to, *deployments])]
    question = Question(
        request,
        deployments,
        run.rules.context,
        is_step=request.api.is_step,
        is_read_whole=guards.need_whole_reply(run, verdict),
    )
    outcome = await call.ask(question, outcome)
    if not outcome.reply or not isinstance(request.api, ConversationApi):
        return outcome
    was_relayed = run.request.stream and not question.is_read_whole
    if not was_relayed:  # a client may already be acting on a stream, whose save therefore can't wait
        await regroup()
    review = _review(call, outcome, outcome.reply, request.api)
    outcome = outcome.found(review.findings)
    if was_relayed:  # so it can only be ended with an error
        return outcome.refused(review.refusal) if review.refusal else outcome
    if review.reask:
        outcome = await _asked_again(call, outcome, question, review.reask)
        review = _review(call, outcome, outcome.reply or review.reply, request.api)
    return _carried_out(call, outcome, review, request.api)


def _review(call: Call, outcome: Outcome, reply: Reply, api: ConversationApi) -> Review:
    """What the guards want done, less what this request does not allow."""
    request = call.run.request
    review = guards.review(call.run, call.verdict, Review(reply, ran_away=outcome.attempts[-1].ran_away))
    if request.choices > 1:  # we read only the first
        return replace(review, reask=None, edits=())
    if review.reask and (request.stored_conversation or (request.references and api.is_pinned(request))):
        return replace(review, reask=None)  # the provider has stored the faulty reply
    return review


async def _asked_again(call: Call, outcome: Outcome, question: Question, reask: Reask) -> Outcome:
    """Keeps the first reply if there is no second: it is paid for, and better than none."""
    request = None
    with suppress(Refusal):  # an early turn that we can't read
        request = notes.with_note(question.request, reask.complaint)
    if request is None:
        return outcome
    aside = await call.ask_aside(replace(question, request=request), outcome)
    was_asked = len(aside.own.attempts) > len(outcome.attempts)
    outcome = aside.own if aside.own.reply else aside.paid_for
    return outcome.acted(GuardAction("reasked", reask.limit)) if was_asked else outcome


def _carried_out(call: Call, outcome: Outcome, review: Review, api: ConversationApi) -> Outcome:
    if review.refusal:
        return outcome.refused(review.refusal)
    if not (review.edits and outcome.served):
        return outcome
    reply = review.reply
    body = api.compose(call.run.request, outcome.served.deployment.name, reply, reply.usage or Usage())
    return replace(outcome.acted(*review.edits), result=reply, body=body)


def _without_unsent_notes(outcome: Outcome) -> Outcome:
    if any(attempt.is_step for attempt in outcome.attempts):
        return outcome
    return replace(outcome, actions=tuple(action for action in outcome.actions if action.name not in _NOTE_ACTIONS))
