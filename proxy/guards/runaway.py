"""A reply that repeats one passage, or one call, without end."""

from collections import Counter
from collections.abc import Sequence

from proxy.apis.stream_reader import StreamReader
from proxy.core.chat import Reply, ToolCall
from proxy.core.errors import Stop

RUNAWAY = Stop(
    "loop_detected",
    "loopfuse cut this reply: the model was repeating itself without end. If that is wanted, see loops.enabled.",
    "loops",
)
Windows = Sequence[tuple[int, int]]
# (characters looked at, the longest passage that counts): so eight repeats or more, and never a mere rule of dashes.
PROSE: Windows = ((4096, 512), (16384, 2048))
ARGUMENTS: Windows = ((32768, 4096),)  # a file's content may well be regular for a while
EQUAL_CALLS = 32
_CHECK_EVERY_BYTES = 1024
_CLOSING = 16  # characters, such as the brackets that end a call's arguments


class _Text:
    def __init__(self, windows: Windows) -> None:
        self._windows, self._tail = windows, ""

    def repeats_itself(self, pieces: list[str]) -> bool:
        """Takes, and empties, the pieces since the last check."""
        if not pieces:
            return False
        self._tail = (self._tail + "".join(pieces))[-self._windows[-1][0] - _CLOSING :]
        pieces.clear()
        return repeats_itself(self._tail, self._windows)


class RunawayWatch:
    def __init__(self) -> None:
        self._prose, self._arguments = _Text(PROSE), _Text(ARGUMENTS)
        self._next_bytes, self._next_calls = PROSE[0][0], EQUAL_CALLS

    def is_runaway(self, seen: StreamReader) -> bool:
        if seen.call_count > self._next_calls:
            self._next_calls += self._next_calls // 4
            return _repeats_a_call(seen.calls()[:-1])
        if seen.output_bytes < self._next_bytes:
            return False
        self._next_bytes = seen.output_bytes + _CHECK_EVERY_BYTES
        return self._prose.repeats_itself(seen.prose) or self._arguments.repeats_itself(seen.arguments)


def is_runaway(reply: Reply) -> bool:
    """For a reply that is at hand whole."""
    repeats_arguments = any(repeats_itself(call.arguments, ARGUMENTS) for call in reply.calls)
    return repeats_itself(reply.text) or repeats_arguments or _repeats_a_call(reply.calls[:-1])


def _repeats_a_call(calls: Sequence[ToolCall]) -> bool:
    return max(Counter((call.name, call.arguments) for call in calls).values(), default=0) >= EQUAL_CALLS


def repeats_itself(text: str, windows: Windows = PROSE) -> bool:
    for size, longest in windows:
        window = text[-size - _CLOSING : -_CLOSING]
        if len(window) == size and window.find(window[: size - longest], 1) > 0:
            return True
    return False
