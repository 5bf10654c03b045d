"""A choice's sampling settings, noise and penalties."""

import struct
from collections import Counter
from collections.abc import Collection
from hashlib import blake2b

import numpy as np
from msgspec import structs

from latentgate_models.contract.text import Json, Sampling
from latentgate_models.ops import LogitPenalties, SamplingRow

NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class Sampler:
    def __init__(
        self,
        asked: Sampling,
        defaults: Json,
        key: tuple[int, int],
        prompt: list[int],
        banned: Collection[int],
        banned_until: int,
    ) -> None:
        """`key` is (seed, choice). `banned` cannot be among the first `banned_until` tokens."""
        layers: list[Json] = [structs.asdict(asked), defaults, NEUTRAL]
        self._temperature, self._top_k, self._top_p, self._min_p, self._penalty = (
            next(layer[name] for layer in layers if layer.get(name) is not None)
            for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        )
        self._asked, self._key = asked, key
        self._banned, self._banned_until = set(banned if banned_until else ()), banned_until
        self._penalizes = self._penalty != 1 or asked.presence_penalty or asked.frequency_penalty
        self._position = 0
        self._counts: Counter[int] = Counter()  # of generated tokens
        self._seen = set(prompt if self._penalty != 1 else ())
        self._slots: dict[int, int] = {}  # each penalized token's place in `_penalties`
        self._penalties = LogitPenalties(np.empty(64, np.int32), *np.empty((2, 64), np.float32))
        for token in self._seen | self._banned | asked.logit_bias.keys():
            self._penalize(token)

    @property
    def greedy(self) -> bool:
        return bool(self._temperature == 0)

    def bits(self, counter: int) -> int:
        """63 random bits that depend on the seed, the choice and `counter` alone."""
        digest = blake2b(struct.pack("<3q", *self._key, counter), digest_size=8).digest()
        return int.from_bytes(digest) >> 1

    def row(self, row: int, allowed: np.ndarray | None = None, ahead: int = 0) -> SamplingRow:
        """For the next token or, with its noise, for one further `ahead`."""
        count = len(self._slots)
        penalties = LogitPenalties(*(part[:count] for part in self._penalties)) if count else None
        noise = self.bits(self._position + ahead) % 2**24 / 2**24  # exact in float32
        return SamplingRow(
            row, noise, self._temperature, self._top_k, self._top_p, self._min_p, penalties, allowed
        )

    def accept(self, token: int) -> None:
        self._position += 1
        if self._penalizes:
            self._counts[token] += 1
            self._seen.add(token)
            self._penalize(token)
        while self._banned and self._position >= self._banned_until:
            self._penalize(self._banned.pop())

    def _penalize(self, token: int) -> None:
        slot, asked = self._slots.setdefault(token, len(self._slots)), self._asked
        if slot == len(self._penalties.tokens):
            self._penalties = LogitPenalties(
                *(np.resize(part, 2 * slot) for part in self._penalties)
            )
        bias = asked.logit_bias.get(token, 0.0)
        if count := self._counts[token]:
            bias -= asked.presence_penalty + asked.frequency_penalty * count
        self._penalties.tokens[slot] = token
        self._penalties.penalty[slot] = self._penalty if token in self._seen else 1
        self._penalties.bias[slot] = -np.inf if token in self._banned else bias
