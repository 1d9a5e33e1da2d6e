"""Judging a request and remembering its reply. There is no I/O here, so serving, shadow mode and replay share it."""

import re
from itertools import islice
from zlib import crc32

from msgspec import Struct, field

from proxy.apis.api import ConversationApi
from proxy.apis.view import Reply, Turn, View
from proxy.conversation import prints
from proxy.conversation.memory import Memory, Stop
from proxy.conversation.recognise import gist, is_telling
from proxy.conversation.steps import Action, Step, read_action, step_inside, steps_backwards
from proxy.guards import loops, tools
from proxy.policy.schema import Rules

REMEMBERED_USER_TURNS = 12
_SUMMARY = re.compile(r"summary of (?:the |our |this )?(?:\w+ )?(?:conversation|steps)|conversation summary|<summary")
_LIFTED_BY_A_PERSON = ("loop_detected", "step_limit", "time_limit")


class Standing(Struct):
    """What is known about a conversation when a request arrives."""

    memory: Memory
    now: float
    steps: int  # model calls so far
    is_new: bool = False
    is_aside: bool = False  # it only quotes the conversation, as a request for a summary does
    resumes: int = 0


class Verdict(Struct):
    stop: Stop | None = None
    notes: list[str] = field(default_factory=list)
    results: dict[int, str] = field(default_factory=dict)  # replacement text, by turn
    actions: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    looping: bool = False
    repeats: int = 0  # how many steps back the latest step's like was


def judge(view: View, standing: Standing, rules: Rules) -> Verdict:
    """Updates the memory with what the request shows."""
    memory, verdict = standing.memory, Verdict()
    if standing.is_new or memory.resumes != standing.resumes:
        _start_turn(standing)
        loops.forgive(memory)
        memory.resumes, memory.stop = standing.resumes, None
    if isinstance(view.api, ConversationApi) and not standing.is_aside:
        step = _follow(view, standing, rules, verdict)
        verdict.results = tools.mend_results(view, step, rules.tools, verdict.findings, verdict.actions)
        if rules.loops.enabled:
            _climb_ladder(step, memory, rules, verdict)
    reached = _limit_reached(standing, rules)
    if memory.stop and not _still_applies(memory.stop, reached, rules):
        memory.stop = None
    verdict.stop = memory.stop or verdict.stop or reached
    return verdict


def _still_applies(stop: Stop, reached: Stop | None, rules: Rules) -> bool:
    """The policy may have changed since."""
    if stop.code in ("step_limit", "time_limit"):
        return reached is not None
    return stop.code != "loop_detected" or rules.loops.enabled


def _start_turn(standing: Standing) -> None:
    memory = standing.memory
    memory.turn_started_at, memory.turn_first_step = standing.now, standing.steps
    memory.reasked_early_answer, memory.told_steps = False, 0


def _follow(view: View, standing: Standing, rules: Rules, verdict: Verdict) -> Step | None:
    memory, history = standing.memory, steps_backwards(view.turns)
    step = next(history, None)
    if step is None or (
        step.action and step.action.is_speech and not step.action.calls[0].arguments and view.references
    ):
        step = _step_without_history(view, standing)
    if step is None or not _is_next_step(view, step, memory):
        return step
    if standing.is_new:
        # Of a run that we join late, we read the recent past too, but stop it only after a nudge.
        for earlier in reversed(list(islice(history, loops.REMEMBERED_STEPS))):
            _take_step(earlier, standing, rules, 0)
    tool_seconds = standing.now - memory.replied_at if memory.replied_at else 0
    verdict.repeats = _take_step(step, standing, rules, tool_seconds)
    return step


def _step_without_history(view: View, standing: Standing) -> Step | None:
    memory, last = standing.memory, view.turns[-1] if view.turns else None
    if last is None or last.role == "system":
        return None
    if standing.is_new:  # so whatever looks like a step in it is an example
        memory.user_turns = [_user_print(last, after_results=False)]
        return None
    if results := [turn for turn in view.turns if turn.role == "tool"]:
        return Step(None, results, last if last.role == "user" else None)
    if _user_print(last, after_results=False) not in memory.user_turns[:1] and (inline := step_inside(last.text)):
        return inline
    return Step(None, [last]) if memory.awaits_result else Step(None, [], last)


def _is_next_step(view: View, step: Step, memory: Memory) -> bool:
    """False for a retry or a second sample, which shows a step that is already counted."""
    last = view.turns[-1]
    calls = step.action.calls if step.action else ()
    ids = "".join(call.id for call in calls) + last.call_id + "".join(view.references[-1:])
    step_id = crc32(f"{len(view.turns)} {ids} {len(last.text)} {last.text[-200:]}".encode())
    repeated, memory.step_id = step_id == memory.step_id, step_id
    if not repeated:
        return True
    if not memory.last_reply or is_telling(ids):
        return False
    # A client that keeps a window of equal steps sends equal requests, each ending in our latest reply.
    turn = view.turns[step.start]
    return step.action is None or memory.last_reply == _reply_print(turn.text, Reply(calls=turn.calls))


