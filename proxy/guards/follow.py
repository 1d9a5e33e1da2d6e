"""Following a conversation: which steps a request shows for the first time, and whether a person spoke."""

import re
from collections.abc import Sequence
from itertools import islice
from zlib import crc32

from msgspec.structs import replace

from proxy.apis.request import Request
from proxy.core.chat import Reply, ToolCall, Turn
from proxy.guards.verdict import NewStep, Run, Verdict
from proxy.runs.recognise import is_telling, reply_start
from proxy.runs.state import FollowState
from proxy.runs.steps import Action, Step, step_inside, steps_backwards

REMEMBERED_USER_TURNS = 12
READ_WHEN_JOINING = 12  # steps of a run that we meet late
_SUMMARY = re.compile(r"summary of (?:the |our |this )?(?:\w+ )?(?:conversation|steps)|conversation summary|<summary")


def read_steps(run: Run, verdict: Verdict) -> Verdict:
    request, state = run.request, verdict.state.follow
    turns = request.history.recent(2 * READ_WHEN_JOINING if run.is_new else 2)
    if run.is_side_call or not turns:
        return verdict
    history = steps_backwards(turns)
    step = next(history, None)
    if step is None or (request.references and _is_only_referred_to(step)):
        if run.is_new:  # so whatever looks like a step in it is an example
            return verdict.with_state(follow=replace(state, user_turns=(_user_print(turns[-1], after_results=False),)))
        step = _step_without_history(turns, state)
    if step is None:
        return verdict
    step_id = _step_id(request, turns[-1], step)
    if step_id == state.step_id and not _ends_in_our_reply(request, turns, step, state):
        return replace(verdict, step=step)  # a retry or a second sample
    new_steps, user_turns = [], state.user_turns
    for each in [*reversed(list(islice(history, READ_WHEN_JOINING if run.is_new else 0))), step]:
        by_person = False
        if each.spoken is not None:
            said = _user_print(each.spoken, after_results=bool(each.results))
            by_person = said not in user_turns and not _SUMMARY.search(each.spoken.text[:300].lower())
            user_turns = (*user_turns[1 - REMEMBERED_USER_TURNS :], said)
        seconds = run.now - state.replied_at if state.replied_at else 0
        new_steps.append(NewStep(_to_judge(each, by_person), by_person, seconds))
    verdict = verdict.with_state(follow=replace(state, user_turns=user_turns, step_id=step_id))
    return replace(verdict, step=step, new_steps=tuple(new_steps))


def _is_only_referred_to(step: Step) -> bool:
    return bool(step.action and step.action.is_speech and not step.action.calls[0].arguments)


def _step_without_history(turns: Sequence[Turn], state: FollowState) -> Step | None:
    last = turns[-1]
    if last.role == "system":
        return None
    if results := [turn for turn in turns if turn.role == "tool"]:
        return Step(None, results, last if last.role == "user" else None)
    if _user_print(last, after_results=False) not in state.user_turns[:1] and (inline := step_inside(last.text)):
        return inline
    return Step(None, [last]) if state.awaits_result else Step(None, [], last)


def _ids(request: Request, last: Turn, step: Step) -> str:
    calls = step.action.calls if step.action else ()
    return "".join([*[call.id for call in calls], last.call_id, *request.references[-1:]])


def _step_id(request: Request, last: Turn, step: Step) -> int:
    return crc32(
        f"{len(request.history.items)} {_ids(request, last, step)} {len(last.text)} {last.text[-200:]}".encode()
    )


def _ends_in_our_reply(request: Request, turns: Sequence[Turn], step: Step, state: FollowState) -> bool:
    """A client that keeps a window of equal steps sends equal requests, each ending in our latest reply."""
    if not state.last_reply or is_telling(_ids(request, turns[-1], step)):
        return False
    return step.action is None or state.last_reply == _reply_print(turns[step.start].text, turns[step.start].calls)


def _to_judge(step: Step, by_person: bool) -> Step | None:
    action = step.action
    if not step.results and step.spoken is not None:
        if by_person:
            return None
        step = Step(action, [step.spoken])  # a program's words are the step's result
    if step.results:
        return step if action is None or any(call.name or call.arguments for call in action.calls) else None
    return (
        step if action and action.calls[0].arguments and not action.is_speech else None
    )  # it sends only its own turns


def _user_print(turn: Turn, *, after_results: bool) -> int:
    # A program's reminder after each result, such as "12 steps left", is the same turn whatever its numbers.
    return crc32(turn.text.encode().translate(None, b" \t\r\n0123456789" if after_results else b" \t\r\n"))


def _reply_print(text: str, calls: Sequence[ToolCall]) -> int:
    return crc32(reply_start(text, calls)) or 1


def after_reply(state: FollowState, reply: Reply, action: Action, now: float) -> FollowState:
    last_reply = _reply_print(reply.text, reply.calls)
    return replace(state, replied_at=now, last_reply=last_reply, awaits_result=not action.is_speech)


def before_retry(state: FollowState) -> FollowState:
    return replace(state, last_reply=0)
