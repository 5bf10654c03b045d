"""Serves a checkpoint, and sees in which format its weights reach the back end."""

import pytest
import torch

from latentgate_models.contract import LoadError
from latentgate_models.contract.text import Echo
from latentgate_models.ops.formats import Quantized, dequantize, parts_of
from latentgate_models.ops.reference import ReferenceOps
from latentgate_models.text.load import load_text_engine
from tests.text.checkpoints import LIMITS, greedy, job, oracle, random_tokens, run, tokens_of

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}  # whole blocks of 32


class NotingOps(ReferenceOps):
    def __init__(self):
        super().__init__()
        self.packed = []

    def pack(self, weight, *args, **options):
        if all(isinstance(part, Quantized) for part in parts_of(weight)):
            self.packed.append(weight.shape)
        return super().pack(dequantize(weight), *args, **options)


def serves_as(path, plain):
    """Compares with transformers on `plain`. Returns the shapes of the weights that came packed."""
    ops, model, prompt = NotingOps(), oracle(plain), random_tokens(80)
    jobs = job("text", prompt[:20], 4), job("echo", prompt, 0, echo=True, logprobs=0)
    written, scored = run(load_text_engine(path, ops, LIMITS), *jobs)
    assert tokens_of(written) == greedy(model, prompt[:20], 4)
    [echo], tokens = [event for event in scored if isinstance(event, Echo)], torch.tensor(prompt)
    expected = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
    ours = torch.tensor([[each.value] for each in echo.logprobs[1:]])
    torch.testing.assert_close(ours, expected, atol=5e-4, rtol=0)
    return ops.packed


def refusal(path, **options):
    with pytest.raises(LoadError) as raised:
        load_text_engine(path, ReferenceOps(), LIMITS, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value).replace(str(path), "")
