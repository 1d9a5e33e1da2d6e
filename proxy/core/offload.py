"""Keeping the work on a large request off the event loop, which every caller shares."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

LARGE_BYTES = 250_000  # the worst body of this size takes about a tenth of a second
_THREADS = ThreadPoolExecutor(4, "large-request")


async def work_on(body: bytes, work: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
    """A thread can't be interrupted inside one library call, so the work must still keep those short."""
    if len(body) < LARGE_BYTES:
        return work(*arguments, **named)
    return await asyncio.get_running_loop().run_in_executor(_THREADS, partial(work, *arguments, **named))
