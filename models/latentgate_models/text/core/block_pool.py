"""The blocks of the KV cache, their reference counts, and the prefix cache over them.

A full block is cached under the hash of everything before it. A later sequence with the same
prefix shares it, or copies it if only its first tokens match. Eviction is least recently used.
"""

from array import array
from bisect import bisect_left
from collections import Counter, OrderedDict
from hashlib import sha256
from itertools import takewhile
from operator import eq

Tokens = tuple[int, ...]
BlockKey = tuple[bytes, Tokens]  # the hash of all before a block, and its own tokens


def hash_block(parent: bytes, tokens: Tokens) -> bytes:
    return sha256(parent + array("q", tokens).tobytes()).digest()


class BlockPool:
    def __init__(self, count: int, block_size: int) -> None:
        self.count, self.block_size = count, block_size
        self._free = list(reversed(range(count)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._references: Counter[int] = Counter()
        self._children: dict[bytes, list[tuple[Tokens, int]]] = {}  # by parent hash, each sorted
        self._cached: dict[int, BlockKey] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def allocate(self) -> int:
        if not self._free:
            self._evict(next(iter(self._evictable)))
        block = self._free.pop()
        self._references[block] = 1
        return block

    def retain(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._references[block] += 1

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a suffix is evicted before its prefix
            self._references[block] -= 1
            if not self._references[block]:
                del self._references[block]
                if block in self._cached:
                    self._evictable[block] = None
                else:
                    self._free.append(block)

    def cache(self, block: int, parent: bytes, tokens: Tokens) -> None:
        """Enter a full block in the prefix cache, unless an equal one is there."""
        if self.find(parent, tokens) is None:
            siblings = self._children.setdefault(parent, [])
            siblings.insert(bisect_left(siblings, (tokens, 0)), (tokens, block))
            self._cached[block] = parent, tokens

    def uncache(self, parent: bytes, tokens: Tokens) -> None:
        if (block := self.find(parent, tokens)) is not None:
            self._evict(block)

    def find(self, parent: bytes, tokens: Tokens) -> int | None:
        matched, block = self.longest_match(parent, tokens)
        return block if matched == self.block_size else None

    def longest_match(self, parent: bytes, tokens: Tokens) -> tuple[int, int]:
        """(n, block) for the cached block that starts with the most of `tokens`, n of them."""
        siblings = self._children.get(parent, [])
        at = bisect_left(siblings, (tokens, 0))
        neighbours = siblings[max(at - 1, 0) : at + 1]
        matches = (
            (sum(takewhile(bool, map(eq, tokens, theirs))), block) for theirs, block in neighbours
        )
        return max(matches, default=(0, -1))

    def reset_prefix_cache(self) -> None:
        for block in list(self._cached):
            self._evict(block)

    def _evict(self, block: int) -> None:
        parent, tokens = self._cached.pop(block)
        siblings = self._children[parent]
        del siblings[bisect_left(siblings, (tokens, block))]
        if not siblings:
            del self._children[parent]
        if block in self._evictable:
            del self._evictable[block]
            self._free.append(block)
