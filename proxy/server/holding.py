"""Holding an attempt's worst case before it is sent, and charging it afterwards."""

import itertools
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from msgspec.structs import replace

from proxy.apis.view import Reply
from proxy.conversation.memory import Memory, Stopped
from proxy.guards import budget, caps
from proxy.guards.judge import STEP_LIMIT, operator_stop
from proxy.ledger.contract import HoldRequest, LedgerUnavailable, Limit, Settlement
from proxy.observe.history import total_name
from proxy.pricing.rates import Usage
from proxy.refusal import Refusal, busy
from proxy.server.call import Call
from proxy.server.draft import Draft, Shape
from proxy.server.watch import Interrupted
from proxy.upstream.failures import Billing
from proxy.upstream.targets import Target

UNSEEN_TOKENS_A_SECOND = 300  # what a model may have thought, unseen, in a reply that was cut
MAX_WAITING = 5000
LARGEST_HOLD = 10**14  # nanodollars or tokens, so that sums stay exact in either ledger
_HOLD_IDS = (f"{prefix}{number}" for prefix in [secrets.token_hex(6)] for number in itertools.count())


@dataclass(slots=True)
class Ticket:
    """Leave to make one attempt."""

    request: HoldRequest
    plan: budget.Plan
    shape: Shape
    output_tokens: int
    taken_at: float
    label: str
    was_sent: bool = False
    sent_at: float = 0

    @property
    def target(self) -> Target:
        return self.plan.quote.target


async def reserve(call: Call, draft: Draft, targets: list[Target], memory: Memory) -> Ticket:
    await settle(call)
    ticket = await _hold(call, draft, targets, memory)
    request, tokens = ticket.request, ticket.output_tokens
    call.unsettled = Settlement(request.id, request.nanousd(tokens), request.tokens(tokens))  # until we know better
    return ticket


async def _hold(call: Call, draft: Draft, targets: list[Target], memory: Memory) -> Ticket:
    """Waits while other calls' holds are in the way."""
    books, waiting_for, turn = call.runtime.books, "", None
    with ExitStack() as line:
        while True:
            call.watch.check()
            ticket = _ticket(call, draft, targets, memory)
            if call.is_off_ledger:
                books.hold_unwritten(ticket.request)
                return ticket
            try:
                grant = await books.hold(ticket.request)
            except LedgerUnavailable:
                if not (call.is_shadow or call.settings.policy.on_ledger_failure == "allow"):
                    raise
                call.is_off_ledger = True
                continue
            call.balances.update(grant.balances)
            if grant.output_tokens is not None:
                ticket.output_tokens = grant.output_tokens
                return ticket
            if grant.halted:
                raise Stopped(operator_stop(paused=False))
            if not grant.balances[grant.blocked_by].holds:
                continue  # more was spent since we planned
            if books.waiting >= MAX_WAITING:
                raise _crowded(call, grant.blocked_by)
            if turn is None or grant.blocked_by != waiting_for:
                line.close()
                waiting_for, turn = grant.blocked_by, line.enter_context(books.place_in_line(grant.blocked_by))
            call.act("waited")
            try:
                with call.watch.during(call.time_left):
                    await turn.wait()
            except Interrupted as interruption:
                raise _crowded(call, waiting_for) if interruption.reason == "timeout" else interruption from None
            turn.clear()


def _crowded(call: Call, account: str) -> Refusal:
    key = next((cap.key for cap in call.caps if cap.limit.account == account), "")
    return busy(
        "other calls in flight leave no room for this one", key or f"agents.{call.decision.agent}.max_concurrent"
    )


