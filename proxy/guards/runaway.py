"""A reply that repeats one passage without end."""

from proxy.core.errors import Stop

RUNAWAY = Stop(
    "loop_detected",
    "loopfuse cut this reply: the model was repeating one passage without end. If that is wanted, see loops.enabled.",
    "loops",
)
# (characters looked at, the longest passage that counts): so eight repeats or more, and never a mere rule of dashes.
_WINDOWS = ((4096, 512), (16384, 2048))
_CHECK_EVERY_BYTES = 1024


class RunawayWatch:
    def __init__(self) -> None:
        self.next_check = _WINDOWS[0][0]
        self._tail = ""

    def is_runaway(self, prose: list[str], output_bytes: int) -> bool:
        """Takes, and empties, the pieces since the last check."""
        self.next_check = output_bytes + _CHECK_EVERY_BYTES
        self._tail = (self._tail + "".join(prose))[-_WINDOWS[-1][0] :]
        prose.clear()
        return repeats_itself(self._tail)


def repeats_itself(text: str) -> bool:
    for size, longest in _WINDOWS:
        window = text[-size:]
        if len(window) == size and window.find(window[: size - longest], 1) > 0:
            return True
    return False
