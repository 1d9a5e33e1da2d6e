"""Running the real guards over recordings, with balances in memory for a ledger."""

from collections import defaultdict
from dataclasses import dataclass, field

from proxy.conversation.memory import Memory, Stopped
from proxy.guards import budget, caps, judge
from proxy.guards.bounds import Prompt
from proxy.guards.routing import choose_route
from proxy.guards.runaway import RUNAWAY, repeats_itself
from proxy.ledger.contract import Balance, Conversation
from proxy.policy.schema import Rules
from proxy.pricing.rates import Usage
from proxy.refusal import Refusal
from proxy.replay.recordings import Exchange, Recording
from proxy.server.settings import Settings
from proxy.upstream.targets import Target


@dataclass
class Result:
    id: str | int
    requests: int = 0
    stopped_at: int | None = None
    code: str | None = None
    why: str = ""
    nudges: int = 0
    nanousd: int = 0  # as recorded
    guarded_nanousd: int = 0
    memory: Memory = field(default_factory=Memory)
    balances: defaultdict[str, Balance] = field(default_factory=lambda: defaultdict(Balance))


class Player:
    def __init__(self, settings: Settings, now: float) -> None:
        self._settings, self._now = settings, now
        self._shared: defaultdict[str, Balance] = defaultdict(Balance)
        self.captured: dict[str | int, Result] = {}

    def play(self, recording: Recording) -> Result | None:
        """None for a captured call: its run is in `captured`, and may go on in a later line."""
        is_whole = recording.payer is None
        result = Result(recording.id) if is_whole else self.captured.setdefault(recording.id, Result(recording.id))
        for exchange in recording.exchanges:
            self._play(exchange, recording, result)
        return result if is_whole else None

    def _play(self, exchange: Exchange, recording: Recording, result: Result) -> None:
        view, now = exchange.view, exchange.arrived_at or self._now
        usage = exchange.reply.usage if exchange.reply else None
        try:
            route = choose_route(view, self._settings.policy.routes, result.memory)
            targets = self._settings.targets.chain(route.model if route else view.model, view.api.name)
            result.nanousd += _cost(targets[0], usage, now)
            if result.stopped_at is None:
                self._guard(exchange, recording, result, targets, now)
        except (Stopped, Refusal) as reason:
            cause = reason.stop if isinstance(reason, Stopped) else reason
            if result.stopped_at is None:
                result.stopped_at, result.code = result.requests, cause.code
                result.why = result.memory.loop_kind.replace("_", " ") if cause.limit == "loops" else cause.limit
        result.requests += 1

    def _guard(
        self, exchange: Exchange, recording: Recording, result: Result, targets: list[Target], now: float
    ) -> None:
        view, reply, memory, balances = exchange.view, exchange.reply, result.memory, result.balances
        profile = self._settings.agents.get(recording.agent, self._settings.default)
        rules: Rules = profile.rules
        if not targets[0].is_priced:
            raise Refusal("unpriced_model", "", limit="unknown_models")
        standing = judge.Standing(memory, now, balances["run"].steps, not result.requests, exchange.is_aside)
        verdict = judge.judge(view, standing, rules)
        if verdict.stop:
            raise Stopped(verdict.stop)
        result.nudges += "nudged" in verdict.actions
        applying = caps.conversation_caps(Conversation("run"), rules.conversation, None, now)
        if recording.payer is not None:
            shared = caps.budget_caps(profile.budgets, recording.payer, profile.name, now)
            balances.update({cap.limit.account: self._shared[cap.limit.account] for cap in shared})
            applying += shared
        prompt = Prompt(view) if exchange.input_bound is None else None

        def quote_for(target: Target) -> budget.Quote:
            bound = prompt.bound(target, memory) if prompt else min(exchange.input_bound or 0, target.window or 10**12)
            return budget.quote(view, target, bound, rules.conversation.max_output_tokens_per_call, now)

        target = budget.plan_call(targets, quote_for, applying, balances, rules.conversation, memory).quote.target
        if reply is None:
            memory.last_reply = 0
            return
        cost = _cost(target, reply.usage, now)
        result.guarded_nanousd += cost
        for cap in applying:
            balance = balances[cap.limit.account]
            balance.nanousd, balance.steps = balance.nanousd + cost, balance.steps + 1
            balance.tokens += reply.usage.input + reply.usage.output if reply.usage else 0
        if view.stream and rules.loops.enabled and repeats_itself(reply.text):
            raise Stopped(RUNAWAY)
        if prompt:
            prompt.remember(target, reply, memory, will_recur=not verdict.notes)
        judge.remember(reply, standing, rules, exchange.ended_at or now, history_is_hidden=prompt is not None)


def _cost(target: Target, usage: Usage | None, now: float) -> int:
    if usage is None:
        return 0
    return usage.reported_nanousd or target.price(now, usage.tier).rates(usage.input).cost_nanousd(usage)
