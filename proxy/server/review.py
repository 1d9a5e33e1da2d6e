"""Looking over a complete reply before the agent sees it."""

from contextlib import suppress
from dataclasses import replace

from proxy.apis.api import ConversationApi
from proxy.apis.view import Reply
from proxy.conversation.memory import Stopped
from proxy.conversation.steps import read_action
from proxy.guards import judge, tools
from proxy.pricing.rates import Usage
from proxy.refusal import Refusal
from proxy.server.attempt import Served
from proxy.server.call import Call
from proxy.server.draft import Draft
from proxy.server.forward import forward
from proxy.server.prepare import is_too_early_to_answer
from proxy.upstream.failures import Failure

_TOO_EARLY = "It is too early for a final answer. Use your tools to check your work first."


def find_fault(call: Call, reply: Reply) -> str | None:
    """Counts the reply's faults. Gives what to tell the model, if the policy wants it asked again."""
    view, rules = call.view, call.rules.tools
    if tools.invented_observation(reply) is not None:
        call.decision.findings.append("invented_observation")
        if rules.invented_observations == "cut" and call.is_shadow:
            call.act("observation-cut")
    if fault := tools.call_fault(view, reply):
        call.decision.findings.append(fault[0])
        if rules.invalid_calls == "reask":
            call.act("reasked", "tools.invalid_calls")
            return f"Your last reply was not used. {fault[1]} Try again."
    if not is_too_early_to_answer(call):
        return None
    is_agent = view.tools or any(marker in reply.text for marker in rules.final_markers)
    if is_agent and tools.is_final(reply, read_action(reply.text, reply.calls), rules):
        call.memory.reasked_early_answer = True
        call.decision.findings.append("early_answer")
        call.act("reasked", "tools.min_steps")
        return _TOO_EARLY
    return None


async def review(call: Call, draft: Draft, served: Served) -> Served:
    if not isinstance(call.api, ConversationApi):
        return served
    complaint = find_fault(call, served.reply)
    if call.is_shadow or call.view.choices > 1:
        return served
    # A provider that keeps the conversation has stored the faulty call, and would wait for its result.
    if complaint and not call.view.stored_conversation:
        again = Draft(
            judge.with_notes(draft.view, [complaint]), draft.targets, draft.context, is_step=False, holds_back=True
        )
        with suppress(Refusal, Stopped, Failure):  # the first reply is paid for, and better than none
            served, draft.will_recur = await forward(call, again), False
    if call.rules.tools.invented_observations == "cut" and (at := tools.invented_observation(served.reply)) is not None:
        call.act("observation-cut", "tools.invented_observations")
        reply = served.reply
        reply.text = reply.text[:at].rstrip()
        body = call.api.compose(call.view, served.ticket.target.name, reply.text, None, reply.usage or Usage())
        return replace(served, body=body)
    return served
