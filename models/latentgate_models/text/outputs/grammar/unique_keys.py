"""Keeps a key from coming twice in an object, where a grammar cannot remember it.

That is so for undeclared keys, and for objects with more optional keys than a rule has bits.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache

from latentgate_models.text.inputs.tokenizer import Vocabulary
from latentgate_models.text.outputs.value_parser import OpenKey


def forbidden(
    vocabulary: Vocabulary,
    key: OpenKey,
    pending: bytes,
    untracked: Collection[str],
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

        for rest in filter(None, rests(key.written, end[0])):
            at = bisect_left(pieces, rest)
            while at < len(pieces) and pieces[at].startswith(rest):
                yield tokens[at]
                at += 1
        # Among a fixed set of keys, a token must also begin one that is still unwritten.
        again = [each for each in key.written if each in untracked]
        declared = list(filter(admits, rests(again, end)))
        if not declared or any(map(admits, rests(again, f"~{end}"))):
            continue
        unwritten = sorted(rests((each for each in untracked if each not in key.written), end))
        for start in {rest[:stop] for rest in declared for stop in range(1, len(rest))}:
            found = range(bisect_left(pieces, start), bisect_right(pieces, start))
            if found and not any(r.startswith(start) and admits(r) for r in unwritten):
                yield from (tokens[at] for at in found)


@lru_cache(8)
def _sorted_pieces(vocabulary: Vocabulary) -> tuple[list[bytes], list[int]]:
    tokens = sorted(range(len(vocabulary.pieces)), key=vocabulary.pieces.__getitem__)
    return [vocabulary.pieces[token] for token in tokens], tokens
