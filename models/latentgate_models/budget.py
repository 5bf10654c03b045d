"""Bounds the time that preparing a job takes, and stops it when the job is cancelled.

Limits count CPU time, so a busy machine refuses nothing that an idle one accepts.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic, thread_time
from types import FrameType
from typing import NamedTuple

from latentgate_models.contract import RequestError

CHECK_INTERVAL = 0.01  # seconds
LEAVING = "__exit__", "cpu_limit"  # the calls that end a block: what they raise, nothing catches


class Cancelled(BaseException):
    """Nobody wants the job any more. As with asyncio's, `except Exception` lets it pass."""


class _Expired(BaseException):
    pass


class _Preparation(NamedTuple):
    is_cancelled: Callable[[], bool]
    accepted: bool


_UNWATCHED = _Preparation(lambda: False, accepted=False)
_current = ContextVar("preparation", default=_UNWATCHED)


@contextmanager
def preparing(is_cancelled: Callable[[], bool], accepted: bool) -> Iterator[None]:
    """A job that was `accepted` before meets no time limit, or a slower worker could end it."""
    token = _current.set(_Preparation(is_cancelled, accepted))
    try:
        yield
    finally:
        _current.reset(token)


def already_accepted() -> bool:
    return _current.get().accepted


def check_cancelled() -> None:
    if _current.get().is_cancelled():
        raise Cancelled


@contextmanager
def cpu_limit(seconds: float, task: str, param: str) -> Iterator[None]:
    """Interrupts the block at any call of a Python function, so it must change no shared state."""
    began, check_at = thread_time(), monotonic() + CHECK_INTERVAL

    def on_call(frame: FrameType, *_: object) -> None:
        nonlocal check_at
        if monotonic() > check_at and frame.f_code.co_name not in LEAVING:
            check_at = monotonic() + CHECK_INTERVAL
            check_cancelled()
            if thread_time() - began > seconds and not already_accepted():
                raise _Expired

    check_cancelled()
    before = sys.gettrace()
    try:
        sys.settrace(on_call)
        yield
    except _Expired:
        message = f"{task} takes over the limit of {seconds:.1f} s of CPU time. Send less."
        raise RequestError(message, param, "too_complex") from None
    finally:
        sys.settrace(before)
