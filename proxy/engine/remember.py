"""Telling the ledger what a call has changed: once when it arrives, and once when it ends.

A call sends only its own changes, so calls that run side by side never undo each other's.
"""

import math
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from proxy import guards
from proxy.apis.api import ConversationApi
from proxy.budget.accounts import SUB_AGENTS
from proxy.core.actions import GuardAction
from proxy.core.errors import Stopped
from proxy.core.lru import BoundedMap
from proxy.core.offload import Staged, at_once, work_through
from proxy.engine.attempts.attempt import Attempt
from proxy.engine.finding.claims import leave_clues
from proxy.engine.finding.marks import marks_for, open_calls_of, restart_mark
from proxy.engine.finding.open_steps import keep_open_step, may_rewrite
from proxy.engine.finding.other_threads import marks_for_other_threads
from proxy.engine.outcome import Outcome
from proxy.engine.services import Services
from proxy.guards import stops
from proxy.guards.guard import Ending, Memory, Served
from proxy.guards.standing import takes_up_finished_work
from proxy.guards.tool_calls import is_final
from proxy.guards.verdict import Run, Verdict
from proxy.ledger.contract import CallEnd, Change, Counter, Ledger, LedgerUnavailable, Moment, Save
from proxy.runs.actions import read_action
from proxy.runs.conversation import ACTIVE_SECONDS, MAIN
from proxy.runs.mark_keys import digest
from proxy.runs.state import changed_parts
from proxy.runs.stored import pack


def announce(services: Services, run: Run, verdict: Verdict) -> None:
    """Other calls must learn at once that a person spoke, or whose conversation it is: the reply may take minutes."""
    parts = changed_parts(run.shared, verdict.shared)
    if (parts or run.new_tags) and not run.is_unrecorded:
        change = Change(moment=_moment(run, verdict), parts=parts, tags=run.new_tags)
        if takes_up_finished_work(run, verdict):
            # The call's own end must win, even if it reaches the ledger first.
            just_before = replace(change.moment, at=math.nextafter(run.now, -math.inf))
            change = replace(change, moment=just_before, status="running")
        save = Save(run.conversation.id, run.conversation, change=change)
        if run.caller.claim and run.caller.is_unproven:
            run.caller.claim.put_off.append(partial(services.books.save, save))
        else:
            services.books.save_soon(save)


async def remember(services: Services, run: Run, verdict: Verdict, outcome: Outcome, *, has_left: bool) -> Outcome:
    """Saves what the call leaves for the next. Gives the outcome with its ending, and the balances after it."""
    ledger = services.books.ledger
    stopped = outcome.trouble or outcome.would_refuse
    if isinstance(stopped, Stopped):
        outcome = replace(outcome, is_new_stop=await _is_new_stop(ledger, run, verdict, stopped, outcome))
    if run.caller.claim:
        if run.caller.is_unproven:
            return _unsaved(run, outcome, ledger.now(), has_left=has_left)
        await leave_clues(services, run, outcome.reply)
    work = work_out(run, verdict, outcome, ledger.now(), services.returning_tools, has_left)
    outcome, save = await work_through(run.request.body.raw, work)
    if outcome.ending and may_rewrite(services, run):
        await keep_open_step(services, run, outcome.ending)
    return await _save(services, outcome, save)


def _unsaved(run: Run, outcome: Outcome, now: float, *, has_left: bool) -> Outcome:
    """A token that may be forged leaves nothing. So a stop is not stored, and the next call meets it anew."""
    outcome = replace(outcome, ending=_ending(run, outcome, now, has_left=has_left))
    return outcome.acted(GuardAction("uncounted")) if outcome.nanousd else outcome


async def remember_late_usage(services: Services, run: Run, verdict: Verdict, outcome: Outcome) -> Outcome:
    """Saves only the provider's count, as the rest of the thread's state may be a later step's by now."""
    if run.caller.is_unproven:
        return outcome
    now = services.books.ledger.now()
    memory = at_once(guards.remember(run, verdict, _ending(run, outcome, now, has_left=False)))
    save = Save(
        run.conversation.id,
        run.conversation,
        thread_id=run.thread.id,
        prompt=_prompt_to_save(run, memory),
        change=Change(end=CallEnd(run.expiry_after(now))),
        accounts=_accounts(run),
    )
    return await _save(services, replace(outcome, memory=memory), save)


async def _is_new_stop(ledger: Ledger, run: Run, verdict: Verdict, stopped: Stopped, outcome: Outcome) -> bool:
    """Calls that run side by side all find the stop new, so the ledger says which was first."""
    if not stops.is_stopped_anew(run, verdict, stopped, enforced=stopped is outcome.trouble):
        return False
    which = digest(*stops.identity(run, verdict, stopped))
    kind = "unproven-stop" if run.caller.is_unproven else "stop"
    with suppress(LedgerUnavailable):
        return run.is_unrecorded or await ledger.count(Counter(f"{kind}/{which}", ACTIVE_SECONDS)) == 1
    return True


