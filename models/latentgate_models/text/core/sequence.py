"""A sequence of tokens, as the scheduler and the KV cache manager see it."""

from array import array
from collections import abc
from dataclasses import dataclass, field
from hashlib import shake_256

from latentgate_models.text.core.block_pool import BlockKey, Tokens


def image_keys(digest: bytes, count: int) -> list[int]:
    """What the prefix cache sees in place of an image's tokens, which are alike in all images.

    They are negative, so that none is a token.
    """
    return [~(word >> 1) for word in array("Q", shake_256(digest).digest(8 * count))]


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    cache_salt: str = ""  # only sequences with the same salt share blocks
    logprobs_from: int | None = None  # logits are wanted from this position on, not only the last
    tenant: str = ""
    job: str = ""
    invariant: bool = False  # its steps take the batch-invariant kernels
    prompt_keys: abc.Sequence[int] = ()  # a prompt with images, with `image_keys` in their places
    bidirectional: abc.Sequence[range] = ()  # tokens that see each other, so no chunk ends in them
    draft: list[int] = field(default_factory=list)  # speculative tokens; a step may cut them
    placeholders: int = 0  # tokens after `tokens` that are still being sampled
    computed: int = 0
    block_table: list[int] = field(default_factory=list)
    window_blocks: list[int] = field(default_factory=list)  # of its sliding-window layers
    window_start: int = 0  # how many blocks those have passed and freed
    block_hashes: list[bytes] = field(default_factory=list)  # of what precedes each block, so far
    cached_tokens: int | None = None  # what its first admission found in the prefix cache
    prefill: int = 0  # while it waits: about how many tokens its admission will leave to compute
    overtaken: int = 0  # times that a shorter one was admitted while it waited for blocks

    @property
    def length(self) -> int:
        return len(self.tokens) + self.placeholders

    @property
    def uncomputed(self) -> int:
        return self.length - self.computed

    @property
    def first_output(self) -> int:
        return self.length - 1 if self.logprobs_from is None else self.logprobs_from

    @property
    def window_end(self) -> int:
        return self.window_start + len(self.window_blocks)

    @property
    def window_table(self) -> list[int]:
        """As long as `block_table`, or empty. Kernels may read a little before the window and give
        it no weight, so a freed block's place is taken by one that is full of its own values."""
        if not self.window_blocks:
            return []
        filler, after = self.window_blocks[:1], len(self.block_table) - self.window_end
        return filler * self.window_start + self.window_blocks + filler * after

    def block_key(self, index: int, size: int) -> BlockKey:
        return self.block_hashes[index], self.block_tokens(index, size)

    def block_tokens(self, index: int, size: int) -> Tokens:
        start, end = index * size, (index + 1) * size
        keys = self.prompt_keys[start:end]
        return (*keys, *self.tokens[start + len(keys) : end])

    def chunk_end(self, most: int) -> int:
        """Where its next chunk of `most` tokens ends. It takes more to finish an image."""
        end = min(self.length, self.computed + most)
        for span in self.bidirectional:
            if span.start < end < span.stop:
                return span.stop
        return end
