"""Reads a multimodal checkpoint's processor, for images alone, with no torchvision."""

from pathlib import Path
from typing import Any, cast

import transformers
from transformers import PreTrainedConfig, ProcessorMixin
from transformers.image_processing_base import ImageProcessingMixin
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from latentgate_models.loader.checkpoint import read_tokenizer
from latentgate_models.loader.torchvision_free import transformers_class

FILES = "preprocessor_config.json", "processor_config.json"


def read_processor(folder: Path, config: PreTrainedConfig) -> Any:
    if not any((folder / name).exists() for name in FILES):
        raise ValueError(f"there is no {FILES[0]}")
    settings = ImageProcessingMixin.get_image_processor_dict(folder)[0]
    named = (settings | ProcessorMixin.get_processor_dict(folder)[0]).get("processor_class", "")
    kind = transformers_class(
        named if hasattr(transformers, named) else PROCESSOR_MAPPING_NAMES[config.model_type]
    )
    # A tokenizer of its own, since processors add tokens to theirs.
    parts = {
        "tokenizer": read_tokenizer(folder),
        "image_processor": _image_processor(folder, config),
    }
    # Its other parts, for video and sound, would need further libraries.
    unchecked = {"check_argument_for_proper_class": lambda *_: None, "__repr__": object.__repr__}
    absent = dict.fromkeys(kind.get_attributes(), False)
    lenient = cast(Any, type(kind.__name__, (kind,), unchecked))
    return lenient.from_pretrained(folder, trust_remote_code=False, **absent | parts)


def _image_processor(folder: Path, config: PreTrainedConfig) -> Any:
    """Pillow's wherever there is one, so that workers agree whatever each has installed."""
    classes = IMAGE_PROCESSOR_MAPPING_NAMES.get(config.model_type, {})
    if set(classes) == {"torchvision"}:
        return transformers_class(classes["torchvision"]).from_pretrained(folder)
    return transformers.AutoImageProcessor.from_pretrained(
        folder, backend="pil", trust_remote_code=False
    )
