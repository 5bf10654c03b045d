"""A least-recently-used cache that is limited by its values' bytes. Threads may share it."""

from collections import OrderedDict
from collections.abc import Hashable
from threading import Lock
from typing import Generic, TypeVar

T = TypeVar("T")


class ByteCache(Generic[T]):
    def __init__(self, limit: int) -> None:
        """The newest value stays, even if it alone is beyond `limit`."""
        self._limit, self._held, self._lock = limit, 0, Lock()
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()  # the oldest use first

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: T, size: int) -> None:
        with self._lock:
            self._held += size - self._entries.pop(key, (value, 0))[1]
            self._entries[key] = value, size
            while self._held > self._limit and len(self._entries) > 1:
                self._held -= self._entries.popitem(last=False)[1][1]
