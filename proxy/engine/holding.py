"""Planning an attempt, and holding its worst case."""

import itertools
import secrets
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from proxy.budget.accounts import SUB_AGENTS, Cap, budget_caps, conversation_caps, day_name, thread_account
from proxy.budget.plan import Plan, Quote, plan_call, quote
from proxy.budget.room import UNSPENT, HoldRequest, Limit
from proxy.core.actions import Actions
from proxy.core.errors import Refusal, Stopped, busy
from proxy.engine.interrupts import Overdue, Watch
from proxy.engine.outcome import Outcome
from proxy.engine.question import Prompts, Question
from proxy.engine.services import Services
from proxy.guards.limits import STEP_LIMIT, steps_before
from proxy.guards.stops import operator_stop
from proxy.guards.verdict import Run, Verdict
from proxy.ledger.contract import LedgerUnavailable, total_name
from proxy.ledger.holds import Hold
from proxy.policy.models import Deployment
from proxy.runs.conversation import MAIN

MAX_WAITING = 5000
LARGEST_HOLD = 10**14  # nanodollars or tokens, so that sums stay exact in either ledger
_HOLD_IDS = (f"{prefix}{number}" for prefix in [secrets.token_hex(6)] for number in itertools.count())


class Holder:
    def __init__(
        self, services: Services, run: Run, verdict: Verdict, question: Question, prompts: Prompts, watch: Watch,
        so_far: Outcome, fails_open: bool, actions: Actions,
    ) -> None:  # fmt: skip
        self._services, self._run, self._verdict, self._question, self._prompts = (
            services,
            run,
            verdict,
            question,
            prompts,
        )
        self._watch, self._fails_open, self._actions = watch, fails_open, actions
        self.balances, self._is_unrecorded = so_far.balances, so_far.has("unrecorded")

    async def take(self, candidates: Sequence[Deployment], time_left: Callable[[], float]) -> tuple[Plan, Hold]:
        """Waits while other calls' holds are in the way."""
        holds, watch = self._services.holds, self._watch
        with holds.waiter() as waiter:
            while True:
                watch.check()
                plan, request = self._plan(candidates, holds.ledger.now())
                if self._is_unrecorded:
                    return plan, holds.take_unrecorded(request)
                try:
                    hold, grant = await holds.take(request)
                except LedgerUnavailable:
                    if not self._fails_open:
                        raise
                    self._is_unrecorded = True
                    self._actions.add("unrecorded", "on_ledger_failure")
                    continue
                self.balances = {**self.balances, **grant.balances}
                if hold:
                    return plan, hold
                if grant.halted:
                    raise operator_stop(paused=False)
                if not grant.balances[grant.blocked_by].holds:
                    continue  # more was spent since we planned
                self._actions.add("waited")
                try:
                    with watch.during(time_left() if holds.waiting < MAX_WAITING else 0):
                        await waiter.wait(grant.blocked_by)
                except Overdue:
                    key = next((cap.key for cap in self._run.caps if cap.limit.account == grant.blocked_by), "")
                    key = key or f"agents.{self._run.conversation.agent}.max_concurrent"
                    raise busy("other calls in flight leave no room for this one", key) from None

    def _plan(self, deployments: Sequence[Deployment], now: float) -> tuple[Plan, HoldRequest]:
        run, state, balances, caps = self._run, self._verdict.state, self.balances, self._caps(now)
        rules, agent, limits = run.rules.conversation, run.caller.profile.agent, self._limits(caps)
        if self._question.is_step and rules.max_steps is not None:
            most_steps = steps_before(run, self._verdict) + rules.max_steps
            if balances.get(run.steps_account, UNSPENT).steps >= most_steps:
                raise Stopped(STEP_LIMIT)
            limits = [
                replace(each, max_steps=most_steps) if each.account == run.steps_account else each for each in limits
            ]
        if agent and agent.max_concurrent:
            limits.append(Limit(f"open/{run.conversation.agent}", now + 86400, max_holds=agent.max_concurrent))
        quote_for = partial(self._quote, now=now, per_call=rules.max_output_tokens_per_call)
        plan = plan_call(deployments, quote_for, caps, balances, rules, state.routing.downgraded_for)
        return plan, self._hold_request(plan, limits, now)

    def _limits(self, caps: Sequence[Cap]) -> list[Limit]:
        """The caps' accounts, and those that only count."""
        run, conversation = self._run, self._run.conversation
        counting = [thread_account(conversation.id, run.thread.id)] * (run.thread.id != MAIN)
        counting += [conversation.id + SUB_AGENTS] * run.is_sub_agent
        return [cap.limit for cap in caps] + [Limit(account, conversation.expires_at) for account in counting]

    def _caps(self, now: float) -> Sequence[Cap]:
        run = self._run
        if now // 3600 == run.now // 3600:
            return run.caps
        own = conversation_caps(run.conversation, run.rules.conversation, run.caller.max_nanousd, now)
        return own + budget_caps(run.caller.profile.budgets, run.payer, run.conversation.agent, now)  # new windows

    def _quote(self, deployment: Deployment, now: float, per_call: int | None) -> Quote:
        prompt, most = self._prompts.of(deployment), deployment.settings.max_output_tokens
        if deployment is not self._question.deployments[0] and prompt.request.limit and most:
            per_call = min(per_call or most, most)
        tier = self._services.health.model(deployment).quirks.tier
        return quote(prompt, deployment, per_call, now, tier, self._question.least_tokens)

    def _hold_request(self, plan: Plan, limits: Sequence[Limit], now: float) -> HoldRequest:
        quote, conversation = plan.quote, self._run.conversation
        if plan.most * max(quote.nanousd_per_token, quote.choices) > LARGEST_HOLD:
            raise Refusal(
                "request_too_costly", "loopfuse refused this call: its output limit times n is beyond reason."
            )
        total = day_name(now), total_name(conversation.agent, self._services.model_label(quote.deployment), "nanousd")
        return HoldRequest(
            next(_HOLD_IDS), conversation.id, limits, quote.input_nanousd, quote.prompt.bound, quote.nanousd_per_token,
            quote.choices, plan.least, plan.most, total,
        )  # fmt: skip