async def _save(services: Services, outcome: Outcome, save: Save) -> Outcome:
    if outcome.has("unrecorded"):
        return outcome
    return replace(outcome, balances={**outcome.balances, **await services.books.save(save)})


def work_out(
    run: Run, verdict: Verdict, outcome: Outcome, now: float, returning: BoundedMap[str, float], has_left: bool
) -> Staged[tuple[Outcome, Save]]:
    """All of `remember` that needs no ledger. `returning` is as `Services.returning_tools`."""
    ending = _ending(run, outcome, now, has_left=has_left)
    memory = yield from guards.remember(run, verdict, ending)
    restart = restart_mark(run, verdict, ending)
    marks = [restart] if restart else marks_for(run, verdict, ending, returning)
    yield
    save = Save(
        run.conversation.id,
        run.conversation,
        thread=replace(
            run.thread,
            status=memory.thread_status,
            state=pack(memory.state),
            # A call that is no step of the thread must not win over a step that is in flight.
            as_of=max(run.thread.as_of, run.now) if run.is_followed else run.thread.as_of,
        ),
        thread_id=run.thread.id,
        prompt=_prompt_to_save(run, memory),
        change=_change(run, verdict, outcome, memory, now),
        marks=marks + marks_for_other_threads(run, ending),
        unless_twin_since=now - ACTIVE_SECONDS if restart else 0,
        open_calls=open_calls_of(run, verdict, ending, returning),
        accounts=_accounts(run),
    )
    return replace(outcome, ending=ending, memory=memory), save


def _ending(run: Run, outcome: Outcome, now: float, *, has_left: bool) -> Ending:
    reply = outcome.reply
    has_history = isinstance(run.request.api, ConversationApi)
    action = read_action(reply.text, reply.calls) if reply and has_history else None
    may_be_repeated = (has_left or reply.is_empty) if reply else _may_be_lost(run, outcome)
    return Ending(
        now=now,
        reply=reply,
        action=action,
        is_final=bool(reply and action and is_final(reply, action, run.rules.tools)),
        served=_as_served(outcome.served) if outcome.served else None,
        error=outcome.trouble,
        would_refuse=outcome.would_refuse,
        is_new_stop=outcome.is_new_stop,
        was_answered=outcome.has("answered"),
        dropped_thinking=outcome.has("thinking-dropped"),
        expects_retry=has_history and may_be_repeated,
        findings=outcome.findings,
    )


def _as_served(attempt: Attempt) -> Served:
    return Served(attempt.plan, attempt.reply, attempt.is_step, attempt.is_fallback, attempt.truncated_at)


def _may_be_lost(run: Run, outcome: Outcome) -> bool:
    """Whether a repeat of this unanswered request needs a mark. One that lasting marks find does not, once stopped."""
    if type(outcome.trouble) is not Stopped:
        return True
    is_barely_known = run.found_by is None or run.found_by.max_uses > 0
    return is_barely_known and not (run.recogniser.is_opening or run.recogniser.is_impersonal)


def _change(run: Run, verdict: Verdict, outcome: Outcome, memory: Memory, now: float) -> Change:
    made_a_step = any([attempt.counts_as_step for attempt in outcome.attempts])
    end = CallEnd(
        expires_at=run.expiry_after(now),
        nanousd=outcome.nanousd,
        unused_step=0 if made_a_step else outcome.step,
        model=_model_to_show(run, verdict, outcome),
        would_stop=memory.shared.would_stop is not None,
    )
    parts = changed_parts(run.shared, memory.shared)
    return Change(moment=_moment(run, verdict), parts=parts, status=memory.status, end=end)


def _model_to_show(run: Run, verdict: Verdict, outcome: Outcome) -> str:
    """Empty if the conversation's stays as it is."""
    if outcome.served and run.thread.kind != "side":
        return outcome.served.deployment.name
    return verdict.deployments[0].alias if run.is_new and run.thread.id == MAIN else ""


def _moment(run: Run, verdict: Verdict) -> Moment:
    return Moment(verdict.shared.limits.starts, run.now)


def _prompt_to_save(run: Run, memory: Memory) -> bytes:
    """Empty if it has not changed, so that a late count of the step before is not undone."""
    return b"" if memory.prompt == run.prompt else pack(memory.prompt)


def _accounts(run: Run) -> list[str]:
    accounts = [cap.limit.account for cap in run.caps]
    if run.is_sub_agent:
        accounts.append(run.conversation.id + SUB_AGENTS)
    return accounts
