"""A sequence of tokens, as the scheduler and the KV cache manager see it."""

from dataclasses import dataclass, field

from latentgate_models.text.core.block_pool import BlockKey


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    cache_salt: str = ""  # only sequences with the same salt share blocks
    logprobs_from: int | None = None  # logits are wanted from this position on, not only the last
    tenant: str = ""
    job: str = ""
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
        filler, after = self.window_blocks[:1], len(self.block_table) - self.window_end
        return filler * self.window_start + self.window_blocks + filler * after

    def block_key(self, index: int, size: int) -> BlockKey:
        return self.block_hashes[index], tuple(self.tokens[index * size : (index + 1) * size])
