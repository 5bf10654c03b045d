"""Turns a function that owns its loop into one that is advanced a step at a time."""

from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import Generic, TypeVar

T = TypeVar("T")


class _Closed(BaseException):
    """Unwinds a call that will not be resumed."""


class SteppedCall(Generic[T]):
    """`work(pause)` has a thread of its own, which runs only while `advance` waits for it."""

    def __init__(self, work: Callable[[Callable[[T], None]], T]) -> None:
        self._resume: SimpleQueue[bool] = SimpleQueue()
        self._outcomes: SimpleQueue[T | BaseException] = SimpleQueue()
        self._thread = Thread(target=self._run, args=(work,), name="pipeline", daemon=True)
        self._thread.start()

    def advance(self) -> T:
        """What `work` next passes to `pause`, or returns. What it raises is raised here."""
        self._resume.put(True)
        if isinstance(outcome := self._outcomes.get(), BaseException):
            raise outcome
        return outcome

    def close(self) -> None:
        self._resume.put(False)
        self._thread.join()

    def _run(self, work: Callable[[Callable[[T], None]], T]) -> None:
        try:
            self._wait()
            self._outcomes.put(work(self._pause))
        except _Closed:
            pass
        except BaseException as error:
            self._outcomes.put(error)

    def _pause(self, value: T) -> None:
        self._outcomes.put(value)
        self._wait()

    def _wait(self) -> None:
        if not self._resume.get():
            raise _Closed
