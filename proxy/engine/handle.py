"""A call's whole path: read, identify, judge, answer, save, finish.

It takes three trips to the ledger: to find the conversation, to hold an attempt's worst case, and to settle that hold
and save the conversation. The last comes before the client sees the end of the reply, so its next step is recognised.
"""

from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from proxy.core.errors import CallError, Stopped
from proxy.core.offload import work_on
from proxy.engine import enforce, remember, shadow
from proxy.engine.identify import identify
from proxy.engine.outcome import Outcome
from proxy.engine.services import Client, Services
from proxy.guards import judge, stops
from proxy.guards.verdict import Run, Verdict
from proxy.ledger.contract import Counter, Ledger, LedgerUnavailable, Save
from proxy.policy.schema import Policy, Rules
from proxy.runs.conversation import ACTIVE_SECONDS
from proxy.runs.recognise import digest


class Mode(Protocol):
    """What is done with a verdict. `enforce` and `shadow` are the two."""

    def fails_open(self, policy: Policy) -> bool: ...

    def refuse(self, outcome: Outcome, refusal: CallError) -> Outcome: ...

    async def answer(self, services: Services, run: Run, verdict: Verdict, client: Client) -> Outcome: ...


def mode_of(rules: Rules) -> Mode:
    return shadow if rules.mode == "shadow" else enforce


async def handle(services: Services, client: Client) -> None:
    caller = request = None
    try:
        caller = client.authenticate()
        request = await client.read()
        mode = mode_of(caller.rules)
        run = await identify(services, caller, request, fails_open=mode.fails_open(caller.settings.policy))
        verdict = await work_on(request.body.raw, judge, run)
    except CallError as error:
        return await client.finish(Outcome(caller, request, error=error))

    outcome = await mode.answer(services, run, verdict, client)
    if isinstance(stopped := outcome.error or outcome.would_refuse, Stopped):
        outcome = replace(
            outcome, is_new_stop=await _is_new_stop(services.holds.ledger, run, verdict, stopped, outcome)
        )
    now, returning, has_left = services.holds.ledger.now(), services.returning_tools, client.watch.has_left
    save = await work_on(request.body.raw, remember.call, run, verdict, outcome, now, returning, has_left)
    outcome = await _save(services, outcome, save)

    if outcome.late:  # a stream's usage is slow to come, and the client need not wait for it
        await client.flush(outcome)
        served, rest = await outcome.late
        outcome = replace(
            outcome, attempts=(*outcome.attempts[:-1], served), served=served, reply=served.reply, body=rest
        )
        outcome = await _save(services, outcome, remember.count(run, verdict, served))
    await client.finish(outcome)
    for attempt in outcome.attempts:
        if attempt.final:
            client.settled(outcome, attempt, await attempt.final)


async def _is_new_stop(ledger: Ledger, run: Run, verdict: Verdict, stopped: Stopped, outcome: Outcome) -> bool:
    """Calls that run side by side all find the stop new, so the ledger says which was first."""
    if not stops.is_stopped_anew(run, verdict, stopped, enforced=stopped is outcome.error):
        return False
    thread = "" if stops.ends_conversation(run, stopped) else run.thread.id
    which = digest(run.conversation.id, thread, stopped.code, stopped.stop.cap, str(verdict.shared.limits.starts))
    with suppress(LedgerUnavailable):
        return run.is_unrecorded or await ledger.count(Counter(f"stop/{which}", ACTIVE_SECONDS)) == 1
    return True


async def _save(services: Services, outcome: Outcome, save: Save) -> Outcome:
    if outcome.has("unrecorded"):
        return outcome
    return replace(outcome, balances={**outcome.balances, **await services.holds.save(save)})
