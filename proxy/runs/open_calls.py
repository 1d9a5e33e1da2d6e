"""Tool calls that have no result yet. A new history that one of them set off joins its conversation."""

import re
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from itertools import islice
from zlib import crc32

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from proxy.apis.request import Request
from proxy.core.chat import ToolCall, Turn
from proxy.core.json import parse_inner
from proxy.runs.fingerprints import HANDOFF_NAME, words
from proxy.runs.names import Names
from proxy.runs.recognise import digest

HANDOFF_SECONDS = 30
# The least that an argument must have to identify anything, in bytes of its words...
_LEAST_AS_WHOLE_TASK = 15
_LEAST_INSIDE_TASK = 20
_LEAST_UNDER_SAME_INSTRUCTIONS = 40  # ...where the newcomer is more likely the next user of the same app
_FIRST_WORDS = 3
_MOST_ARGUMENTS = 64
_READ_CHARS = 50_000
_QUOTED = re.compile(
    r"""\"{3}(.{15,20000}?)\"{3}|"([^"]{15,20000})"|'([^'\n]{15,20000})'|Action Input:(.{15,20000})""", re.DOTALL
)
_BARE_CALL = re.compile(r"\w{1,64}[(\[](.{15,20000})[)\]]", re.DOTALL)  # as in ReAct's `Search[…]`


class Argument(Struct, frozen=True, array_like=True, gc=False):
    start: int  # a hash of its first words
    words: int
    size: int
    digest: bytes


class OpenCalls(Struct, frozen=True, array_like=True, gc=False):
    """Those of one reply."""

    conversation: str
    thread: str
    id: int  # the step that made them
    user: str
    at: float
    task: int
    instructions: int
    tools: list[str]  # those that may hand off
    arguments: list[Argument]
    quote: Argument | None = None  # a task that holds the reply's whole code block is only quoting it
    traits: dict[str, str] = {}  # as `Names.traits`

    def may_be_of(self, names: Names) -> bool:
        """A sub-agent may repeat only some of its parent's tags, or add its own, but never contradict them."""
        if not (names.user and self.user) or self.user == digest(names.user):
            return True
        return bool(self.traits) and all(self.traits.get(name, own) == own for name, own in names.traits.items())


read_open_calls = msgspec.msgpack.Decoder(OpenCalls).decode


def _digest(some: Sequence[bytes]) -> bytes:
    return sha256(b" ".join(some)).digest()[:12]


def _unescaped(text: str) -> str:
    """Text reads the same inside JSON or a string literal."""
    return text.replace("\\n", " ").replace("\\t", " ")


def _strings(call: ToolCall) -> list[str]:
    if (value := parse_inner(call.arguments)) is None:  # code or text, as in a text agent's action
        quoted = (match[match.lastindex or 0] for match in islice(_QUOTED.finditer(call.arguments[:_READ_CHARS]), 8))
        bare = _BARE_CALL.fullmatch(call.arguments)
        return [call.arguments, *quoted, *(bare.groups() if bare else ())]
    found, waiting = list[str](), [value]
    while waiting and len(found) + len(waiting) < 10_000:
        if type(value := waiting.pop()) is str:
            found.append(value)
        elif type(value) in (dict, list):
            waiting += value.values() if type(value) is dict else value
    return [*found, call.arguments] if len(found) > 1 else found  # a tool may pass its whole input on


def telling_arguments(calls: Sequence[ToolCall], said: Callable[[], Iterable[Turn]]) -> list[Argument]:
    """Not short ones, nor those that only repeat what was `said` to the model."""
    texts = (
        _unescaped(text[:_READ_CHARS])
        for call in calls
        for text in _strings(call)
        if len(text) >= _LEAST_AS_WHOLE_TASK // 3
    )
    found = [each for each in map(words, islice(texts, 4 * _MOST_ARGUMENTS)) if len(each) >= _FIRST_WORDS]
    found = sorted((each for each in found if sum(map(len, each)) >= _LEAST_AS_WHOLE_TASK), key=len)[-_MOST_ARGUMENTS:]
    heard = b" ".join([b" ".join(words(_unescaped(turn.text[-_READ_CHARS:]))) for turn in said()]) if found else b""
    return [_argument(each) for each in found if b" ".join(each) not in heard]


def _argument(some: Sequence[bytes]) -> Argument:
    return Argument(crc32(b" ".join(some[:_FIRST_WORDS])), len(some), sum(map(len, some)), _digest(some))


def code_block(text: str) -> Argument | None:
    """A reply that ends with code may be a code agent's step, or an answer that a judge will quote."""
    text = text.rstrip()
    return (
        _argument(words(_unescaped(text[text.rfind("```", 0, -3) :][:_READ_CHARS]))) if text.endswith("```") else None
    )


def find_parent(task: Sequence[Turn], instructions: int, candidates: Sequence[OpenCalls]) -> OpenCalls | None:
    """The call whose argument the task is or holds. The longest wins, and two conversations that tie tell nothing."""
    by_start: dict[int, dict[Argument, list[OpenCalls]]] = {}
    for calls in candidates:
        for argument in (*calls.arguments, *filter(None, [calls.quote])):
            by_start.setdefault(argument.start, {}).setdefault(argument, []).append(calls)
    matches: dict[int, list[OpenCalls]] = {}
    quoted: list[OpenCalls] = []
    budget = 200  # digests, so that a text made of one phrase costs no more than another
    for turn in task[-4:] if by_start else ():
        text = words(_unescaped(turn.text[: 2 * _READ_CHARS]))
        starts = list(map(crc32, map(b" ".join, zip(*(text[at:] for at in range(_FIRST_WORDS)), strict=False))))
        for at in [at for at, start in enumerate(starts) if start in by_start]:
            digests = {}
            for argument, owners in by_start[starts[at]].items():
                if argument.words not in digests and (budget := budget - 1) > 0:
                    digests[argument.words] = _digest(text[at : at + argument.words])
                if digests.get(argument.words) == argument.digest:
                    least = _LEAST_AS_WHOLE_TASK if argument.words == len(text) else _LEAST_INSIDE_TASK
                    quoted += [calls for calls in owners if argument == calls.quote]
                    for calls in owners:
                        if argument.size >= (
                            _LEAST_UNDER_SAME_INSTRUCTIONS if calls.instructions == instructions else least
                        ):
                            matches.setdefault(argument.size, []).append(calls)
    # A longer argument may be one that all share, such as a context, beside a shorter one that tells them apart.
    parent = next(filter(None, (_only(matches[size]) for size in sorted(matches, reverse=True))), None)
    return None if parent in quoted else parent


def find_handoff(
    request: Request, task: int, instructions: int, candidates: Sequence[OpenCalls], now: float
) -> OpenCalls | None:
    """Gives it with only the tools that may have handed off. An agent that has such a tool too is rather a rival."""
    found = []
    for calls in candidates:
        if calls.task == task and calls.instructions != instructions and now - calls.at <= HANDOFF_SECONDS:
            tools = [name for name in calls.tools if name not in request.tools or HANDOFF_NAME.search(name)]
            found += [replace(calls, tools=tools)] if tools else []
    return _only(sorted(found, key=lambda calls: -calls.id))


def _only(found: Sequence[OpenCalls]) -> OpenCalls | None:
    return found[0] if len({calls.conversation for calls in found}) == 1 else None
