"""Where a call's own work runs: at once, in step with other calls', or in a thread."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, ParamSpec, TypeVar

from msgspec import Struct

from proxy.core.waves import Waves

P = ParamSpec("P")
T = TypeVar("T")

# Work with no I/O, as a generator that yields between its stages and returns its result.
Staged = Generator[None, None, T]

LARGE_BYTES = 250_000  # the worst body of this size takes about a tenth of a second
_THREADS = ThreadPoolExecutor(4, "large-request")


class _Job(Struct, frozen=True):
    work: Staged[Any]
    result: asyncio.Future[Any]


class Lockstep:
    """Runs the work that it is given in one turn of the event loop in the next: every first stage, then every second.

    A stage's code then stays in the processor's caches from call to call, which saves a busy proxy a fifth of its time.
    """

    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._requests = Waves()
        self._replies = Waves()

    async def join_if_busy(self) -> None:
        """Has the current call keep in step with others, if its wave has any. Alone, it would only wait."""
        is_busy = await self._requests.next_wave()
        _joined.set(self if is_busy else None)

    async def regroup(self) -> None:
        await self._replies.next_wave()

    def run_soon(self, work: Staged[T]) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        if not self._jobs:
            loop.call_soon(self._run_all)
        result: asyncio.Future[T] = loop.create_future()
        self._jobs.append(_Job(work, result))
        return result

    def _run_all(self) -> None:
        jobs = [job for job in self._jobs if not job.result.cancelled()]
        self._jobs = []
        while jobs:
            jobs = _run_one_stage_of(jobs)


def _run_one_stage_of(jobs: list[_Job]) -> list[_Job]:
    """Gives those that have more stages."""
    unfinished = []
    for job in jobs:
        try:
            next(job.work)
            unfinished.append(job)
        except StopIteration as end:
            job.result.set_result(end.value)
        except Exception as error:  # it is the call's own, as if it had done the work itself
            job.result.set_exception(error)
    return unfinished


_joined: ContextVar[Lockstep | None] = ContextVar("joined", default=None)


async def next_stage() -> None:
    """Lets the calls that this one keeps in step with come as far as it has."""
    if _joined.get():
        await asyncio.sleep(0)


async def regroup() -> None:
    """Replies come at any time, so a call that kept in step joins a new wave for its last stages."""
    if lockstep := _joined.get():
        await lockstep.regroup()


def at_once(work: Staged[T]) -> T:
    """Runs all the stages now."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: T = end.value
        return result


async def work_through(body: bytes, work: Staged[T]) -> T:
    """Does some of the work on a request with this body.

    A large request's goes to a thread, so that it holds up no other caller. A thread can't be interrupted inside one
    library call, so the work must still keep those short.
    """
    if len(body) >= LARGE_BYTES:
        return await asyncio.get_running_loop().run_in_executor(_THREADS, at_once, work)
    lockstep = _joined.get()
    return await lockstep.run_soon(work) if lockstep else at_once(work)


def work_on(body: bytes, work: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> Awaitable[T]:
    """As `work_through`, for work of one stage."""
    return work_through(body, _one_stage(partial(work, *arguments, **named)))


def _one_stage(work: Callable[[], T]) -> Staged[T]:
    yield from ()
    return work()
