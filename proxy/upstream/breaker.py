"""A circuit breaker for one upstream and model.

closed     calls pass                         8 failures in a row -> open
open       calls go to the fallback           its rest is over    -> half open
half open  one call passes, as a probe        it succeeds -> closed; it fails -> open, for twice as long
"""

FAILURES_TO_OPEN = 8  # an upstream that fails 30% of calls gets there about once in 20,000
FIRST_REST_SECONDS = 5
LONGEST_REST_SECONDS = 30


class Breaker:
    def __init__(self) -> None:
        self._failures = 0
        self._rest = 0.0
        self._rest_until = 0.0
        self._probe: object | None = None

    @property
    def is_closed(self) -> bool:
        return not self._rest

    def state(self, now: float) -> str:
        return "closed" if self.is_closed else "open" if now < self._rest_until else "half_open"

    def admits(self, caller: object, now: float) -> bool:
        if self.is_closed:
            return True
        if now >= self._rest_until and self._probe is None:
            self._probe = caller
        return self._probe is caller

    def succeeded(self) -> None:
        self._failures, self._rest, self._probe = 0, 0, None

    def failed(self, caller: object, now: float) -> bool:
        """Whether this failure opened it."""
        self._failures += 1
        opens = self.is_closed and self._failures >= FAILURES_TO_OPEN
        if opens or self._probe is caller:
            self._rest = min(LONGEST_REST_SECONDS, self._rest * 2 or FIRST_REST_SECONDS)
            self._rest_until, self._probe = now + self._rest, None
        return opens

    def release(self, caller: object) -> None:
        """For a probe that ended without showing anything."""
        if self._probe is caller:
            self._probe = None
