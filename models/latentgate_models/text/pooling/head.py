"""The modules after the network: pooling over tokens, then dense layers and normalization."""

from collections.abc import Callable
from functools import partial

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import normalize

from latentgate_models.contract import LoadError
from latentgate_models.ops import Ops
from latentgate_models.ops.layer import PackedLinear
from latentgate_models.text.pooling.config import Module, PoolingConfig, pooling_modes


def _weighted_mean(x: Tensor, first: int) -> Tensor:
    weights = torch.arange(first + 1, first + 1 + len(x), device=x.device)[:, None]
    return (x * weights).sum(0) / weights.sum()


# Each takes [tokens, width], and the position of the first of them.
POOL: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda x, _: x[0],
    "lasttoken": lambda x, _: x[-1],
    "max": lambda x, _: x.amax(0),
    "mean": lambda x, _: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, _: x.sum(0) / len(x) ** 0.5,
    "weightedmean": _weighted_mean,
}


class Head:
    def __init__(self, config: PoolingConfig, ops: Ops) -> None:
        self._layers: list[Callable[[Tensor], Tensor]] = []
        self._modes, self._include_prompt = ["cls"], True  # a classifier gives one row
        for module in config.modules:
            options = module.options
            if module.kind == "Pooling":
                self._modes = pooling_modes(options)
                self._include_prompt = options.get("include_prompt", True)
            elif module.kind == "LogitScore":
                tokens = options["true_token_id"], options.get("false_token_id")
                self._layers.append(partial(_logit_score, *tokens))
            elif module.kind == "Dense":
                activation = options.get("activation_function", "torch.nn.Tanh")
                self._layers += _linear(module, ops), _activation(activation)
            elif module.kind == "Normalize":
                self._layers.append(normalize)
        self.normalizes = self._layers[-1:] == [normalize]
        if config.activation:
            self._layers.append(_activation(config.activation))

    def __call__(self, outputs: list[Tensor], prompts: list[int]) -> Tensor:
        """From each input's [tokens, width] and its prompt's length: [inputs, dimensions]."""
        pooled = []
        for output, prompt in zip(outputs, prompts, strict=True):
            first = 0 if self._include_prompt else min(prompt, len(output) - 1)
            pooled += [POOL[mode](output[first:].float(), first) for mode in self._modes]
        x = torch.cat(pooled).view(len(outputs), -1)
        for layer in self._layers:
            x = layer(x).float()
        return x


def _logit_score(yes: int, no: int | None, logits: Tensor) -> Tensor:
    return logits[:, yes, None] - (0 if no is None else logits[:, no, None])


def _linear(module: Module, ops: Ops) -> nn.Module:
    tensors = load_file(module.folder / "model.safetensors")
    weight = tensors.pop("linear.weight")
    bias = tensors.pop("linear.bias") if module.options.get("bias", True) else None
    if tensors:
        raise LoadError(f"{module.folder} has the tensor {min(tensors)}, which is not used")
    return PackedLinear(ops, weight, bias)


def _activation(path: str) -> nn.Module:
    """Only torch's own are looked up, since a checkpoint's code is never run."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in [*nn.modules.activation.__all__, "Identity"]:
        raise LoadError(f"the activation {path} is not supported")
    return getattr(nn, name)()
