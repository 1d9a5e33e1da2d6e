"""A bound on work whose cost a caller chooses."""

import signal
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class _TimeIsUp(BaseException):
    """No library's `except Exception` may swallow it."""


def within_cpu_seconds(seconds: float, work: Callable[[], T]) -> T | None:
    """None if it takes longer. Only a signal can interrupt a regular expression, so this needs the main thread."""
    if threading.current_thread() is not threading.main_thread():
        return None
    is_running = True

    def interrupt(*_: object) -> None:
        if is_running:
            raise _TimeIsUp

    signal.signal(signal.SIGVTALRM, interrupt)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds)
            return work()
        finally:
            is_running = False
    except _TimeIsUp:
        return None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
