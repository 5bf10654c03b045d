"""Takes images through a checkpoint's processor and encoder, and lays them out in a prompt.

Images are processed one by one, so that a chat's next turn can reuse the results.
"""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers.utils.chat_template_utils import _CONTROL_TOKEN_START

from latentgate_models.text.models.vision.encoder import ImageEncoder
from latentgate_models.text.models.vision.prompt import ImageFeatures, PromptImages


@dataclass(frozen=True)
class ProcessedImage:
    text: str  # what its placeholder in a prompt becomes
    count: int  # of image tokens in that
    token_types: dict[str, dict[int, int]]  # by the name of the network's argument, then by token
    inputs: dict[str, Any]  # once it is encoded, only those that positions depend on
    features: ImageFeatures | None = None

    @property
    def nbytes(self) -> int:
        return self.features.values.nbytes if self.features else 0


class ImageReader:
    bidirectional = False  # the check finds out

    def __init__(self, network: Any, processor: Any, encoder: ImageEncoder) -> None:
        self.processor, self.encoder = processor, encoder
        self.image_token: int = network.config.image_token_id
        # One that a client has spelled out is marked, and stays text.
        placeholder = re.escape(processor.image_token)
        self.placeholder = re.compile(f"(?<!{_CONTROL_TOKEN_START}){placeholder}")
        rope_index = getattr(network.base_model, "get_rope_index", lambda: None)
        self._positional = set(inspect.signature(rope_index).parameters)

    @property
    def unsplit_tokens(self) -> int:
        """The most tokens of an image that see each other, so that one step must take them all."""
        budget = getattr(self.processor.image_processor, "max_soft_tokens", None)
        return self.bidirectional * (budget or getattr(self.processor, "image_seq_length", 0))

    def run_processor(self, images: list[Image.Image], text: str, **options: Any) -> dict[str, Any]:
        settings = {"add_special_tokens": False, "return_tensors": "pt", **options}
        return dict(self.processor(images=[images], text=[text], **settings))

    def process(self, image: Image.Image) -> ProcessedImage:
        text = self.processor.image_token
        inputs = self.run_processor([image], text, return_text_replacement_offsets=True)
        [[replaced]], tokens = inputs.pop("text_replacement_offsets"), inputs.pop("input_ids")[0]
        inputs.pop("attention_mask", None)
        types = {
            name: dict(zip(tokens.tolist(), inputs.pop(name)[0].tolist(), strict=True))
            for name in list(inputs)
            if name.endswith("token_type_ids")
        }
        count = int((tokens == self.image_token).sum())
        return ProcessedImage(replaced["replacement"], count, types, inputs)

    def with_features(self, image: ProcessedImage, output: Any) -> ProcessedImage:
        """`output` is the encoder's for `image.inputs`."""
        features = ImageFeatures.of(output)
        if (rows := features.values.shape[1]) != image.count:
            raise ValueError(f"its encoder gave {rows} rows for {image.count} image tokens")
        kept = {name: value for name, value in image.inputs.items() if name in self._positional}
        return replace(image, inputs=kept, features=features)

    def expand(self, text: str, images: Sequence[ProcessedImage]) -> str:
        """`text` has a placeholder for each image."""
        remaining = iter(images)
        return self.placeholder.sub(lambda _: next(remaining).text, text)

    def token_inputs(
        self, tokens: list[int], images: Sequence[ProcessedImage]
    ) -> dict[str, Tensor]:
        """What the processor would give for the whole prompt, besides tokens and pixels."""
        inputs = {
            name: torch.cat([image.inputs[name] for image in images])
            for name in self._positional & images[0].inputs.keys()
        }
        for name in images[0].token_types:
            types = {t: kind for image in images for t, kind in image.token_types[name].items()}
            inputs[name] = torch.tensor([[types.get(token, 0) for token in tokens]])
        return inputs

    def lay_out(self, tokens: list[int], images: Sequence[ProcessedImage]) -> PromptImages:
        """`tokens` are those of the expanded text, and all the images have features."""
        features = [image.features for image in images if image.features]
        joined = replace(features[0], values=torch.cat([each.values for each in features], 1))
        runs, start = [], 0
        for token, same in groupby(tokens):
            run = range(start, start := start + len(list(same)))
            runs += [run] * (token == self.image_token)
        ids, inputs = torch.tensor(tokens), self.token_inputs(tokens, images)
        return PromptImages(
            joined,
            torch.where(ids == self.image_token)[0],
            runs,
            self.bidirectional,
            {name: inputs[name][0] for name in images[0].token_types},
            self.encoder.positions(ids, inputs),
        )
