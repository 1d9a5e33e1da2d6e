"""Giving the memory of large requests and busy spells back to the system."""

import ctypes
from contextlib import suppress

_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD = -3, -1


def return_large_blocks() -> None:
    """Left alone, glibc raises these thresholds after the first large body, and then keeps what it frees."""
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 8 * 2**20)


def return_free_pages() -> None:
    """By itself, glibc returns only the top of its heap, and one live block there keeps all below it."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
