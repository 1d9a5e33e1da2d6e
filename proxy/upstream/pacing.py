"""Queues in front of an upstream: one for its configured rate, and one for each model and key that meets a 429."""

import asyncio
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable

from proxy.core.clock import Clock
from proxy.policy.schema import Rate

MAX_QUEUE = 2000
_Place = tuple[asyncio.Future[None], int]  # a waiting call, and its tokens


class QueueFull(Exception):
    pass


class Gate(ABC):
    """Conversations take turns, so that one with many calls can't starve the rest."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lines: OrderedDict[str, deque[_Place]] = OrderedDict()
        self._pump: asyncio.Task[None] | None = None
        self.waiting = 0

    @abstractmethod
    def _delay(self, now: float, tokens: int) -> float | None:
        """Until such a call may pass. None: until one ends."""

    def _small(self, now: float) -> float:
        """A call of fewer tokens than this may go ahead of the others."""
        return 0

    @abstractmethod
    def _admit(self, now: float, tokens: int) -> None: ...

    def leave(self, unused_tokens: int) -> None:  # noqa: B027
        """For a gate that counts the calls that are open."""

    def try_enter(self, tokens: int) -> bool:
        now = self._clock.monotonic()
        if (self.waiting and tokens >= self._small(now)) or self._delay(now, tokens) != 0:
            return False
        self._admit(now, tokens)
        return True

    async def enter(
        self, conversation: str, tokens: int, wait: Callable[[asyncio.Future[None]], Awaitable[None]] | None = None
    ) -> None:
        """`wait` awaits the call's turn, and may give it up by raising."""
        if self.waiting >= MAX_QUEUE:
            raise QueueFull
        place = asyncio.get_running_loop().create_future(), tokens
        self._lines.setdefault(conversation, deque()).append(place)
        self.waiting += 1
        self._wake(anew=tokens < self._small(self._clock.monotonic()))
        try:
            await (wait(place[0]) if wait else place[0])
        except BaseException:
            line = self._lines.get(conversation)
            if line and place in line:
                line.remove(place)
                self.waiting -= 1
                if not line:
                    del self._lines[conversation]
            elif not place[0].cancelled():  # it was admitted in vain
                self.leave(tokens)
            if not self._lines:
                self._wake(anew=True)
            raise

    def _wake(self, *, anew: bool = False) -> None:
        if anew and self._pump:
            self._pump.cancel()
            self._pump = None
        if self._lines and (self._pump is None or self._pump.done()):
            self._pump = asyncio.create_task(self._let_through())

    def _next_up(self, now: float) -> tuple[str, _Place]:
        if small := self._small(now):
            for conversation, line in self._lines.items():
                for place in line:
                    if place[1] < small:
                        return conversation, place
        conversation, line = next(iter(self._lines.items()))
        return conversation, line[0]

    async def _let_through(self) -> None:
        while self._lines:
            conversation, (future, tokens) = self._next_up(now := self._clock.monotonic())
            if (delay := self._delay(now, tokens)) is None:
                return
            if delay:
                await self._clock.sleep(delay)
                continue
            line = self._lines.pop(conversation)
            line.remove((future, tokens))
            self.waiting -= 1
            if line:
                self._lines[conversation] = line
            if not future.done():
                self._admit(now, tokens)
                future.set_result(None)


def _from(now: float, moment: float) -> float:
    return moment - now if moment - now > 1e-6 else 0