def _ticket(call: Call, draft: Draft, targets: list[Target], memory: Memory) -> Ticket:
    conversation, limits, now = call.conversation, call.rules.conversation, call.runtime.books.ledger.now()
    assert conversation
    if now // 3600 != call.standing.now // 3600:  # a window may have ended while we waited
        call.caps = caps.conversation_caps(conversation, limits, call.callers_cap, now)
        call.caps += caps.budget_caps(call.caller.profile.budgets, call.identity, conversation.agent, now)

    def quote_for(target: Target, per_call: int | None = limits.max_output_tokens_per_call) -> budget.Quote:
        shape = draft.shape(target)
        if target is not draft.targets[0] and shape.view.limit and (most := target.settings.max_output_tokens):
            per_call = min(per_call or most, most)
        tier = call.runtime.health.model(target).quirks.tier
        return budget.quote(
            shape.view, target, shape.prompt.bound(target, call.memory), per_call, now, tier, draft.least_tokens
        )

    held_against = [cap.limit for cap in call.caps]
    if call.is_shadow:
        plan = _shadow_plan(
            call,
            quote_for(targets[0], None),
            lambda: budget.plan_call(targets, quote_for, call.caps, call.balances, limits, memory),
        )
        held_against = [Limit(limit.account, limit.expires_at) for limit in held_against]
    else:
        if draft.is_step and limits.max_steps is not None:
            held_against[0] = replace(held_against[0], max_steps=call.memory.turn_first_step + limits.max_steps)
            if call.balances[conversation.id].steps >= call.memory.turn_first_step + limits.max_steps:
                raise Stopped(STEP_LIMIT)
        plan = budget.plan_call(targets, quote_for, call.caps, call.balances, limits, memory)
        if (agent := call.caller.profile.agent) and agent.max_concurrent:
            held_against.append(Limit(f"open/{conversation.agent}", now + 86400, max_holds=agent.max_concurrent))
    quote = plan.quote
    if plan.most * max(quote.nanousd_per_token, quote.choices) > LARGEST_HOLD:
        raise Refusal("request_too_costly", "loopfuse refused this call: its output limit times n is beyond reason.")
    label = call.runtime.metrics.model_label(quote.target)
    request = HoldRequest(
        next(_HOLD_IDS),
        "" if call.is_shadow else conversation.id,
        held_against,
        quote.input_nanousd,
        quote.input_tokens,
        quote.nanousd_per_token,
        quote.choices,
        plan.least,
        plan.most,
        (caps.day_name(now), total_name(conversation.agent, label, "nanousd")),
    )
    return Ticket(request, plan, draft.shape(quote.target), plan.most, now, label)


def _shadow_plan(call: Call, quote: budget.Quote, enforced: Callable[[], budget.Plan]) -> budget.Plan:
    """Notes what enforcing would have done, and plans the call as it came."""
    tokens = quote.ceiling if quote.wanted is None else quote.wanted
    try:
        plan = enforced()
    except (Refusal, Stopped) as reason:
        call.refuse(reason)
    else:
        if plan.downgraded:
            call.act("downgraded", plan.bound_by)
        elif plan.most < tokens:
            call.act("clamped", plan.bound_by or "conversation.max_output_tokens_per_call")
    return budget.Plan(quote, tokens, tokens)


def charge(call: Call, ticket: Ticket, reply: Reply, billing: Billing | None, *, is_step: bool = False) -> None:
    """Readies the hold's settlement. `billing` says what to assume; None trusts the reply's usage if it has any."""
    request, target, usage = ticket.request, ticket.target, reply.usage
    held = request.nanousd(ticket.output_tokens)
    if billing == "nothing":
        usage, nanousd = Usage(), 0
    elif billing is None and usage is not None:
        nanousd = _cost(call, ticket, usage)
        if nanousd > held:
            call.act("overrun")
            call.runtime.alerts.overrun(call.settings, call.decision, request.id, held, nanousd)
    else:
        seconds = call.runtime.clock.monotonic() - ticket.sent_at
        seen = max(reply.output_bytes // 3, reply.pieces, usage.output if usage else 0)
        output = max(-(-seen // request.choices), int(seconds * UNSEEN_TOKENS_A_SECOND) + 1)
        output = ticket.output_tokens if billing == "hold" else min(output, ticket.output_tokens)
        usage, nanousd = Usage(request.input_tokens, output * request.choices), request.nanousd(output)
        call.decision.estimated = True
    call.unsettled = Settlement(request.id, nanousd, usage.input + usage.output, int(is_step))
    call.decision.add(usage, nanousd)
    call.runtime.metrics.charged(call.decision.agent, ticket.label, usage, nanousd)
    if target.is_guess and nanousd:
        call.decision.price_guessed = True


def _cost(call: Call, ticket: Ticket, usage: Usage) -> int:
    if usage.reported_nanousd is not None:
        return usage.reported_nanousd
    target = ticket.target
    nanousd = target.price(ticket.taken_at, usage.tier).rates(usage.input).cost_nanousd(usage)
    if usage.tier not in ("", "default", "standard", ticket.shape.view.tier):
        standard = target.price(ticket.taken_at).rates(usage.input).cost_nanousd(usage)
        if nanousd > standard:
            call.runtime.health.model(target).quirks.tier = usage.tier
    return nanousd


async def settle(call: Call) -> None:
    """Sends whatever is readied to the ledger."""
    settlement, call.unsettled = call.unsettled, Settlement()
    if settlement.hold or settlement.conversation:
        call.balances.update(await call.runtime.books.settle(settlement))
