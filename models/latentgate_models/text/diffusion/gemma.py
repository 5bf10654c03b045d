"""DiffusionGemma: a block starts as random tokens. Each step keeps the predictions of lowest
entropy and draws the rest afresh, until the likeliest tokens are stable and confident."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from latentgate_models.ops import Ops
from latentgate_models.text.diffusion.canvas import Canvas


@dataclass
class _Memory:
    cache: Any  # the encoder's keys and values
    encoded: int = 0
    tokens: Tensor = field(init=False)  # [block]
    logits: Tensor | None = None  # [block, vocabulary] of the last step, which condition the next
    likeliest: list[list[int]] = field(default_factory=list)  # after each step


class GemmaDenoiser:
    fills = False

    def __init__(self, network: Any, ops: Ops) -> None:
        self._network, self._ops = network, ops
        self._text = network.config.text_config
        self.block = network.config.canvas_length
        self._settings = network.generation_config
        self._settings.update(**self._settings._get_default_generation_params(), defaults_only=True)

    @torch.no_grad()
    def step(self, canvases: Sequence[Canvas]) -> None:
        for canvas in canvases:
            if not canvas.steps_taken:
                self._begin(canvas)
        logits = self._predict([canvas.memory for canvas in canvases])
        for canvas, own in zip(canvases, logits, strict=True):
            self._refine(canvas, own)

    def _begin(self, canvas: Canvas) -> None:
        earlier = canvas.memory or _Memory(DynamicCache(config=self._text))
        new = torch.tensor([canvas.before[earlier.encoded :]], device=self._ops.device)
        self._network.model.encoder(input_ids=new, cache=earlier.cache)
        canvas.memory = _Memory(earlier.cache, len(canvas.before))
        canvas.memory.tokens = self._random(canvas)

    def _random(self, canvas: Canvas) -> Tensor:
        tokens = torch.randint(self._text.vocab_size, (self.block,), generator=canvas.noise)
        return tokens.to(self._ops.device)

    def _predict(self, memories: list[_Memory]) -> Tensor:
        """[canvases, block, vocabulary], over their caches padded on the left to one length."""
        cache, masks, device = DynamicCache(), {}, self._ops.device
        for index, kind in enumerate(self._text.layer_types):
            layers = [memory.cache.layers[index] for memory in memories]
            longest = max(layer.keys.shape[2] for layer in layers)
            gaps = [longest - layer.keys.shape[2] for layer in layers]
            pairs = [torch.stack([layer.keys, layer.values]) for layer in layers]
            padded = [pad(pair, (0, 0, gap, 0)) for pair, gap in zip(pairs, gaps, strict=True)]
            cache.update(*torch.cat(padded, 1), index)
            visible = torch.arange(longest + self.block) >= torch.tensor(gaps)[:, None]
            masks[kind] = visible[:, None, None].to(device)  # [canvases, 1, 1, keys]
        blank = torch.zeros(self.block, self._text.vocab_size, device=device)
        starts = torch.tensor([[memory.encoded] for memory in memories])
        return self._network(
            cache=cache,
            decoder_input_ids=torch.stack([memory.tokens for memory in memories]),
            decoder_position_ids=(starts + torch.arange(self.block)).to(device),
            decoder_attention_mask=masks,
            self_conditioning_logits=torch.stack(
                [blank if m.logits is None else m.logits for m in memories]
            ),
            self_conditioning_mask=torch.tensor(
                [m.logits is not None for m in memories], device=device
            ),
        ).logits

    def _refine(self, canvas: Canvas, logits: Tensor) -> None:
        settings, memory = self._settings, canvas.memory
        steps = canvas.choice.request.num_inference_steps or settings.max_denoising_steps
        remaining = 1 - canvas.steps_taken / steps
        memory.logits = logits / (settings.t_min + (settings.t_max - settings.t_min) * remaining)
        rows = canvas.sampling_rows(range(self.block))
        sampled = self._ops.sample(memory.logits, rows)
        if -1 in sampled:
            canvas.settled = [-1]
            return
        entropy = torch.special.entr(memory.logits.softmax(-1)).sum(-1)  # [block]
        rising, order = entropy.sort()
        kept = (rising.cumsum(0) - rising <= settings.sampler_config.entropy_bound)[order.argsort()]
        memory.tokens = torch.where(kept, memory.tokens.new_tensor(sampled), self._random(canvas))

        # Not an argmax of the logits, which would leave out `logit_bias`.
        likeliest = self._ops.sample(memory.logits, [row._replace(temperature=0) for row in rows])
        memory.likeliest.append(likeliest)
        runs = settings.stability_threshold + 1
        stable = memory.likeliest[-runs:] == [likeliest] * runs
        confident = entropy.mean() < settings.confidence_threshold
        if (stable and confident) or len(memory.likeliest) == steps:
            canvas.settled = likeliest