class RateGate(Gate):
    """Spaces calls evenly, which keeps within a limit however the provider draws its windows.

    A small call need not sit out the long gap after a large one. It borrows its time, which is paid back after the next
    call that waited its turn, so that call is not put off.
    """

    MOST_BORROWED_SECONDS = 3  # in each gap. The last gap's may still be owed, which makes a tenth of a minute
    SMALL_SHARE = 0.25  # of the gap that is left
    MOST_ASKERS = 8

    def __init__(self, clock: Clock, rate: Rate) -> None:
        super().__init__(clock)
        self.rate = rate
        self._open = 0
        self._next_request = self._next_tokens = self._borrowed = self._last_gap = 0.0
        # What calls that have passed this gate found of other proxies' calls: see engine/shared_rates.py.
        self.shared_until = self.full_until = 0.0
        self.askers = asyncio.Semaphore(self.MOST_ASKERS)

    def _small(self, now: float) -> float:
        seconds = min(self.SMALL_SHARE * (self._next_tokens - now), self.MOST_BORROWED_SECONDS - self._borrowed)
        return max(0, seconds) * (self.rate.tokens_per_minute or 0) / 60

    def _delay(self, now: float, tokens: int) -> float | None:
        if self.rate.max_concurrent and self._open >= self.rate.max_concurrent:
            return None
        return _from(now, max(self._next_request, 0 if tokens < self._small(now) else self._next_tokens))

    def _admit(self, now: float, tokens: int) -> None:
        self._open += 1
        if self.rate.requests_per_minute:
            self._next_request = max(now - 0.005, self._next_request) + 60 / self.rate.requests_per_minute
        if self.rate.tokens_per_minute:
            seconds = 60 * tokens / self.rate.tokens_per_minute
            if tokens < self._small(now):
                self._borrowed += seconds
            else:
                self._next_tokens, self._borrowed = max(now, self._next_tokens + self._borrowed) + seconds, 0
        self._last_gap = max(0, self._next_request - now, self._next_tokens - now)

    def expected_wait(self, arriving: int) -> float:
        """For a call that joins the end of the queue, by the rates alone."""
        now, ahead = self._clock.monotonic(), self.waiting + arriving
        return _from(now, max(self._next_request, self._next_tokens, self.shared_until)) + ahead * self._last_gap

    def overflow(self, arriving: int) -> float:
        """How many times over the open calls must end before one more can pass."""
        most = self.rate.max_concurrent
        beyond = self._open + self.waiting + arriving + 1 - most if most else 0
        return max(beyond, self._clock.monotonic() < self.full_until) / (most or 1)

    def leave(self, unused_tokens: int) -> None:
        self._open -= 1
        if self.rate.tokens_per_minute:
            seconds = 60 * unused_tokens / self.rate.tokens_per_minute
            repaid = min(max(0, seconds), self._borrowed)  # first, so that more small calls may pass
            self._borrowed -= repaid
            self._next_tokens -= seconds - repaid
        self._wake(anew=True)


class BackoffGate(Gate):
    """After a 429, everyone waits as asked. Calls then resume at the rate that was accepted just before it, and that
    rate grows slowly until the next 429, or until a calm minute ends the pacing."""

    GROWTH_A_SECOND = 1.004  # each 429 costs everyone a pause, so the limit is not tried often
    CALM_SECONDS = 60
    _ENOUGH_TO_JUDGE = 5

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        self.paused_until = 0.0
        self._sent: deque[float] = deque(maxlen=512)
        self._rejected = 0
        self._window: tuple[float, float] | None = None  # the stretch to learn from, once the pause is over
        self._rate: float | None = None
        self._unsure = False
        self._resumed_at = self._next = 0.0

    def pause(self, seconds: float) -> None:
        self.paused_until = max(self.paused_until, self._clock.monotonic() + seconds)

    def expected_wait(self, arriving: int) -> float:
        now = self._clock.monotonic()
        rate = self._rate_at(now) if now - self._resumed_at < self.CALM_SECONDS else None
        return _from(now, max(self.paused_until, self._next)) + ((self.waiting + arriving) / rate if rate else 0)

    def rate_limited(self, seconds: float) -> None:
        now = self._clock.monotonic()
        self.pause(seconds)
        if self._window is None:
            self._window, self._rejected = (now - max(1, seconds), max(1, seconds)), 0
        self._rejected += 1

    def _learn(self, now: float) -> None:
        assert self._window
        since, seconds = self._window
        sent = [moment for moment in self._sent if moment >= since]
        if len(sent) == self._sent.maxlen and self._rejected < len(sent) / 2:
            seconds = max(0.01, sent[-1] - sent[0])
        accepted = len(sent) - self._rejected
        before = self._rate_at(now) if now - self._resumed_at < self.CALM_SECONDS else None
        rate = 0.97 * accepted / seconds
        if before is not None and before > 4 * rate:  # it was not what held calls back, so it tells us nothing
            before = None
        self._unsure = before is None and accepted < self._ENOUGH_TO_JUDGE
        if before is not None:
            rate = min(0.95 * before, max(rate, 0.8 * before))
        self._rate = max(2 if self._unsure else 0.05, rate)
        self._window, self._resumed_at = None, now

    def _rate_at(self, now: float) -> float | None:
        if self._rate is None:
            return None
        calm = min(now - self._resumed_at, self.CALM_SECONDS)
        doublings = calm if self._unsure else max(0, calm - 15) / 5
        return float(self._rate * self.GROWTH_A_SECOND**calm * 2**doublings)

    def _delay(self, now: float, tokens: int) -> float | None:
        if wait := _from(now, self.paused_until):
            return wait
        if self._window:
            self._learn(now)
        if self._rate is not None and now - self._resumed_at >= self.CALM_SECONDS:
            self._rate = None
        return _from(now, self._next) if self._rate else 0

    def _admit(self, now: float, tokens: int) -> None:
        self._sent.append(now)
        if rate := self._rate_at(now):
            self._next = max(now - 0.005, self._next) + 1 / rate
