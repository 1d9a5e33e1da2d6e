"""Reading steps (thought, action, result) out of any agent's history.

Every pattern here is anchored or has bounded repeats, so no text can make one backtrack far.
"""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from proxy.core.chat import ToolCall, Turn
from proxy.core.json import as_dict, as_json_text, as_text, parse_inner
from proxy.runs.abridge import abridged
from proxy.runs.speakers import is_markup


def _label(words: str) -> str:
    return rf"[ \t*#>_]{{0,8}}(?:{words})[ \t]?\d{{0,4}}[ \t*_]{{0,3}}[:：]"


_OBSERVED = "observation|observación|observação|beobachtung|наблюдение|观察结果|观察|觀察|観察|観測|관찰"
_ACTED = "action|acción|ação|aktion|действие|行动|行動|动作|アクション|행동"
_THOUGHT = "thought|pensamiento|pensamento|pensée|gedanke|мысль|思考|想法|考え|생각"
_FLAGS = re.IGNORECASE | re.MULTILINE
OBSERVATION = re.compile("^" + _label(_OBSERVED), _FLAGS)
ACTION = re.compile("^" + _label(_ACTED), _FLAGS)
THOUGHT = re.compile("^" + _label(_THOUGHT), _FLAGS)
_PROGRAM_OUTPUT = re.compile(
    _label(f"{_OBSERVED}|(?:tool |command |execution )?(?:output|result|response)s?|stdout|stderr|exit ?code|结果|結果")
    + r"|<(?:tool|function|observation|output|result|returncode|stdout)",
    re.IGNORECASE,
)
_ECHOED_CALLS = "Calling tools:\n"
_ECHOED_ID = re.compile(r"""['"]id['"]: ?['"][\w-]{1,80}['"]""")
_NAMED = re.compile(r"""['"](?:name|tool|action|command)['"]: ?['"]([\w.-]{1,64})['"]|<function=([\w.-]{1,64})""")
_TAGGED = re.compile(r"<(?:code|tool_call|tool_use|function[\w=]{0,64}|invoke|execute\w{0,16}|command|action)[ >]")
_IDENTIFIER = re.compile(r"[\s`*\"']{0,8}([\w.-]{1,64})[`*\"']{0,3}[ \t]{0,4}(?:[(\[\r\n]|$)")
_CALL = re.compile(r"\b(?!print\()([A-Za-z_][\w.]{0,63})\(")
_COMMAND = re.compile(
    r"(?:SELECT|INSERT|UPDATE|DELETE|CREATE|DROP|ALTER|SHOW|DESC|DESCRIBE|WITH|PRAGMA|USE)\s"
    r"|(?:ls|pwd|cd|cat|echo|grep|git|pip|npm|pytest|python3?|make|curl|rm|mkdir)(?:\s|$)"
    r"|[a-z_./$][\w./-]{0,63}(?:[(\[]| [^\n]{0,200}?(?:(?<= )--?\w|[/|;=*$<>]))"
)
_ACTION_LIST = re.compile(r'"action": ?\[')  # a JSON command, sent as a tool's arguments
_COMMAND_KEYS = ("action", "command", "tool", "tool_name", "function", "cmd", "name")
_THOUGHT_KEYS = ("thought", "thoughts", "reasoning", "thinking", "plan")


class Action(Struct, frozen=True, gc=False):
    thought: str
    calls: tuple[ToolCall, ...]  # of a text agent: one, named only if the text names a tool
    is_speech: bool = False  # nothing in it looks like an action


class Step(Struct, frozen=True, gc=False):
    action: Action | None  # None: the provider holds that part of the history
    results: list[Turn]
    spoken: Turn | None = None  # a user turn that answers no action
    start: int = 0  # the first of its turns
    beside: list[Turn] = []  # what else came with its results, other than `spoken`


def read_action(text: str, calls: tuple[ToolCall, ...] = ()) -> Action:
    text = abridged(text)
    if (
        len(calls) == 1
        and _ACTION_LIST.search(calls[0].arguments, 0, 8000)
        and (own := _json_command(calls[0].arguments))
    ):
        return Action(text + own.thought, (replace(calls[0], arguments=own.calls[0].arguments),))
    if calls:
        return Action(text, calls)
    if invented := OBSERVATION.search(text):
        text = text[: invented.start()]
    text = text.strip()
    before, echoed, listed = text.partition(_ECHOED_CALLS)
    if echoed and not _TAGGED.search(before):
        return _text_action(before, _ECHOED_ID.sub("", listed), _named_in(listed))
    text = before.rstrip()
    if label := ACTION.search(text):
        action = text[label.end() :]
        name = _IDENTIFIER.match(action)
        return _text_action(text[: label.start()], action, name[1] if name else _named_in(action))
    if text.startswith("{") and (command := _json_command(text)):
        return command
    if tag := _TAGGED.search(text):
        action = text[tag.start() :]
        return _text_action(text[: tag.start()], action, _named_in(action) or _called_in(action))
    if text.endswith("```") and (opening := text.rfind("```", 0, -3)) >= 0:
        code = text[opening + 3 : -3]
        code = (code.partition("\n")[2] or code).strip()
        return (code.startswith("{") and _json_command(code)) or _text_action(text[:opening], code, _called_in(code))
    is_command = bool(_COMMAND.match(text))
    return Action("", (ToolCall("", "", text, True),), is_speech=not is_command)


