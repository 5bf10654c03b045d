"""Keeps a key from coming twice in an object, where a grammar cannot remember it.

That is so for undeclared keys, and for objects with more optional keys than a rule has bits.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from latentgate_models.text.inputs.tokenizer import Vocabulary
from latentgate_models.text.outputs.tool_parser import END_THINK, THINK

QUOTE, BACKSLASH = b'"\\'


@dataclass
class UniqueKeys:
    """Follows JSON text. Its fields are immutable, so a shallow copy is a fork."""

    untracked: Collection[bytes]  # see `JsonRules.untracked_keys`
    reasoning_state: bytes | None = (
        None  # what may yet be reasoning, or its start and its last few bytes
    )
    open: tuple[frozenset[bytes] | None, ...] = ()  # each open object's keys; `None` for an array
    key: bytes | None = None  # the text since the comma, while a key is due or being written
    in_string: bool = False
    escaped: bool = False

    def feed(self, text: bytes) -> None:
        for byte in self._after_reasoning(text):
            if self.key is not None:
                self.key += bytes([byte])
            if self.escaped:
                self.escaped = False
            elif byte == QUOTE:
                self.in_string = not self.in_string
                if self.key and not self.in_string:
                    keys = (self.open[-1] or frozenset()) | {self.key.lstrip()}
                    self.open, self.key = (*self.open[:-1], keys), None
            elif self.in_string:
                self.escaped = byte == BACKSLASH
            elif byte == ord("{"):
                self.open, self.key = (*self.open, frozenset()), b""
            elif byte == ord("["):
                self.open = (*self.open, None)
            elif byte in b"]}":
                self.open, self.key = self.open[:-1], None
            elif byte == ord(",") and self.open and self.open[-1] is not None:
                self.key = b""

    def _after_reasoning(self, text: bytes) -> bytes:
        if self.reasoning_state is None:
            return text
        text, start = self.reasoning_state + text, THINK.encode()
        if start.startswith(text):
            self.reasoning_state = text
            return b""
        if text.startswith(start):
            reasoning_state, ended, text = text.removeprefix(start).partition(END_THINK.encode())
            if not ended:
                self.reasoning_state = start + reasoning_state[-len(END_THINK) :]
                return b""
        self.reasoning_state = None
        return text

    def fork(self) -> "UniqueKeys":
        return replace(self)

    def forbidden(self, vocabulary: Vocabulary, admits: Callable[[bytes], bool]) -> Iterator[int]:
        """Tokens that repeat a key, or leave no other way on. `admits` asks the grammar."""
        if self.key is None or not (written := self.open[-1]):
            return
        pieces, tokens = _sorted_pieces(vocabulary)
        repeats = self._rests(written)
        for rest in repeats:
            at = bisect_left(pieces, rest)
            while at < len(pieces) and pieces[at].startswith(rest):
                yield tokens[at]
                at += 1
        # Among a fixed set of keys, a token must also begin one that is still unwritten.
        declared = [r for r in self._rests(k for k in written if k in self.untracked) if admits(r)]
        if not declared or admits(declared[0][:-1] + b'~"'):
            return
        unwritten = sorted(self._rests(key for key in self.untracked if key not in written))
        for start in {rest[:end] for rest in declared for end in range(1, len(rest))}:
            found = range(bisect_left(pieces, start), bisect_right(pieces, start))
            if found and not any(r.startswith(start) and admits(r) for r in unwritten):
                yield from (tokens[at] for at in found)

    def _rests(self, keys: Iterable[bytes]) -> list[bytes]:
        """What is left to write of each of `keys` that fits the text so far."""
        so_far = self.key or b""
        return [key[len(so_far) :] for key in (b" " + k for k in keys) if key.startswith(so_far)]


@lru_cache(8)
def _sorted_pieces(vocabulary: Vocabulary) -> tuple[list[bytes], list[int]]:
    tokens = sorted(range(len(vocabulary.pieces)), key=vocabulary.pieces.__getitem__)
    return [vocabulary.pieces[token] for token in tokens], tokens
