"""Keeping a request within a size: first shorten old results, then drop the oldest whole steps.

Both edges move in strides that are counted from the start of the history. A growing run therefore sends the same
trimmed prefix many times over, and the provider's prompt cache keeps working.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

from msgspec import Struct

from proxy.apis.api import ConversationApi
from proxy.apis.body import encode
from proxy.apis.view import Turn, View
from proxy.conversation.steps import OBSERVATION, read_action
from proxy.guards.tools import shortened
from proxy.refusal import Refusal

BYTES_PER_TOKEN = 3  # cautious: English runs near 4, code near 3.5, Chinese near 3
IMAGE_TOKENS = 1500
SHORT_RESULT_CHARS = 400
DIGEST_BYTES = 1500
_STRIDES = 4  # to the limit


class Room(Struct):
    tokens: int | None
    messages: int | None
    keep_steps: int
    key: str  # the policy key to name in a refusal


class Trimmed(Struct):
    view: View
    dropped: Sequence[Turn] = ()


def estimated_tokens(view: View) -> int:
    text_bytes = max(0, len(view.api.prompt(view)) - view.media.inline_bytes)
    return -(-text_bytes // BYTES_PER_TOKEN) + view.media.images * IMAGE_TOKENS


def _fits(view: View, room: Room) -> bool:
    assert isinstance(view.api, ConversationApi)
    return (room.messages is None or len(view.api.history(view)) <= room.messages) and (
        room.tokens is None or estimated_tokens(view) <= room.tokens
    )


def trim(view: View, room: Room, summary: str | None = None) -> Trimmed | None:
    """None if it already fits. `summary` stands in for the list of dropped steps."""
    api = view.api
    if not isinstance(api, ConversationApi) or _fits(view, room):
        return None
    starts = _step_starts(view.turns)
    starts = starts[: max(0, len(starts) - room.keep_steps + 1)]  # the last of these begins what always stays
    if len(starts) < 2:
        raise _cannot_fit(room)

    def shorten(end: int) -> View:
        return api.with_results(view, _shortened_results(view.turns[:end]))

    if _fits(short := shorten(starts[-1]), room):
        end = _first_that_fits(_edges(view, starts, room), lambda end: _fits(shorten(end), room))
        return Trimmed(shorten(end))

    def drop(end: int, size: int = _digest_size(room)) -> View:
        return api.without_turns(short, starts[0], end, _digest(view.turns[starts[0] : end], summary, size))

    if _fits(drop(starts[-1]), room):
        end = _first_that_fits(_edges(short, starts, room), lambda end: _fits(drop(end), room))
        return Trimmed(drop(end), view.turns[starts[0] : end])
    if _fits(bare := drop(starts[-1], 0), room):
        return Trimmed(bare)
    raise _cannot_fit(room)


def _step_starts(turns: Sequence[Turn]) -> list[int]:
    """Assistant turns before which every call has its result."""
    starts, waiting = [], set[str]()
    last_result = {turn.call_id: index for index, turn in enumerate(turns) if turn.role == "tool"}
    for index, turn in enumerate(turns):
        if turn.role == "assistant":
            if not waiting and not (index and turns[index - 1].role == "assistant" and OBSERVATION.match(turn.text)):
                starts.append(index)
            waiting.update(call.id for call in turn.calls if last_result.get(call.id, -1) > index)
        elif turn.role == "tool":
            waiting.discard(turn.call_id)
    return starts


def _edges(view: View, starts: list[int], room: Room) -> list[int]:
    """The step starts at which the history so far has grown by another stride."""
    assert isinstance(view.api, ConversationApi)
    share_of_room = [
        max(
            len(encode(item)) / BYTES_PER_TOKEN / room.tokens if room.tokens else 0,
            1 / room.messages if room.messages else 0,
        )
        for item in view.api.history(view)
    ]
    before = [0.0, *accumulate(share_of_room)]
    strides = [
        int((before[view.turns[start].item] - before[view.turns[starts[0]].item]) * _STRIDES) for start in starts
    ]
    return [*(starts[at] for at in range(1, len(starts) - 1) if strides[at] > strides[at - 1]), starts[-1]]


def _first_that_fits(edges: list[int], fits: Callable[[int], bool]) -> int:
    low, high = 0, len(edges) - 1  # the last one fits
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(edges[middle]) else (middle + 1, high)
    return edges[high]


def _shortened_results(turns: Sequence[Turn]) -> dict[int, str]:
    return {
        index: shortened(turn.text, SHORT_RESULT_CHARS)
        for index, turn in enumerate(turns)
        if len(turn.text) > SHORT_RESULT_CHARS and _is_result(turns, index)
    }


def _is_result(turns: Sequence[Turn], index: int) -> bool:
    turn, before = turns[index], turns[index - 1]
    if turn.role != "user" or not index or before.role != "assistant":
        return turn.role == "tool"
    return bool(OBSERVATION.match(turn.text)) or not (before.calls or read_action(before.text).is_speech)


def _digest_size(room: Room) -> int:
    return min(DIGEST_BYTES, (room.tokens or DIGEST_BYTES * 8) * BYTES_PER_TOKEN // 8)


def _digest(dropped: Sequence[Turn], summary: str | None, size: int) -> str:
    steps = sum(turn.role == "assistant" for turn in dropped)
    heading = f"[{steps} earlier steps were removed to save space.]"
    if summary is None:
        lines, used = [], 0
        for turn in reversed(dropped):
            line = transcript_line(turn, 120)
            if (used := used + len(encode(line))) > size:
                break
            lines.append(line)
        summary = "\n".join(reversed(lines))
    while len(encode(summary)) > size + 2:
        summary = summary[: len(summary) * 9 // 10]
    return f"{heading}\n{summary}".rstrip()


def transcript_line(turn: Turn, size: int) -> str:
    text = " ".join(f"{call.name}({call.arguments[:size]})" for call in turn.calls) or turn.text[: 2 * size]
    label = {"assistant": "You", "tool": "Result"}.get(turn.role, turn.role.title())
    return f"- {label}: {' '.join(text.split())[:size]}"


def _cannot_fit(room: Room) -> Refusal:
    return Refusal(
        "context_too_large",
        "loopfuse can't trim this request enough: its system prompt, task and latest steps alone are over the size "
        f"allowed. Shorten them, or change {room.key} or context.keep_steps in the policy.",
        limit=room.key,
    )
