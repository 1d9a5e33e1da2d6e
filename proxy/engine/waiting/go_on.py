"""Asking an operator in place of a stop, and answering the same call once it may go on."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from proxy.core.actions import GuardAction
from proxy.core.errors import CallError
from proxy.core.offload import work_through
from proxy.engine import remember
from proxy.engine.answer import answer
from proxy.engine.call import Call
from proxy.engine.outcome import Outcome
from proxy.engine.services import Client
from proxy.guards import judge, limits, questions
from proxy.guards.verdict import Run
from proxy.ledger.contract import CallEnd, Change, LedgerUnavailable, Moment, Save
from proxy.runs.state import Waited, changed_parts
from proxy.runs.stored import pack
from proxy.runs.waiting import WaitingCall


async def go_on_if_allowed(call: Call, outcome: Outcome) -> Outcome:
    """Gives the call's last outcome, whose run and verdict are those by which it ended."""
    while (stop := outcome.error) and _may_wait(call, outcome, stop):
        waiting = await _begin(call, stop)
        if waiting is None:
            break
        outcome = outcome.acted(GuardAction("asked", stop.limit))
        try:
            run = await _wait(call, outcome, waiting)
        except CallError as interruption:
            is_answer = interruption.code == "stopped_by_operator" and await _is_halted(call)
            return outcome if is_answer else replace(outcome, result=interruption)
        if run is None:
            break
        try:
            verdict = await work_through(run.request.body.raw, judge(run))
        except CallError as error:  # the new policy's
            return replace(outcome, result=error)
        call = replace(call, run=run, verdict=verdict.acted("asked", stop.limit))
        remember.announce(call.services, run, call.verdict)
        again = await answer(call.services, run, call.verdict, call.client)
        outcome = replace(again, attempts=outcome.attempts + again.attempts, step=again.step or outcome.step)
    return outcome


def _may_wait(call: Call, outcome: Outcome, stop: CallError) -> bool:
    """A stop that came in the middle of a reply is past asking about. The next call meets it again."""
    has_had_a_reply = outcome.served or any(attempt.ran_away for attempt in outcome.attempts)
    if has_had_a_reply or outcome.has("unrecorded") or call.client.interrupts.reason:
        return False
    return questions.is_asked_about(call.run, stop) and not call.services.waiting_room.is_full


async def _begin(call: Call, stop: CallError) -> WaitingCall | None:
    """None if the question has had its time, too many of the caller's calls wait, or the ledger is away."""
    run = call.run
    books = call.services.books
    now = books.ledger.now()
    until = now + min(run.rules.ask_timeout, _seconds_left(call))
    question = questions.question_for(run, call.verdict, stop, now=now, until=until)
    waiting = WaitingCall(
        id=books.new_id(),
        caller=run.spender.key,
        conversation=run.conversation.id,
        thread=run.thread.id,
        agent=run.conversation.agent,
        resumes=run.conversation.resumes,
        question=question,
    )
    await _show_to_operators(call, stop, until)
    try:
        seated = await books.ledger.begin_wait(waiting)
    except LedgerUnavailable:
        return None
    if seated is None:
        return None
    waiting = waiting.with_times(seated.asked_at, seated.until)
    if seated.is_first:
        for tell in call.services.waiting_room.on_question:
            tell(waiting)
    return waiting


def _seconds_left(call: Call) -> float:
    """Of `timeouts.reply_start`, which counts from the call's arrival."""
    limit = call.verdict.timeouts.reply_start
    return float("inf") if limit is None else limit - (call.services.clock.monotonic() - call.run.started)


async def _show_to_operators(call: Call, stop: CallError, until: float) -> None:
    """Lists the conversation as active, however long it was idle, and keeps it from expiring under the wait."""
    run = call.run
    shared = call.verdict.shared
    is_nameless = not run.conversation.model and call.verdict.deployments
    change = Change(
        moment=Moment(shared.limits.starts, run.now),
        parts=changed_parts(shared, questions.once_asked(run, call.verdict, stop)),
        end=CallEnd(run.expiry_after(until), model=call.verdict.deployments[0].alias if is_nameless else ""),
    )
    await call.services.books.save(Save(run.conversation.id, run.conversation, change=change))


async def _wait(call: Call, outcome: Outcome, waiting: WaitingCall) -> Run | None:
    """The run once something has changed, or None at the timeout. Raises what interrupts the call."""
    ledger = call.services.books.ledger
    until = min(waiting.question.until, ledger.now() + _seconds_left(call))
    waited = limits.waiting_begun(call.verdict.shared, ledger.now(), until)
    await _save_waited(call, waited)
    try:
        with _kept_alive(call, outcome):
            run = await call.services.waiting_room.wait(ledger, call.run, until, call.client.interrupts)
    finally:
        waited = replace(waited, until=ledger.now())
        await _save_waited(call, waited)
        with suppress(LedgerUnavailable):  # then it is listed until its question's time is up
            await ledger.end_wait(waiting)
    return run and replace(run, shared=replace(run.shared, waited=waited))


async def _save_waited(call: Call, waited: Waited) -> None:
    """Of several calls that wait together, the last to end its wait has the say."""
    run = call.run
    books = call.services.books
    change = Change(moment=Moment(at=books.ledger.now()), parts={"waited": pack(waited)})
    await books.save(Save(run.conversation.id, run.conversation, change=change))


async def _is_halted(call: Call) -> bool:
    """Whether an operator stopped the conversation itself, which answers its question. A pause does not."""
    with suppress(LedgerUnavailable):
        return any(each.halted for each in await call.services.books.ledger.conversations([call.run.conversation.id]))
    return False


class _Silence:
    """Stands in for an upstream's stream, so that the client's is opened and kept alive."""

    def __init__(self, client: Client, outcome: Outcome) -> None:
        self._client = client
        self._outcome = replace(outcome, result=None, headers={"Content-Type": "text/event-stream"})

    def open_for_client(self) -> None:
        self._client.open_stream(self._outcome, None)

    def take_keep_alives(self) -> bytes:
        return b""


@contextmanager
def _kept_alive(call: Call, outcome: Outcome) -> Iterator[None]:
    """A stream that has been opened stays alive afterwards too, until its reply or its error begins."""
    if not call.run.request.stream:
        yield
        return
    call.client.keep_alives.heard_from(_Silence(call.client, outcome))
    try:
        yield
    finally:
        call.client.keep_alives.forget_upstream()
