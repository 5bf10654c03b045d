"""What an image model gains on a GPU: compiled blocks, CUDA graphs, and a batch that fits."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from latentgate_models.contract.image import Lora, Size
from latentgate_models.image.families.base import Condition, Family
from latentgate_models.image.families.flux import Flux1, Flux2
from latentgate_models.image.families.qwen_image import QwenImage
from latentgate_models.image.families.sd3 import Sd3
from latentgate_models.image.families.z_image import ZImage
from latentgate_models.image.linears import KernelLinear
from latentgate_models.image.lora.adapters import Adapters, Switch
from latentgate_models.image.vae.encode_decode import Vae
from latentgate_models.ops.cuda.graph_capture import WARMUP_RUNS, CudaGraphs, bucket
from latentgate_models.ops.cuda.memory import spare_bytes

COMPILED_PARAMETERS = 1 << 28  # a smaller network waits for launches, which graphs alone remove
GRAPH_TOKENS = 8192  # in a larger batch, launches hide behind the arithmetic
GRAPH_PASSES = 64


class GraphedPredict:
    """`Family.predict`, on graphs for the shapes that were captured, and otherwise as it was."""

    def __init__(self, family: Family, adapters: Switch) -> None:
        self._adapters = adapters
        self._predict, self._graphs = family.predict, CudaGraphs(family.device)
        self._tensors: dict[Hashable, list[Tensor]] = {}  # the inputs, then the output

    def capture(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> None:
        inputs = x, timestep, scale, *condition
        self._tensors[_graph_key(x, condition)] = [*map(torch.clone, inputs), torch.empty_like(x)]
        for _ in range(WARMUP_RUNS):
            self(x, timestep, condition, scale)

    def __call__(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        shape, passes = _graph_key(x, condition), len(x)
        if shape not in self._tensors or self._adapters.selection:
            return self._predict(x, timestep, condition, scale)
        *held, out = self._tensors[shape]
        for own, given in zip(held, (x, timestep, scale, *condition), strict=True):
            own[:passes] = given  # passes never mix, so the rest may stay as they are
        self._graphs.run(
            shape, lambda: out.copy_(self._predict(held[0], held[1], tuple(held[3:]), held[2]))
        )
        return out[:passes].clone()


def _graph_key(x: Tensor, condition: Condition) -> Hashable:
    """References and chunked prompts change the shapes of a condition."""
    return bucket(len(x)), *(each.shape[1:] for each in (x, *condition))


def use_triton_group_norm(family: Family) -> None:
    from latentgate_models.ops.cuda.group_norm import GroupNorm  # which needs Triton

    if isinstance(family.autoencoder, Vae):
        for module in family.autoencoder.vae.modules():
            if type(module) is torch.nn.GroupNorm:
                module.__class__ = GroupNorm


@torch.inference_mode()
def accelerate(family: Family, adapters: Adapters, graphs: bool = True) -> None:
    """Graphs are only for networks that neither wait for the device nor branch on its values."""
    if isinstance(family, Sd3 | Flux1 | Flux2 | QwenImage | ZImage):
        _compile_blocks(family.network)
        for name in adapters.names:  # adapted blocks have code of their own
            adapters.denoisers.select((Lora(name),))
            for passes in 2, 1:
                family.predict(*_dummy_inputs(family, family.sizes.native, passes))
        adapters.denoisers.select(())
    if not (graphs and isinstance(family, Sd3 | Flux1 | Flux2)):
        return
    graphed, native = GraphedPredict(family, adapters.denoisers), family.sizes.native
    for size in native, family.sizes.nearest((native[0] // 2, native[1] // 2))[0]:
        most = min(max(GRAPH_TOKENS // family.tokens(size), 2), GRAPH_PASSES)
        for passes in sorted({bucket(n) for n in range(1, most + 1)}, reverse=True):
            graphed.capture(*_dummy_inputs(family, size, passes))
        family.autoencoder.decode(_dummy_inputs(family, size, 1)[0].float())
    family.predict = graphed  # type: ignore[method-assign]


def _compile_blocks(network: Any) -> None:
    """Blocks of one kind share their code, and sizes are symbolic, so little is compiled."""
    packed = [layer.weight for layer in network.modules() if isinstance(layer, KernelLinear)]
    if sum(map(torch.numel, [*network.parameters(), *packed])) >= COMPILED_PARAMETERS:
        torch._dynamo.config.recompile_limit = 32  # each kind needs a version for a batch of one
        torch._dynamo.config.specialize_float = True  # or each eps is a tensor on the host
        for blocks in network.children():
            for block in blocks if isinstance(blocks, torch.nn.ModuleList) else ():
                block.compile(dynamic=True)


@torch.inference_mode()
def fitting_pixels(family: Family, share: float) -> int:
    """How many pixels can be drawn at once, each with two passes, while one image is decoded."""
    device, size = family.device, family.sizes.native
    inputs = _dummy_inputs(family, size, 2)
    needs = []
    for work in (
        lambda: family.predict(*inputs),
        lambda: family.autoencoder.decode(inputs[0][:1].float()),
    ):
        torch.cuda.reset_peak_memory_stats(device)
        work()
        needs.append(torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device))
    denoising, decoding = (2 * need for need in needs)  # the allocator loses some between blocks
    return max(spare_bytes(device, share) - decoding, 0) * math.prod(size) // max(denoising, 1)


def _dummy_inputs(
    family: Family, size: Size, passes: int
) -> tuple[Tensor, Tensor, Condition, Tensor]:
    x = torch.zeros(
        passes, *family.autoencoder.shape(size), device=family.device, dtype=family.dtype
    )
    ones = torch.ones(passes, device=family.device)
    return x, ones, tuple(torch.cat([part] * passes) for part in family.unconditional()), ones
