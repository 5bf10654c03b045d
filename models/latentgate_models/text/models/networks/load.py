"""Loads a checkpoint into transformers' network, on the path that the check picks."""

import logging
from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedConfig

from latentgate_models.loader.network import read_network
from latentgate_models.ops import Ops
from latentgate_models.text.models.lora import Adapter
from latentgate_models.text.models.networks.base import Network
from latentgate_models.text.models.networks.check import PATHS, choose_path
from latentgate_models.text.models.networks.twin import network_class
from latentgate_models.text.models.transformers_loader import widen_buffers
from latentgate_models.text.models.vision.load import load_image_reader
from latentgate_models.text.models.vision.reader import ImageReader

logger = logging.getLogger(__name__)


def load_batched(
    folder: Path, config: PreTrainedConfig, ops: Ops, adapters: Mapping[str, Adapter]
) -> tuple[Network, ImageReader | str]:
    """And what reads its prompts' images, or why nothing does."""
    kind = network_class(config)
    path, reason = choose_path(config)
    if reason:
        message = "%s runs %s, with no prefix cache or speculation. On the paged path, %s"
        logger.warning(message, config.model_type, path, reason)
    else:
        logger.info("%s runs %s, which agrees with transformers", config.model_type, path)
    # The check saw eager attention, and some fused kinds leave out a soft cap.
    network = read_network(kind, folder, attn_implementation="eager")
    widen_buffers(network, ops)
    batched = PATHS[str(path)](network, ops, adapters)
    return batched, load_image_reader(folder, config, network, str(path), ops)