def spelled(call: ToolCall) -> str:
    return call.arguments if call.freeform and not call.id else f"{call.name} {call.arguments}"


def _text_action(thought: str, action: str, name: str) -> Action:
    return Action(thought, (ToolCall("", name, action.strip(), True),))


def _named_in(text: str) -> str:
    match = _NAMED.search(text, 0, 2000)
    return (match[1] or match[2]) if match else ""


def _called_in(code: str) -> str:
    match = _CALL.search(code, 0, 2000)
    return match[1] if match else ""


def _json_command(text: str) -> Action | None:
    command = as_dict(parse_inner(text))
    key = next((key for key in _COMMAND_KEYS if key in command), None)
    if key is None or (key == "name" and command.keys().isdisjoint(("arguments", "args", "parameters", "input"))):
        return None
    is_whole_call = type(command[key]) in (dict, list) and key == "action"  # then all else is the model's notes
    notes = [other for other in command if other != key] if is_whole_call else _THOUGHT_KEYS
    thought = " ".join(as_json_text(command.pop(note, None)) for note in notes)
    name = _IDENTIFIER.fullmatch(as_text(command[key]) or as_text(as_dict(command[key]).get("name")))
    return _text_action(thought, as_json_text(command), name[1] if name else "")


def steps_backwards(turns: Sequence[Turn]) -> Iterator[Step]:
    """The latest first, so that a caller pays only for those it reads."""
    end = len(turns)
    for index in range(end - 1, -1, -1):
        turn = turns[index]
        if turn.role != "assistant":
            continue
        if not turn.calls and OBSERVATION.match(turn.text.lstrip()) and index and turns[index - 1].role == "assistant":
            continue  # the result of the turn before, from an agent that sends only assistant turns
        yield _read_step(turn, turns[index + 1 : end], index)
        end = index


def _read_step(turn: Turn, following: Sequence[Turn], index: int) -> Step:
    results = [after for after in following if after.role in ("tool", "assistant")]
    users = [after for after in following if after.role == "user"]
    if len(users) > 1:  # a reminder may follow what a person said
        users = [user for user in users if not is_markup(user)] or users
    if not turn.calls and (inline := step_inside(turn.text)) and not results and not _is_output(users):
        return replace(inline, start=index, spoken=users[-1] if users else None)
    action = read_action(turn.text, turn.calls)
    if users and not results and not turn.calls and (not action.is_speech or _is_output(users)):
        action = replace(action, is_speech=False)
        results.append(users.pop(0))
    if results and users and users[-1].media:  # chat's tool turns can't hold a screenshot, so it follows them
        results.append(users.pop())
    if not results and not users:
        results = [after for after in following if after.role == "system"]
    placed = {*map(id, results), *map(id, users[-1:])}
    return Step(action, results, users[-1] if users else None, index, [t for t in following if id(t) not in placed])


def _is_output(users: Sequence[Turn]) -> bool:
    return bool(users and _PROGRAM_OUTPUT.match(users[0].text[:100].lstrip()))


def step_inside(text: str) -> Step | None:
    """The last step of a message that holds both actions and their observations."""
    text = abridged(text)
    labels = list(OBSERVATION.finditer(text))
    if not labels:
        return None
    actions = list(ACTION.finditer(text, 0, labels[-1].start()))
    acted_at = actions[-1].start() if actions else labels[-1].start()
    label = next(label for label in labels if label.start() >= acted_at)
    previous = max((earlier.end() for earlier in labels if earlier.start() < acted_at), default=0)
    thoughts = list(THOUGHT.finditer(text, previous, acted_at if actions else label.start()))
    start = thoughts[-1].end() if thoughts else acted_at if previous and actions else previous
    prompt = list(THOUGHT.finditer(text, label.end()))
    result = text[label.end() : prompt[-1].start() if prompt else len(text)]
    return Step(replace(read_action(text[start : label.start()]), is_speech=False), [Turn("tool", result)])
