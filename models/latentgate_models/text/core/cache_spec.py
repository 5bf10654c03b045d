"""What each layer of a model keeps between steps, and how much of each kind the cache holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionSpec:
    """Keys and values for every token: full attention or, with a `window`, a sliding window."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # a token sees this many, itself included


@dataclass(frozen=True)
class StateSpec:
    """A recurrent state: one float32 array for a sequence, whatever its length."""

    shape: tuple[int, ...]


@dataclass(frozen=True)
class OpaqueSpec:
    """A state that the layer keeps itself, for each state slot. It can only move forward, which
    rules out prefix caching and speculative decoding."""

    token_bytes: int = 0  # by which it grows


CacheSpec = AttentionSpec | StateSpec | OpaqueSpec


@dataclass(frozen=True)
class CacheSize:
    blocks: int
    window_blocks: int = 0  # with none, sliding-window layers use `blocks`, and free nothing
    window: int = 0  # the longest
    states: int = 0  # slots
    opaque: bool = False
