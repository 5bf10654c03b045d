"""Where a GPU is short of memory, weights stay in host memory: the text encoders' first.

An offloaded module still computes on the GPU. Each layer's weights are copied over for its turn.
"""

import logging
import math

import accelerate
from torch import nn

from latentgate_models.image.components import Components
from latentgate_models.ops.cuda.memory import spare_bytes

logger = logging.getLogger(__name__)

WORKING_BYTES = 4 << 30  # to denoise and decode a megapixel
LEAST_BYTES = 5 << 29  # the same with no graphs, decoding in tiles


def is_short(components: Components, share: float) -> bool:
    return _spare(components, share) < WORKING_BYTES


def place_text_encoders(components: Components, share: float) -> None:
    """Called when the other networks are on the device. They may have to make room too."""
    encoders, spare = components.text_encoders(), _spare(components, share)
    size = sum(map(_bytes, encoders))
    if spare - size >= WORKING_BYTES:
        for encoder in encoders:
            encoder.to(components.device)
        return
    blocks = _blocks_of(components.networks.get("transformer"), LEAST_BYTES - spare)
    logger.info(
        "the GPU is short, so %.1f GB of text encoders and %d blocks stay in host memory",
        size / 1e9,
        len(blocks),
    )
    for module in *blocks, *encoders:
        accelerate.cpu_offload(module, components.device)


def _blocks_of(transformer: nn.Module | None, size: float) -> list[nn.Module]:
    """The first blocks that hold `size` bytes, or none if they all do not."""
    lists = transformer.children() if transformer else ()
    blocks = [block for each in lists if isinstance(each, nn.ModuleList) for block in each]
    for count, block in enumerate(blocks):
        if size <= 0:
            return blocks[:count]
        size -= _bytes(block)
    return blocks if size <= 0 else []


def _spare(components: Components, share: float) -> float:
    device = components.device
    return spare_bytes(device, share) if device.type == "cuda" else math.inf


def _bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())
