"""Playing recordings through the engine, on a ledger in memory, with recorded replies in place of a provider."""

import dataclasses
import itertools
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from proxy.apis.request import Request
from proxy.budget.charge import price_of
from proxy.core.chat import Usage
from proxy.core.clock import Clock
from proxy.core.errors import Refusal, Stopped
from proxy.core.lru import BoundedMap
from proxy.engine.handle import handle
from proxy.engine.interrupts import Watch
from proxy.engine.outcome import Outcome
from proxy.engine.services import Client, Order, Received, Services
from proxy.guards.runaway import RUNAWAY, repeats_itself
from proxy.ledger.holds import Holds
from proxy.ledger.sqlite import SqliteLedger
from proxy.ledger.sqlite_database import in_memory
from proxy.policy.caller import Caller
from proxy.policy.schema import Agent, Context, Policy, Rate, overridden
from proxy.policy.settings import Settings
from proxy.replay.recordings import Recording
from proxy.upstream.failures import Failure, Kind
from proxy.upstream.health import Health


@dataclass
class Result:
    id: str | int
    requests: int = 0
    stopped_at: int | None = None
    code: str | None = None
    why: str = ""
    nudges: int = 0
    cut_short: int = 0  # replies that were longer than the output limit that the policy would have set
    nanousd: int = 0  # as recorded
    guarded_nanousd: int = 0
    route: str = ""


class _RecordedClock(Clock):
    def __init__(self, now: float) -> None:
        self.time = now

    def now(self) -> float:
        return self.time


class _RecordedClient(Client):
    def __init__(self, caller: Caller, request: Request) -> None:
        self.watch, self._caller, self._request, self.outcome = Watch(), caller, request, Outcome()

    def authenticate(self) -> Caller:
        return self._caller

    async def read(self) -> Request:
        return self._request

    async def finish(self, outcome: Outcome) -> None:
        self.outcome = outcome


def replayable(policy: Policy) -> Settings:
    """Nothing is sent, so no key need be at hand. Left out too is all that would ask a model something new."""
    calm = {
        "mode": "enforce",
        "on_stop": "error",
        "on_failure": "error",
        "context": Context().model_dump(),
        "tools": {"invalid_calls": "count", "min_steps": None},
    }
    calm |= {"loops": {"openings_per_minute": None}}
    update = {
        "upstreams": {
            name: each.model_copy(update={"api_key_env": None, "ca_file": None, "rate": Rate()})
            for name, each in policy.upstreams.items()
        },
        "agents": {
            name: overridden(agent, Agent.model_validate(calm | {"key_env": None, "requests_per_minute": None}))
            for name, agent in policy.agents.items()
        },
    }
    return Settings(
        overridden(policy, Policy.model_validate(calm | {"alerts": ()})).model_copy(update=update), {}, Path()
    )


class Player:
    def __init__(self, settings: Settings, now: float) -> None:
        self._settings, self._now, self._clock = settings, now, _RecordedClock(now)
        holds, health = Holds(SqliteLedger(in_memory(), self._clock)), Health(self._clock, lambda deployment: None)
        self._services = Services(self._clock, holds, health, self._send, lambda deployment: "", BoundedMap(1))
        self._runs = itertools.count()
        self.captured: dict[str | int, Result] = {}

    async def play(self, recording: Recording) -> Result | None:
        """None for a captured call: its run is in `captured`, and may go on in a later line."""
        profile = self._settings.agents.get(recording.agent, self._settings.default)
        if is_whole := recording.payer is None:  # with no times, so budgets over a window mean nothing
            profile = dataclasses.replace(profile, budgets=())
        result = Result(recording.id) if is_whole else self.captured.setdefault(recording.id, Result(recording.id))
        session = f"run {next(self._runs)}" if is_whole else f"captured {recording.id}"
        for self._exchange in recording.exchanges:
            caller = Caller(
                self._settings,
                profile,
                recording.payer or "",
                session=session,
                is_side_call=self._exchange.is_side_call,
            )
            await self._play(_RecordedClient(caller, self._exchange.request), result)
        return result if is_whole else None

    async def _play(self, client: _RecordedClient, result: Result) -> None:
        exchange = self._exchange
        self._clock.time = exchange.arrived_at or self._now
        if result.stopped_at is None:
            await handle(self._services, client)
            outcome = client.outcome
            result.guarded_nanousd += outcome.nanousd
            result.nudges += outcome.has("nudged")
            result.cut_short += bool(
                outcome.reply and exchange.reply and outcome.reply.truncated > exchange.reply.truncated
            )
            if (error := outcome.error) and not isinstance(error, Failure):
                result.stopped_at, result.code, result.why = result.requests, error.code, error.limit
                if error.limit == "loops" and outcome.verdict:
                    result.why = outcome.verdict.state.loop.kind.replace("_", " ")
        result.requests += 1
        if exchange.reply and exchange.reply.usage:
            with suppress(Refusal):
                deployment = self._settings.models.chain(
                    self._model(client.outcome, result), exchange.request.api.name
                )[0]
                result.nanousd += price_of(exchange.reply.usage, deployment, self._clock.time)

    def _model(self, outcome: Outcome, result: Result) -> str:
        """The one asked for, which for an alias is the one that its route chose."""
        result.route = outcome.verdict.state.routing.route if outcome.verdict else result.route
        model = self._exchange.request.model
        return (
            result.route
            if result.route and any(route.alias == model for route in self._settings.policy.routes)
            else model
        )

    async def _send(self, order: Order, watch: Watch) -> Received:
        exchange, reply = self._exchange, self._exchange.reply
        self._clock.time = exchange.ended_at or self._clock.time
        if reply is None:
            return Received(error=Failure(Kind.REFUSED, 502, "The recorded call got no reply."), billing="nothing")
        if (usage := reply.usage) and order.sending.model != self._settings.models.chain(
            order.request.model, order.request.api.name
        )[0].name:
            reply = replace(reply, usage=(usage := replace(usage, reported_nanousd=None)))  # that was another model's
        if usage and usage.output > order.most_tokens and order.sending.limit is not None:
            reply = replace(reply, truncated=True, usage=_cut(usage, order.most_tokens))
        ran_away = order.request.stream and order.caller.rules.loops.enabled and repeats_itself(reply.text)
        return Received(reply, error=Stopped(RUNAWAY) if ran_away else None)


def _cut(usage: Usage, output: int) -> Usage:
    """A reported cost can't be taken apart, so the shorter reply goes by the listed price, unless it was free."""
    parts = {"reasoning": min(usage.reasoning, output), "audio_output": min(usage.audio_output, output)}
    return replace(usage, output=output, reported_nanousd=0 if usage.reported_nanousd == 0 else None, **parts)
