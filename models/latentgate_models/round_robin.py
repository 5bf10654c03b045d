"""The fair order of work that belongs to several tenants or jobs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import count
from typing import TypeVar

T = TypeVar("T")


def round_robin(items: Iterable[T], owner: Callable[[T], Hashable]) -> list[T]:
    """Each owner's first item, then each one's second, and so on. Ties keep their order."""
    turns: defaultdict[Hashable, count[int]] = defaultdict(count)
    return sorted(items, key=lambda item: next(turns[owner(item)]))
