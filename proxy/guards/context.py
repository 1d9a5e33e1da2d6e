"""Keeping a request within a size: first shorten old results, then drop the oldest whole steps.

Both edges move in strides that are counted from the start of the history. A growing run therefore sends the same
trimmed prefix many times over, and the provider's prompt cache keeps working.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate

from msgspec import Struct

from proxy.apis.api import ConversationApi
from proxy.apis.request import Request
from proxy.budget.estimate import prompt_bytes
from proxy.core.chat import Turn
from proxy.core.errors import Refusal
from proxy.core.json import encode
from proxy.guards.tools import shortened
from proxy.guards.verdict import Room, Run, Trimming, Verdict
from proxy.policy.models import Deployment
from proxy.policy.schema import Context
from proxy.runs.steps import OBSERVATION, read_action

BYTES_PER_TOKEN = 3  # cautious: English runs near 4, code near 3.5, Chinese near 3
LIKELY_IMAGE_TOKENS = 1500
SHORT_RESULT_CHARS = 400
DIGEST_BYTES = 1500
_ROOM_FOR_REPLY = 4096
_STRIDES = 4  # to the limit


class Trimmed(Struct, frozen=True):
    request: Request
    dropped: Sequence[Turn] = ()


def fit(run: Run, verdict: Verdict) -> Verdict:
    rules, request = run.rules.context, verdict.request
    room = window_room(request, verdict.switch_to or verdict.deployments[0], rules)
    if rules.max_input_tokens or rules.max_messages:
        tokens = min(filter(None, (rules.max_input_tokens, room.tokens if room else None)), default=None)
        key = "context.max_input_tokens" if rules.max_input_tokens else "context.max_messages"
        room = Room(tokens, rules.max_messages, rules.keep_steps, key)
    try:
        trimmed = trim(request, room) if room else None
    except Refusal as refusal:
        return verdict.refused(refusal)
    if not (room and trimmed):
        return verdict
    return verdict.acted(
        "trimmed", room.key, request=trimmed.request, trimming=Trimming(request, room, trimmed.dropped)
    )


def window_room(request: Request, deployment: Deployment, rules: Context) -> Room | None:
    if not rules.fit_window or deployment.window is None:
        return None
    reply = min(request.limit or _ROOM_FOR_REPLY, deployment.window // 2)
    return Room(deployment.window - reply, None, rules.keep_steps, "context.fit_window")


def shrunk(request: Request, stated_window: int | None, rules: Context) -> Request | None:
    """After the provider has said that it is too long. None if it can't be made shorter."""
    tokens = estimated_tokens(request)
    for size in (min(tokens * 2 // 3, (stated_window or tokens) * 3 // 4), tokens - 1):
        with suppress(Refusal):
            if trimmed := trim(request, Room(size, None, rules.keep_steps, "context.on_overflow")):
                return trimmed.request
    return None


def estimated_tokens(request: Request) -> int:
    text_bytes = max(0, len(prompt_bytes(request)) - sum(len(each.data) for each in request.history.media()))
    return -(-text_bytes // BYTES_PER_TOKEN) + request.images * LIKELY_IMAGE_TOKENS


def _fits(request: Request, room: Room) -> bool:
    return (room.messages is None or len(request.history.items) <= room.messages) and (
        room.tokens is None or estimated_tokens(request) <= room.tokens
    )


def trim(request: Request, room: Room, summary: str | None = None) -> Trimmed | None:
    """None if it already fits. `summary` stands in for the list of dropped steps."""
    api = request.api
    if not isinstance(api, ConversationApi) or _fits(request, room):
        return None
    continuing, fixed = api.continuing_items(request.history.values()), api.fixed_results(request)
    starts = [start for start in _step_starts(request.turns) if request.turns[start].item not in continuing]
    starts = starts[: max(0, len(starts) - room.keep_steps + 1)]  # the last of these begins what always stays
    if len(starts) < 2:
        raise _cannot_fit(room)

    results = _shortened_results(request.turns[: starts[-1]])

    def shorten(end: int) -> Request:
        texts = {index: text for index, text in results.items() if index < end and index not in fixed}
        return api.with_results(request, texts) if texts else request

    if _fits(short := shorten(starts[-1]), room):
        end = _first_that_fits(_edges(request, starts, room), lambda end: _fits(shorten(end), room))
        return Trimmed(shorten(end))

    def drop(end: int, size: int = _digest_size(room)) -> Request:
        return api.without_turns(short, starts[0], end, _digest(request.turns[starts[0] : end], summary, size))

    if _fits(drop(starts[-1]), room):
        end = _first_that_fits(_edges(short, starts, room), lambda end: _fits(drop(end), room))
        return Trimmed(drop(end), request.turns[starts[0] : end])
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


def _edges(request: Request, starts: list[int], room: Room) -> list[int]:
    """The step starts at which the history so far has grown by another stride."""
    share_of_room = [
        max(
            len(encode(item)) / BYTES_PER_TOKEN / room.tokens if room.tokens else 0,
            1 / room.messages if room.messages else 0,
        )
        for item in request.history.values()
    ]
    before = [0.0, *accumulate(share_of_room)]
    strides = [
        int((before[request.turns[start].item] - before[request.turns[starts[0]].item]) * _STRIDES) for start in starts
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
