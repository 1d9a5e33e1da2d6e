"""Time, behind an object that tests can replace."""

import asyncio
import time

NEVER = 1e11  # an expiry time that does not come


class Clock:
    def now(self) -> float:
        """Seconds since the epoch: for windows, expiry and records."""
        return time.time()

    def monotonic(self) -> float:
        """For waits and deadlines, which a stepped system clock must not move."""
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
