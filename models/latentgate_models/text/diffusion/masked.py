"""Masked diffusion: predict every masked token, keep the most confident, and repeat."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from latentgate_models.contract import LoadError
from latentgate_models.ops import Ops
from latentgate_models.text.diffusion.canvas import Canvas
from latentgate_models.text.inputs.tokenizer import Vocabulary

SHORT = 64  # tokens; padding up to this costs less than another pass


class MaskedDenoiser:
    """For any masked language model. A canvas's memory is its block, with `None` for a mask."""

    block, fills = 32, True

    def __init__(self, network: Any, ops: Ops, vocabulary: Vocabulary) -> None:
        self._network, self._ops, self._vocabulary = network, ops, vocabulary
        tokenizer = vocabulary.tokenizer
        if tokenizer.mask_token is None:
            raise LoadError("the masked language model's tokenizer has no mask token")
        self._mask, self._pad = tokenizer.mask_token_id, tokenizer.pad_token_id or 0
        framed = vocabulary.encode(tokenizer.mask_token)
        at = framed.index(self._mask)
        self._opening, self._closing = framed[:at], framed[at + 1 :]
        # RoBERTa's positions start after its padding index.
        skipped = getattr(getattr(network.base_model, "embeddings", None), "padding_idx", -1) + 1
        self.context = network.config.max_position_embeddings - skipped - len(framed) + 1

    @torch.no_grad()
    def step(self, canvases: Sequence[Canvas]) -> None:
        """Rows are padded to one length, so only those within 40% of each other share a pass."""
        groups = defaultdict(list)
        for canvas in canvases:
            length = max(len(canvas.before) + canvas.left + len(canvas.choice.suffix), SHORT)
            groups[int(2 * math.log2(length))].append(canvas)
        for group in groups.values():
            self._pass(group)

    def _pass(self, canvases: Sequence[Canvas]) -> None:
        rows: list[Tensor] = []
        places, holes = [], []
        for canvas in canvases:
            if not canvas.steps_taken:
                canvas.memory = [None] * min(self.block, canvas.left)
            before = self._opening + canvas.before
            whole = canvas.memory + [None] * (canvas.left - len(canvas.memory))
            middle = [self._mask if token is None else token for token in whole]
            holes.append([i for i, token in enumerate(canvas.memory) if token is None])
            places += [(len(rows), len(before) + i) for i in holes[-1]]
            rows.append(torch.tensor(before + middle + canvas.choice.suffix + self._closing))
        logits, first = self._predict(rows, places), 0
        for canvas, own in zip(canvases, holes, strict=True):
            self._unmask(canvas, own, logits[first : first + len(own)])
            first += len(own)

    def _predict(self, rows: list[Tensor], places: list[tuple[int, int]]) -> Tensor:
        """[places, vocabulary]. The head is a third of the work, so it sees only those places."""

        def keep_places(_: Any, __: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state[*zip(*places, strict=True)][None]

        device = self._ops.device
        tokens = pad_sequence(rows, batch_first=True, padding_value=self._pad).to(device)
        present = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True).to(device)
        with self._network.base_model.register_forward_hook(keep_places):
            return self._network(input_ids=tokens, attention_mask=present).logits[0]

    def _unmask(self, canvas: Canvas, holes: list[int], logits: Tensor) -> None:
        choice, rows = canvas.choice, range(len(holes))
        may_end = frozenset() if choice.suffix else choice.ends  # a gap is filled to its length
        logits[:, sorted(self._vocabulary.special - may_end)] = -torch.inf
        tokens = self._ops.sample(logits, canvas.sampling_rows(rows))
        if -1 in tokens:
            canvas.settled = [-1]
            return
        logprobs = self._ops.logprobs(logits, list(rows), tokens, 0)
        steps_left = (choice.request.num_inference_steps or self.block) - canvas.steps_taken
        for row in sorted(rows, key=lambda row: -logprobs[row].logprob)[
            : -(-len(rows) // steps_left)
        ]:
            canvas.memory[holes[row]] = tokens[row]
        if None not in canvas.memory:
            canvas.settled = canvas.memory
