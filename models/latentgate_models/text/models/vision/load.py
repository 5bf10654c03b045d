"""Gives a loaded network its image reader, if the check finds that it reads images rightly."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from latentgate_models.contract import TEXT_ONLY, first_line
from latentgate_models.loader.gguf.names import is_gguf
from latentgate_models.loader.processor import read_processor
from latentgate_models.ops import Ops
from latentgate_models.text.models.networks.check import remembered
from latentgate_models.text.models.vision.check import ImageVerdict, check_images
from latentgate_models.text.models.vision.encoder import ImageEncoder
from latentgate_models.text.models.vision.reader import ImageReader

logger = logging.getLogger(__name__)


def load_image_reader(
    folder: Path, config: PreTrainedConfig, network: Any, path: str, ops: Ops
) -> ImageReader | str:
    """Or why there is none. The checkpoint then still serves text."""
    if is_gguf(folder) or "image" not in network.input_modalities:
        return TEXT_ONLY
    if isinstance(found := _load(folder, config, network, path, ops), str):
        logger.warning("%s serves text, and refuses images: %s", config.model_type, found)
    return found


def _load(
    folder: Path, config: PreTrainedConfig, network: Any, path: str, ops: Ops
) -> ImageReader | str:
    if not (network._supports_mm_encoder_outputs() and hasattr(config, "image_token_id")):
        return "its network cannot take an image apart from the rest of the prompt"
    if config.image_token_id >= config.get_text_config().vocab_size:
        return "its image token lies outside its vocabulary"
    try:
        processor = read_processor(folder, config)
        reader = ImageReader(network, processor, ImageEncoder(network, ops))
    except (OSError, ValueError, ImportError, TypeError, AttributeError, KeyError) as error:
        cause = first_line(error).replace(str(folder), "its folder").rstrip(".")
        return f"its processor did not load ({cause})"
    check = partial(check_images, config, path, reader)
    identity = path, processor.image_processor.to_json_string(), type(processor).__name__
    verdict = ImageVerdict(*remembered("prompts with images", config, check, *identity))
    reader.bidirectional = verdict.bidirectional
    return verdict.refusal or reader
