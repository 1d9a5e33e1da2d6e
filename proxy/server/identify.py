"""Finding a call's conversation, and what it and its budgets have spent: one trip to the ledger."""

import re
import secrets

from proxy.apis.api import ConversationApi
from proxy.conversation.memory import Stopped, unpack
from proxy.conversation.recognise import BY_ID, BY_RESTART, Trail, digest
from proxy.guards import budget, caps
from proxy.guards.judge import Standing, operator_stop
from proxy.guards.loops import SAME_OPENING
from proxy.ledger.contract import NEVER, Conversation, Found, LedgerUnavailable, Lookup, Tally
from proxy.refusal import Refusal, busy
from proxy.server.call import Call

ID_HEADERS = (
    "x-conversation-id", "x-session-id", "x-litellm-session-id", "helicone-session-id", "x-claude-code-session-id",
    "session_id", "session-id",
)  # fmt: skip
SINGLE_CALL_SECONDS = 3600  # for embeddings and the like, which no later call continues
_PLAIN_ID = re.compile(r"[\w.:@/-]{1,128}", re.ASCII)


async def identify(call: Call) -> None:
    view, limits, ledger = call.view, call.rules.conversation, call.runtime.books.ledger
    now, ours = ledger.now(), _spends_our_key(call)
    scope, call.identity = call.caller.scope(call.settings.holds_every_key), call.caller.identity(ours)
    headers = call.request.headers
    name = next((headers[header] for header in ID_HEADERS if headers.get(header)), view.session)
    call.is_named, call.trail = bool(name), Trail(view, scope)
    has_history = isinstance(view.api, ConversationApi)
    lifetime = limits.idle_expiry if has_history or name else SINGLE_CALL_SECONDS
    new = Conversation(
        digest(scope, name)[:16] if name else secrets.token_hex(8), call.caller.profile.name,
        name if _PLAIN_ID.fullmatch(name) and name != call.caller.key else "", call.trail.opening, now, now,
        NEVER if lifetime is None else now + lifetime,
    )  # fmt: skip
    shared = caps.budget_caps(call.caller.profile.budgets, call.identity, new.agent, now)
    lookup = Lookup(
        new, call.trail.probes() if has_history and not name else (), [cap.limit.account for cap in shared],
        caps.day_suffix(limits, now), _tallies(call, has_history),
    )  # fmt: skip
    if view.references and ours and call.caller.is_verified:
        await _check_ownership(call)
    found = await _find(call, lookup)

    call.conversation = conversation = found.conversation
    conversation.expires_at = new.expires_at
    call.balances.update(found.balances)
    call.caps = caps.conversation_caps(conversation, limits, call.callers_cap, now) + shared
    call.memory = memory = unpack(conversation.memory)
    kind = lookup.probes[found.probe].key[0] if found.probe >= 0 else ""
    call.echoes_ids = kind == BY_ID
    call.is_barely_known = found.probe < 0 or lookup.probes[found.probe].max_uses > 0
    is_aside = kind == BY_RESTART or (kind == BY_ID and call.trail.is_opening)
    call.standing = Standing(
        memory, now, call.balances[conversation.id].steps, found.is_new, is_aside, conversation.resumes
    )
    call.decision.conversation, call.decision.step = conversation.id, call.standing.steps + 1
    _admit(call, lookup, found)


def _spends_our_key(call: Call) -> bool:
    settings, rules, model = call.settings, call.rules, call.view.model
    if not settings.holds_keys:
        return False
    models = [route.model for route in settings.policy.routes if route.alias == model] or [model]
    models += filter(None, (rules.loops.model, rules.context.digest_model))
    return any(target.endpoint.key for name in models for target in settings.targets.chain(name, call.api.name))


def _tallies(call: Call, has_history: bool) -> list[Tally]:
    agent, loops, tallies = call.caller.profile.agent, call.rules.loops, []
    if agent and agent.requests_per_minute:
        tallies.append(Tally(f"requests/{call.caller.profile.name}", 60))
    if has_history and call.trail.is_opening and loops.enabled and loops.openings_per_minute:
        tallies.append(Tally(f"opening/{call.trail.opening}", 60, only_if_new=True))
    return tallies


async def _check_ownership(call: Call) -> None:
    """All agents are one customer to the provider, so only we can keep their stored responses apart."""
    marks = [call.trail.id_mark(reference) for reference in set(call.view.references)]
    if len(marks) > 2000 or not await call.runtime.books.ledger.knows(marks):
        raise not_yours()


def not_yours() -> Refusal:
    return Refusal("not_found", "This agent has no stored response, item or conversation with that id.", status=404)


async def _find(call: Call, lookup: Lookup) -> Found:
    books = call.runtime.books
    may_go_without = call.is_shadow or call.settings.policy.on_ledger_failure == "allow"
    if books.is_reachable or not may_go_without:
        try:
            return await books.ledger.find(lookup)
        except LedgerUnavailable:
            books.is_reachable = False
            if not may_go_without:
                raise
    call.is_off_ledger = True
    call.act("unrecorded", "on_ledger_failure")
    return Found(lookup.new, {}, is_new=True, counts=[(0, 0)] * len(lookup.tallies))


def _admit(call: Call, lookup: Lookup, found: Found) -> None:
    memory, agent, loops = call.memory, call.caller.profile.agent, call.rules.loops
    if found.conversation.halted or found.paused:
        call.refuse(Stopped(operator_stop(paused=not found.conversation.halted)))
    elif memory.stop and (
        memory.stop.code == "stopped_by_operator" or not budget.still_stopped(memory.stop, call.caps)
    ):
        memory.stop = None
    for tally, (count, ends_at) in zip(lookup.tallies, found.counts, strict=True):
        if tally.only_if_new:
            if count >= (loops.openings_per_minute or 0):
                call.decision.findings.append("same_opening")
                call.act("warned", "loops.openings_per_minute")
                if loops.on_same_opening == "stop":
                    call.refuse(Stopped(SAME_OPENING))
        elif agent and count > (agent.requests_per_minute or 0):
            key = f"agents.{found.conversation.agent}.requests_per_minute"
            call.refuse(busy("this agent has made all its calls for this minute", key, ends_at - call.standing.now))
