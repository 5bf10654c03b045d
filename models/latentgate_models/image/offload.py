"""Puts the text encoders on the device or, where a GPU is short of memory, leaves them off it."""

import logging

import accelerate

from latentgate_models.image.components import Components
from latentgate_models.ops.cuda.memory import spare_bytes

logger = logging.getLogger(__name__)

WORKING_BYTES = 4 << 30  # to denoise and decode a megapixel


def is_short(components: Components, share: float, more_bytes: int = 0) -> bool:
    """Whether `more_bytes` would leave too little of the model's `share` of a GPU to draw in."""
    device = components.device
    return device.type == "cuda" and spare_bytes(device, share) - more_bytes < WORKING_BYTES


def place_text_encoders(components: Components, share: float) -> None:
    """Called when the other networks are on the device.

    An offloaded encoder still computes there: each layer's weights are copied over for its turn.
    """
    encoders = components.text_encoders()
    size = sum(weight.nbytes for encoder in encoders for weight in encoder.parameters())
    if not (encoders and is_short(components, share, size)):
        for encoder in encoders:
            encoder.to(components.device)
        return
    logger.info("the GPU is short, so %.1f GB of text encoders stay in host memory", size / 1e9)
    for encoder in encoders:
        accelerate.cpu_offload(encoder, components.device)
