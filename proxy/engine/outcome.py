"""How a call went. Its reply's headers, its log line and its metrics all derive from this."""

import asyncio
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from proxy.apis.request import Request
from proxy.budget.accounts import Cap, warnings
from proxy.budget.charge import Charge
from proxy.budget.plan import Plan
from proxy.budget.room import Balance, HoldRequest
from proxy.core.actions import ActionName, GuardAction
from proxy.core.chat import Reply
from proxy.core.errors import CallError
from proxy.guards.verdict import Run, Verdict
from proxy.policy.caller import Caller
from proxy.policy.models import Deployment


class Attempt(Struct, frozen=True):
    """One request to one upstream."""

    plan: Plan
    label: str  # its model, as metrics name it
    hold: HoldRequest
    held_nanousd: int
    result: str  # "ok" once a reply has begun, or the kind of failure
    reply: Reply
    charge: Charge
    is_step: bool
    is_fallback: bool
    ran_away: bool  # its reply repeated one passage without end
    truncated_at: int = 0  # the limit of ours that cut its reply short
    final: "asyncio.Task[Attempt] | None" = None  # itself again, once we have read on after giving it up
    request_id: str = ""  # the provider's
    sent_at: float = 0  # by the monotonic clock
    seconds: float = 0
    output_limit: int | None = None  # as sent

    @property
    def deployment(self) -> Deployment:
        return self.plan.quote.deployment

    @property
    def is_overrun(self) -> bool:
        return self.charge.nanousd > self.held_nanousd


class Outcome(Struct, frozen=True):
    """Each stage of a call gives a new one. A call that is refused early has no run, and perhaps no caller."""

    caller: Caller | None = None
    request: Request | None = None
    run: Run | None = None
    verdict: Verdict | None = None
    balances: Mapping[str, Balance] = {}
    attempts: tuple[Attempt, ...] = ()
    actions: tuple[GuardAction, ...] = ()
    findings: tuple[str, ...] = ()
    served: Attempt | None = None  # the attempt whose reply the client gets
    reply: Reply | None = None  # what the client gets, whether a model wrote it or we did
    body: bytes = b""  # of that reply; for a stream, the part not yet sent
    headers: Mapping[str, str] = {}  # the provider's
    error: CallError | None = None  # beside a reply, what a last answer stands in for
    late: "asyncio.Task[tuple[Attempt, bytes]] | None" = (
        None  # `served` again, once its usage is in, and its last bytes
    )
    would_refuse: CallError | None = None  # in shadow mode
    enforced: bool = True  # else its actions are what enforcing would have done
    is_new_stop: bool = False  # it is the first call to meet its stop, or in shadow mode its would-be stop

    def acted(self, *actions: GuardAction) -> "Outcome":
        return replace(self, actions=(*self.actions, *actions))

    def has(self, name: ActionName) -> bool:
        return any([action.name == name for action in self.actions])

    @property
    def nanousd(self) -> int:
        return sum([attempt.charge.nanousd for attempt in self.attempts])

    @property
    def is_estimated(self) -> bool:
        return any([attempt.charge.estimated for attempt in self.attempts])

    def explanation(self) -> tuple[list[str], str]:
        """(the names of its actions, the policy key that bound the call)"""
        actions = [*self.actions, *[GuardAction("overrun") for attempt in self.attempts if attempt.is_overrun]]
        if self.run:
            actions += [GuardAction("warned", cap.key) for cap, _ in self.warnings()]
        if not actions:
            return [], self.error.limit if self.error else ""
        limits = [
            action.limit for action in sorted(actions, key=lambda action: action.name != "warned") if action.limit
        ]
        names = dict.fromkeys(name if self.enforced or name == "unmetered" else f"would-{name}" for name, _ in actions)
        return list(names), (self.error and self.error.limit) or "".join(limits[-1:])

    def warnings(self) -> list[tuple[Cap, float]]:
        return warnings(self.run.caps, self.balances, self.run.rules.conversation) if self.run else []


def judged(run: Run, verdict: Verdict) -> Outcome:
    """Before any attempt."""
    actions = (
        (GuardAction("unrecorded", "on_ledger_failure"), *verdict.actions) if run.is_unrecorded else verdict.actions
    )
    return Outcome(run.caller, run.request, run, verdict, run.balances, (), actions, verdict.findings)
