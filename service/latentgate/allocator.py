"""Keeps a long-lived process's memory small, and its collections short."""

import ctypes
import gc


def trim() -> None:
    """glibc keeps what a process has freed, so its size would stay at its peak."""
    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def freeze() -> None:
    """Call when start-up is over."""
    trim()
    gc.freeze()  # the libraries' objects would make each full collection a pause in every stream
