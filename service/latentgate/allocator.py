"""Gives freed memory back to the system."""

import ctypes
import gc


def trim() -> None:
    """glibc keeps what a process has freed, so its size would stay at its peak."""
    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
