"""Who uses which page of the KV cache, and what the pages that nobody uses still hold.

A full page is published under a digest of everything before it. Later sequences with the same
beginning share it, or copy it if only its first tokens match.
"""

from array import array
from bisect import bisect_left
from collections import Counter, OrderedDict
from hashlib import sha256
from itertools import takewhile
from operator import eq

Tokens = tuple[int, ...]


def chain(before: bytes, tokens: Tokens) -> bytes:
    return sha256(before + array("i", tokens).tobytes()).digest()


class Pages:
    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and unused, oldest first
        self._users: Counter[int] = Counter()
        self._following: dict[bytes, list[tuple[Tokens, int]]] = {}  # each list is sorted
        self._published: dict[int, tuple[bytes, Tokens]] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if not self._blank:
            self._unpublish(next(iter(self._idle)))
        page = self._blank.pop()
        self._users[page] = 1
        return page

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] += 1

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # so that an ending is evicted before its beginning
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._published:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def publish(self, page: int, before: bytes, tokens: Tokens) -> None:
        if self.closest(before, tokens)[0] < self.size:
            siblings = self._following.setdefault(before, [])
            siblings.insert(bisect_left(siblings, (tokens, 0)), (tokens, page))
            self._published[page] = before, tokens

    def closest(self, before: bytes, tokens: Tokens) -> tuple[int, int]:
        """(n, page) for the published page that starts with the most of `tokens`, n of them."""
        siblings = self._following.get(before, [])
        at = bisect_left(siblings, (tokens, 0))
        neighbours = siblings[max(at - 1, 0) : at + 1]
        matches = (
            (sum(takewhile(bool, map(eq, tokens, theirs))), page) for theirs, page in neighbours
        )
        return max(matches, default=(0, -1))

    def forget(self) -> None:
        """Trust no page's contents any more."""
        for page in list(self._published):
            self._unpublish(page)

    def _unpublish(self, page: int) -> None:
        before, tokens = self._published.pop(page)
        siblings = self._following[before]
        del siblings[bisect_left(siblings, (tokens, page))]
        if not siblings:
            del self._following[before]
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)
