"""Keeps a key from coming twice in an object, where a grammar cannot remember it.

That is so for undeclared keys, and for objects with more optional keys than a rule has bits.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Set
from functools import lru_cache

from latentgate_models.text.inputs.tokenizer import Vocabulary
from latentgate_models.text.outputs.value_parser import OpenKey


def forbidden(
    vocabulary: Vocabulary,
    key: OpenKey,
    pending: bytes,
    untracked: Set[str],
    admits: Callable[[bytes], bool],
) -> Iterator[int]:
    """Tokens that repeat a key, or leave no other way on.

    `pending` is the start of a character, `untracked` is `ValueRules.untracked_keys`, and `admits`
    asks the grammar.
    """
    pieces, tokens = _sorted_pieces(vocabulary)
    so_far = key.so_far.encode() + pending
    for lead, end in key.surroundings:

        def rests(keys: Iterable[str], end: str, lead: str = lead) -> list[bytes]:
            """What is left to write of each of `keys` that fits the text so far."""
            whole = (f"{lead}{each}{end}".encode() for each in keys)
            return [each[len(so_far) :] for each in whole if each.startswith(so_far)]

        near = _one_token_away(vocabulary, key.written, so_far, lead, end[0])
        for rest in filter(None, rests(near, end[0])):
            at = bisect_left(pieces, rest)
            while at < len(pieces) and pieces[at].startswith(rest):
                yield tokens[at]
                at += 1
        # Among a fixed set of keys, a token must also begin one that is still unwritten.
        again = key.written & untracked
        declared = list(filter(admits, rests(again, end)))
        if not declared or any(map(admits, rests(again, f"~{end}"))):
            continue
        unwritten = sorted(rests(untracked - key.written, end))
        for start in {rest[:stop] for rest in declared for stop in range(1, len(rest))}:
            found = range(bisect_left(pieces, start), bisect_right(pieces, start))
            if found and not any(r.startswith(start) and admits(r) for r in unwritten):
                yield from (tokens[at] for at in found)


def _one_token_away(
    vocabulary: Vocabulary, written: Set[str], so_far: bytes, lead: str, end: str
) -> Set[str]:
    """At least the keys that one token could finish. The vocabulary bounds how many they are."""
    endings = _endings(vocabulary, end.encode())
    if len(written) <= len(endings):
        return written
    return written & {(so_far + each).decode(errors="replace")[len(lead) :] for each in endings}


@lru_cache(32)
def _endings(vocabulary: Vocabulary, end: bytes) -> set[bytes]:
    """What tokens spell before each `end` in them."""
    pieces = (piece for piece in vocabulary.pieces if end in piece)
    return {p[:at] for p in pieces for at in range(len(p)) if p.startswith(end, at)}


@lru_cache(8)
def _sorted_pieces(vocabulary: Vocabulary) -> tuple[list[bytes], list[int]]:
    tokens = sorted(range(len(vocabulary.pieces)), key=vocabulary.pieces.__getitem__)
    return [vocabulary.pieces[token] for token in tokens], tokens
