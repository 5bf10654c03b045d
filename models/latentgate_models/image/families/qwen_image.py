"""Qwen-Image and Qwen-Image-Edit: joint attention, with a vision-language model as the encoder."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import diffusers
import torch
import transformers
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as edit_plus
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from latentgate_models.contract import RequestError
from latentgate_models.contract.image_limits import MAX_UPLOADS
from latentgate_models.image.components import Components
from latentgate_models.image.families.base import Condition, FlowFamily, Reference, square, unpadded
from latentgate_models.image.families.defaults import Defaults
from latentgate_models.image.families.text_encoder import TextEncoder
from latentgate_models.image.fused.qwen_image import FusedQwenImage
from latentgate_models.image.io.sizes import Sizes
from latentgate_models.image.sampling.schedules import read_flow
from latentgate_models.image.vae.encode_decode import FrameVae

IMAGE_TOKEN = "<|image_pad|>"


class QwenImage(FlowFamily):
    padded = 2
    empty_prompt = " "  # the model card's
    max_sequence_length = 512

    def __init__(self, components: Components) -> None:
        super().__init__(components, Defaults(50, 4.0, None, self.max_sequence_length))
        self.network = components.network("transformer", diffusers.QwenImageTransformer2DModel)
        self.autoencoder = FrameVae(components.network("vae", diffusers.AutoencoderKLQwenImage))
        kind = getattr(diffusers, components.index["_class_name"])
        # Only a pipeline object tells the template that prompts were trained in.
        pipeline = kind(**dict.fromkeys(inspect.signature(kind).parameters))
        self._template = pipeline.prompt_template_encode
        self._system_tokens = pipeline.prompt_template_encode_start_idx
        qwen = TextEncoder(
            components,
            "",
            transformers.Qwen2_5_VLForConditionalGeneration,
            self.defaults.max_sequence_length + self._system_tokens,
            lambda _, prompt: self._template.format(prompt),
        )
        self.text_encoders, factor = (qwen,), self.autoencoder.factor
        self.sizes = Sizes(square(pipeline.default_sample_size * factor), 2 * factor)
        flow = read_flow(components.scheduler())
        self.schedule = replace(flow, last=None)
        self._fused = None
        if self.device.type == "cpu":
            self._fused = FusedQwenImage(self.network, self.network.inner_dim)

    def encode(self, prompt: str) -> Condition:
        return self._encode_text(self._template.format(prompt))

    def _encode_text(self, text: str, **images: Tensor) -> Condition:
        (qwen,) = self.text_encoders
        ids = qwen.tokenizer(text, return_tensors="pt").input_ids.to(self.device)
        states = qwen.network.model(ids, use_cache=False, **images).last_hidden_state
        prompt_embeds = states[:, self._system_tokens :]  # [1, tokens, width]
        return prompt_embeds, prompt_embeds.new_ones(prompt_embeds.shape[:2], dtype=torch.bool)

    def predict(self, x: Tensor, timestep: Tensor, condition: Condition, scale: Tensor) -> Tensor:
        prompt_embeds, mask, *references = condition
        grids = [F.pixel_unshuffle(each, 2) for each in (x, *references)]
        patches, time = torch.cat([grid.flatten(2) for grid in grids], 2).mT, timestep / 1000
        shapes = [grid.shape[2:] for grid in grids]
        if self._fused:
            tokens = self._fused(patches, time, unpadded(prompt_embeds, mask), shapes)
        else:
            tokens = self.network(
                patches,
                prompt_embeds,
                None if mask.all() else mask,  # a mask rules out the fastest attention
                time,
                img_shapes=[[(1, *shape) for shape in shapes]] * len(x),
            ).sample
        return F.pixel_shuffle(tokens[:, : grids[0][0, 0].numel()].mT.reshape(grids[0].shape), 2)

    def guide(self, cond: Tensor, uncond: Tensor, scale: Tensor) -> Tensor:
        """Each patch keeps the norm that it has without guidance."""
        plain, guided = (F.pixel_unshuffle(v, 2) for v in (cond, uncond.lerp(cond, scale)))
        ratio = plain.norm(dim=1, keepdim=True) / guided.norm(dim=1, keepdim=True)
        return F.pixel_shuffle(guided * ratio, 2)


class QwenImageEdit(QwenImage):
    """The encoder sees the reference too. The template has the place for it."""

    references = range(1, 2)
    max_sequence_length = 1024

    def __init__(self, components: Components) -> None:
        super().__init__(components)
        # The whole processor would need torchvision, for its videos.
        self._image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(
            components.folder / "processor", local_files_only=True
        )

    def reference(self, image: Image.Image) -> Reference:
        resized = _with_area(image, edit_plus.VAE_IMAGE_SIZE)
        return Reference(resized, resized)

    def encode_edit(self, prompt: str, references: Sequence[Reference]) -> Condition:
        if IMAGE_TOKEN in prompt:
            raise RequestError(f"This model reads {IMAGE_TOKEN} as an image. Remove it.", "prompt")
        processor = self._image_processor
        images: Any = processor([each.for_encoder for each in references], return_tensors="pt")
        counts = (images["image_grid_thw"].prod(1) // processor.merge_size**2).tolist()
        parts = self._template.format(self._labels(len(references)) + prompt).split(IMAGE_TOKEN)
        text = "".join(part + IMAGE_TOKEN * n for part, n in zip(parts, [*counts, 0], strict=True))
        return self._encode_text(text, **images.to(self.device))

    def _labels(self, count: int) -> str:
        return ""


class QwenImageEditPlus(QwenImageEdit):
    """From the 2509 release on: several references, which the prompt calls by number."""

    references = range(1, MAX_UPLOADS + 1)
    sizing_reference = -1

    def reference(self, image: Image.Image) -> Reference:
        areas = edit_plus.VAE_IMAGE_SIZE, edit_plus.CONDITION_IMAGE_SIZE
        return Reference(*(_with_area(image, area) for area in areas))

    def _labels(self, count: int) -> str:
        picture = f"<|vision_start|>{IMAGE_TOKEN}<|vision_end|>"
        return "".join(f"Picture {i + 1}: {picture}" for i in range(count))


def _with_area(image: Image.Image, pixels: int) -> Image.Image:
    size = edit_plus.calculate_dimensions(pixels, image.width / image.height)
    return image.resize(size, Image.Resampling.LANCZOS)
