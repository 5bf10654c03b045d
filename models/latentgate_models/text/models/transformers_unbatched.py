"""Any other causal model of transformers, one sequence at a time, on its own cache.

Only `generate` knows how every family keeps its state. So it runs on a thread of its own, and is
paused at each token: its logits come out, and our choice goes in.
"""

from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from latentgate_models.ops import Span


class _AbandonedError(Exception):
    pass


class UnbatchedNetwork:
    """Takes a whole prompt, and then a token at a time."""

    def __init__(self, network: Any, context: int) -> None:
        network.generation_config = GenerationConfig()  # sampling and stopping are the engine's
        self._network, self._context = network, context
        self._tokens: SimpleQueue[int | None] = SimpleQueue()
        self._logits: SimpleQueue[Tensor | Exception] = SimpleQueue()
        self._thread: Thread | None = None

    @torch.no_grad()
    def forward(self, spans: Sequence[Span], copies: Sequence[tuple[int, int]]) -> Tensor:
        [span] = spans
        if span.start:
            self._tokens.put(span.tokens[0])
            return self._next()
        if self._thread:
            self._tokens.put(None)
            self._thread.join()
        prompt = torch.tensor([span.tokens], device=self._network.device)
        self._tokens, self._logits = SimpleQueue(), SimpleQueue()
        self._thread = Thread(target=self._generate, args=[prompt], daemon=True)
        self._thread.start()
        last = self._next()
        if span.outputs == 1:
            return last
        return self._network(prompt, use_cache=False).logits[0, -span.outputs :].float()

    def _next(self) -> Tensor:
        if isinstance(result := self._logits.get(), Exception):
            raise result
        return result

    def _generate(self, prompt: Tensor) -> None:
        try:
            with suppress(_AbandonedError):
                self._network.generate(
                    prompt,
                    attention_mask=torch.ones_like(prompt),
                    max_new_tokens=self._context - prompt.shape[1] + 1,
                    logits_processor=[self._exchange],
                )
        except Exception as error:
            self._logits.put(error)

    def _exchange(self, _: Tensor, scores: Tensor) -> Tensor:
        self._logits.put(scores)
        if (token := self._tokens.get()) is None:
            raise _AbandonedError
        forced = torch.zeros_like(scores)
        forced[0, token] = 1
        return forced
