"""Gathering calls that trickle in into waves, so that each stage runs for many of them together."""

import asyncio
import time
from collections.abc import Callable

TURNS_BETWEEN_WAVES = 24  # of the event loop: about as many as a call's own work takes
MOST_SECONDS_BETWEEN_WAVES = 0.1  # thousands of streams make every turn long


class Waves:
    """Calls that come while a wave is at work go on together after it.

    The wait is counted in turns of the event loop, which take next to no time when there is no other work. So no call
    waits while the proxy is idle.
    """

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._waiting: list[asyncio.Future[bool]] = []
        self._is_counting = False
        self._last_wave_at = 0.0

    def next_wave(self) -> asyncio.Future[bool]:
        """Done when the caller's wave sets off. True if it has others in it."""
        loop = asyncio.get_running_loop()
        if not self._is_counting:
            self._is_counting = True
            loop.call_soon(self._count_down, loop, 0)
        place: asyncio.Future[bool] = loop.create_future()
        self._waiting.append(place)
        return place

    def _count_down(self, loop: asyncio.AbstractEventLoop, turns: int) -> None:
        if turns and self._now() - self._last_wave_at < MOST_SECONDS_BETWEEN_WAVES:
            loop.call_soon(self._count_down, loop, turns - 1)
            return
        wave = [place for place in self._waiting if not place.cancelled()]
        self._waiting = []
        is_busy = len(wave) > 1
        for place in wave:
            place.set_result(is_busy)
        self._is_counting = is_busy  # a call that came alone holds up nobody
        if is_busy:
            self._last_wave_at = self._now()
            loop.call_soon(self._count_down, loop, TURNS_BETWEEN_WAVES)
