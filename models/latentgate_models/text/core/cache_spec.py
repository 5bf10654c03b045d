"""What each layer of a model keeps in the KV cache."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionSpec:
    """Keys and values for every token: full attention or, with a `window`, a sliding window."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # a token sees this many, itself included


CacheSpec = AttentionSpec
