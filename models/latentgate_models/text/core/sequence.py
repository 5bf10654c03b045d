"""A sequence of tokens, as the scheduler and the KV cache manager see it."""

from dataclasses import dataclass, field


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
