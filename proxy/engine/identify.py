"""Finding a call's conversation, and what it and its budgets have spent."""

import re
import secrets
from collections.abc import Sequence

from msgspec.structs import replace

from proxy.apis.api import ConversationApi
from proxy.apis.fields import optional
from proxy.apis.request import Request
from proxy.budget.accounts import budget_caps, conversation_caps, day_suffix
from proxy.core.clock import NEVER
from proxy.core.errors import Refusal
from proxy.engine.services import Services
from proxy.guards.verdict import Run
from proxy.ledger.contract import Counter, Found, Ledger, Lookup
from proxy.policy.caller import Caller
from proxy.runs.conversation import Conversation
from proxy.runs.recognise import BY_ID, BY_RESTART, Recogniser, digest, id_mark
from proxy.runs.state import unpack

SINGLE_CALL_SECONDS = 3600  # for embeddings and the like, which no later call continues
_PLAIN_ID = re.compile(r"[\w.:@/-]{1,128}", re.ASCII)


async def identify(services: Services, caller: Caller, request: Request, *, fails_open: bool) -> Run:
    limits, loops, profile = caller.rules.conversation, caller.rules.loops, caller.profile
    for model in (request.model, *(optional(request.body.fields, "models", list) or ())):  # OpenRouter's fallbacks too
        caller.check_model(str(model))
    callers_cap = caller.max_nanousd
    now, ours = services.holds.ledger.now(), _spends_our_key(caller, request)
    scope, payer = caller.scope(caller.settings.holds_every_key), caller.identity(ours)
    name, recogniser = caller.session or request.session, Recogniser(request, scope)
    has_history = isinstance(request.api, ConversationApi)
    lifetime = limits.idle_expiry if has_history or name else SINGLE_CALL_SECONDS
    new = Conversation(
        digest(scope, name)[:16] if name else secrets.token_hex(8), profile.name,
        name if name and _PLAIN_ID.fullmatch(name) and name != caller.key else "", recogniser.opening, now, now,
        NEVER if lifetime is None else now + lifetime,
    )  # fmt: skip
    counters = {}
    if profile.agent and profile.agent.requests_per_minute:
        counters["agent"] = Counter(f"requests/{profile.name}", 60)
    if has_history and recogniser.is_opening and loops.enabled and loops.openings_per_minute:
        counters["opening"] = Counter(f"opening/{recogniser.opening}", 60, only_if_new=True)
    shared = budget_caps(profile.budgets, payer, profile.name, now)
    probes = recogniser.probes() if has_history and not name else []
    lookup = Lookup(new, probes, [cap.limit.account for cap in shared], day_suffix(limits, now), [*counters.values()])
    if request.references and ours and caller.is_verified:
        await check_ownership(services.holds.ledger, scope, request.references)

    stored = await services.holds.find(lookup, fails_open=fails_open)
    found = stored or Found(new, {}, is_new=True)
    conversation = replace(found.conversation, expires_at=new.expires_at)
    probe, counts = probes[found.probe] if found.probe >= 0 else None, dict(zip(counters, found.counts, strict=False))
    kind = probe.key[0] if probe else ""
    return Run(
        caller, request, recogniser, payer, now, services.clock.monotonic(), conversation,
        *unpack(conversation.state, found.prompt),
        conversation_caps(conversation, limits, callers_cap, now) + shared, found.balances, found.is_new, probe,
        is_named=bool(name),
        is_side_call=caller.is_side_call or kind == BY_RESTART or (kind == BY_ID and recogniser.is_opening),
        is_unrecorded=stored is None,
        is_paused=found.paused,
        openings=counts.get("opening", (0, 0))[0],
        agent_calls=counts.get("agent", (0, 0)),
    )  # fmt: skip


def _spends_our_key(caller: Caller, request: Request) -> bool:
    settings, rules = caller.settings, caller.rules
    if not settings.holds_keys:
        return False
    models = [route.model for route in settings.policy.routes if route.alias == request.model] or [request.model]
    models += filter(None, (rules.loops.model, rules.context.digest_model))
    return any(each.upstream.key for name in models for each in settings.models.chain(name, request.api.name))


async def check_ownership(ledger: Ledger, scope: str, references: Sequence[str]) -> None:
    """All agents are one customer to the provider, so only we can keep their stored responses apart."""
    marks = [id_mark(scope, reference) for reference in set(references)]
    if len(marks) > 2000 or not await ledger.knows(marks):
        raise Refusal("not_found", "This agent has no stored response, item or conversation with that id.", status=404)
