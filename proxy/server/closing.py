"""What a call leaves behind: its conversation's new state, and marks by which the next request finds it."""

from proxy.apis.api import ConversationApi
from proxy.apis.view import Reply
from proxy.conversation.memory import pack
from proxy.conversation.recognise import ACTIVE_SECONDS
from proxy.guards import judge, tools
from proxy.ledger.contract import Mark, Settlement
from proxy.server.attempt import Served
from proxy.server.call import Call
from proxy.server.holding import settle
from proxy.server.prepare import warn_of_spend


def note_reply(call: Call, reply: Reply) -> None:
    """For a reply that the client gets, whether a model wrote it or we did."""
    conversation, now = call.conversation, call.runtime.books.ledger.now()
    assert conversation
    call.reply = reply
    if not isinstance(call.api, ConversationApi):
        conversation.status = "finished" if call.standing.is_new else conversation.status
        return
    hidden = call.is_named or bool(reply.references)
    action = judge.remember(reply, call.standing, call.rules, now, history_is_hidden=hidden)
    call.decision.replied(call.view, reply, action)
    if not call.standing.is_aside and call.decision.outcome == "ok":
        call.decision.ends_run = tools.is_final(reply, action, call.rules.tools)
        conversation.status = "finished" if call.decision.ends_run else "running"
    if call.is_named:
        lasting, brief = [call.trail.id_mark(id) for id in reply.references], list[str]()
    else:
        lasting, brief = call.trail.marks(reply, echoes_ids=call.echoes_ids)
    call.marks += [Mark(key, conversation.expires_at) for key in lasting] + [
        Mark(key, min(conversation.expires_at, now + ACTIVE_SECONDS)) for key in brief
    ]
    if judge.is_empty(reply) or call.watch.reason == "left":
        _expect_retry(call, now)


def note_usage(call: Call, served: Served, *, will_recur: bool) -> None:
    memory, target = call.memory, served.ticket.target
    if not call.standing.is_aside:
        served.ticket.shape.prompt.remember(target, served.reply, memory, will_recur=will_recur)
        memory.mixed |= memory.upstream not in ("", target.endpoint.name)
        memory.upstream = target.endpoint.name


def _expect_retry(call: Call, now: float) -> None:
    call.memory.last_reply = 0
    if isinstance(call.api, ConversationApi) and not call.is_named:
        call.marks.append(Mark(call.trail.retry_mark(), now + ACTIVE_SECONDS))


async def save_early(call: Call, reply: Reply) -> None:
    """For a stream whose usage is slow to come, while its client may already be sending the next step."""
    note_reply(call, reply)
    if not call.is_off_ledger:
        await _save(call, Settlement())
    call.is_saved = True


async def close(call: Call) -> None:
    """Settles the last hold and saves the conversation, in one trip to the ledger."""
    if call.is_closed or call.conversation is None:
        return
    call.is_closed = True
    # A stopped request that lasting marks can find needs none of its own, which a twin might take.
    needs_mark = call.decision.outcome != "stopped" or (call.is_barely_known and not call.trail.is_opening)
    if call.reply is None and not call.marks and needs_mark:
        _expect_retry(call, call.runtime.books.ledger.now())
    if call.is_saved or call.is_off_ledger:  # what is stored by now may be newer than what we have
        await settle(call)
    else:
        await _save(call, call.unsettled)
    warn_of_spend(call)


async def _save(call: Call, settlement: Settlement) -> None:
    conversation, now = call.conversation, call.runtime.books.ledger.now()
    assert conversation
    burn = int(conversation.burn_at(now)) + call.decision.nanousd
    conversation.burn_nanousd = burn if conversation.status == "running" else 0  # so that live runs are listed first
    conversation.last_at, conversation.memory = now, pack(call.memory)
    conversation.model = call.decision.answered_by or conversation.model or call.decision.label
    if isinstance(call.api, ConversationApi) and not call.standing.is_aside:
        conversation.as_of = max(conversation.as_of, call.standing.now)
    settlement.conversation, settlement.marks = conversation, call.marks
    settlement.unless_twin_since = call.unless_twin_since
    call.balances.update(await call.runtime.books.settle(settlement))