def _take_step(step: Step, standing: Standing, rules: Rules, tool_seconds: float) -> int:
    memory, spoken = standing.memory, step.spoken
    is_person = False
    if spoken is not None:
        said = _user_print(spoken, after_results=bool(step.results))
        is_person = said not in memory.user_turns and not _SUMMARY.search(spoken.text[:300].lower())
        memory.user_turns = [*memory.user_turns[1 - REMEMBERED_USER_TURNS :], said]
    answered_in_words = not step.results
    if answered_in_words and spoken is not None and not is_person:
        step = Step(step.action, [spoken])
    repeats = 0
    if step.results and not (step.action and not any(call.name or call.arguments for call in step.action.calls)):
        repeats = loops.observe(memory, step, rules.loops, tool_seconds)
    elif spoken is None and step.action and step.action.calls[0].arguments and not step.action.is_speech:
        repeats = loops.observe(memory, step, rules.loops, tool_seconds)  # an agent that sends only its own turns
    if is_person:
        _start_turn(standing)
        memory.nudged = False
        if answered_in_words and not memory.stop:
            loops.forgive(memory)
        if memory.stop and memory.stop.code in _LIFTED_BY_A_PERSON:
            memory.stop = None
    return repeats


def _user_print(turn: Turn, *, after_results: bool) -> int:
    # A program's reminder after each result, such as "12 steps left", is the same turn whatever its numbers.
    return crc32(turn.text.encode().translate(None, b" \t\r\n0123456789" if after_results else b" \t\r\n"))


def _climb_ladder(step: Step | None, memory: Memory, rules: Rules, verdict: Verdict) -> None:
    verdict.stop = loops.verdict(memory, rules.loops)
    if verdict.stop or memory.stop or not loops.should_nudge(memory, rules.loops):
        return
    verdict.looping = True
    if rules.loops.nudge:
        note: str = getattr(rules.loops.notes, memory.loop_kind)
        verdict.notes.append(f"{note.replace('{action}', _quoted(step))} {rules.loops.notes.advice}".strip())
        verdict.actions.append("nudged")
        memory.nudged = True


def _quoted(step: Step | None) -> str:
    if step is None or step.action is None:
        return "your last call"
    call = step.action.calls[0]
    text = " ".join(
        (call.arguments if call.freeform and not call.id else f"{call.name} {call.arguments}")[:400].split()
    )
    return f"`{text[:160]}…`" if len(text) > 160 else f"`{text}`"


def _limit_reached(standing: Standing, rules: Rules) -> Stop | None:
    memory, limits = standing.memory, rules.conversation
    if limits.max_steps is not None and standing.steps - memory.turn_first_step >= limits.max_steps:
        return STEP_LIMIT
    if limits.max_duration is not None and standing.now - memory.turn_started_at > limits.max_duration:
        return TIME_LIMIT
    return None


STEP_LIMIT = Stop(
    "step_limit",
    "loopfuse stopped this run: it has made all the model calls allowed since a person last spoke. "
    "To allow more, raise conversation.max_steps in the policy.",
    "conversation.max_steps",
)
TIME_LIMIT = Stop(
    "time_limit",
    "loopfuse stopped this run: it has used all the time allowed since a person last spoke. "
    "To allow more, raise conversation.max_duration in the policy.",
    "conversation.max_duration",
)


def operator_stop(*, paused: bool) -> Stop:
    what, command = ("paused this agent", "resume --agent") if paused else ("stopped this run", "resume")
    return Stop("stopped_by_operator", f"An operator has {what}. `loopfuse {command}` lets it go on.", "operator")


def edited(view: View, verdict: Verdict, rules: Rules) -> View:
    api = view.api
    if not isinstance(api, ConversationApi):
        return view
    if verdict.results:
        view = api.with_results(view, verdict.results)
    if verdict.looping and rules.loops.temperature is not None:
        view = api.with_temperature(view, rules.loops.temperature)
    return view


def with_notes(view: View, notes: list[str]) -> View:
    if not notes or not isinstance(view.api, ConversationApi):
        return view
    note = f"[Note from the system: {' '.join(notes)}]"
    # One growing ReAct message ends in the label that the model is to continue from.
    last_line = view.turns[-1].text.rstrip().rpartition("\n")[2] if view.turns else ""
    return view.api.with_note(
        view, f"{note}\n{last_line}" if re.fullmatch(r"\w{1,16} ?\d{0,4}[:：]", last_line) else note
    )


def _reply_print(text: str, reply: Reply) -> int:
    return crc32(gist(text, reply.calls)) or 1


def remember(reply: Reply, standing: Standing, rules: Rules, now: float, *, history_is_hidden: bool) -> Action:
    """Gives the action that the reply asks for."""
    memory, action = standing.memory, read_action(reply.text, reply.calls)
    if standing.is_aside:
        return action
    memory.replied_at, memory.last_reply = now, _reply_print(reply.text, reply)
    memory.awaits_result, memory.pending = not action.is_speech, None
    if is_empty(reply):
        loops.observe_empty_reply(memory)
    elif history_is_hidden and (calls := loops.watched_calls(action.calls, rules.loops)):
        memory.pending = prints.action_print(action.thought, calls)
    return action


def is_empty(reply: Reply) -> bool:
    return not reply.calls and not reply.text.strip()
