"""Checks that a prompt with images, taken apart and batched, gives transformers' own logits.

The checkpoint's own processor and encoder read a made-up image, and a small twin of its decoder
reads the result. That also shows whether an image's tokens see each other.
"""

import copy
import re
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedConfig

from latentgate_models.contract import first_line
from latentgate_models.loader.network import quiet
from latentgate_models.text.core.cache_spec import CacheSize
from latentgate_models.text.core.sequence import Sequence
from latentgate_models.text.models.networks.base import Network
from latentgate_models.text.models.networks.check import Twin, checked_span
from latentgate_models.text.models.vision.reader import ImageReader

SIZES = (384, 96), (96, 192)  # the first is encoded: few tiles, where a processor cuts any
QUESTION = "Look at this: {} What is it?"
REPLY = [11, 12, 13]


class ImageVerdict(NamedTuple):
    refusal: str  # empty if it agrees
    bidirectional: bool = False


@torch.no_grad()
def check_images(config: PreTrainedConfig, path: str, reader: ImageReader) -> ImageVerdict:
    """`path` is the one that the check of its text picked."""
    with quiet(), torch.random.fork_rng([]):
        try:
            images = [Image.radial_gradient("L").resize(size).convert("RGB") for size in SIZES]
            if not _takes_images_apart(reader, images):
                return ImageVerdict("its processor treats an image differently beside another")
            twin = _ImageTwin(config, reader, images[0])
        except MemoryError:
            raise
        except Exception as error:  # a family may differ from the others in any way
            return ImageVerdict(f"a trial raised {type(error).__name__}: {first_line(error)}")
        if not (reason := twin.disagreement(path)):
            return ImageVerdict("")
        twin.images = replace(twin.images, bidirectional=True)
        if twin.disagreement(path):
            return ImageVerdict(f"in a trial with an image, {reason}")
        return ImageVerdict("", bidirectional=True)


def _takes_images_apart(reader: ImageReader, images: list[Image.Image]) -> bool:
    text = QUESTION.format(" and ".join([reader.processor.image_token] * len(images)))
    whole, parts = reader.run_processor(images, text), list(map(reader.process, images))
    tokens = reader.processor.tokenizer.encode(reader.expand(text, parts), add_special_tokens=False)
    ours = {"input_ids": torch.tensor([tokens]), **reader.token_inputs(tokens, parts)}
    return all(torch.equal(value, whole[name]) for name, value in ours.items())


class _ImageTwin(Twin):
    """Its first sequence is text, and its second has the image."""

    def __init__(self, config: PreTrainedConfig, reader: ImageReader, image: Image.Image) -> None:
        inputs = reader.run_processor([image], QUESTION.format(reader.processor.image_token))
        prompt, processed = inputs.pop("input_ids")[0].tolist(), reader.process(image)
        self._output = reader.encoder.encode(processed.inputs)
        self.images = reader.lay_out(prompt, [reader.with_features(processed, self._output)])
        self._inputs = {
            name: torch.cat([x, x.new_zeros(1, len(REPLY))], 1)
            if name in processed.token_types
            else x
            for name, x in inputs.items()
            if not re.match("attention_mask|pixel_values|image_patches", name)
        }
        # A twin has few tokens, so those that its config names get small ids that no text has.
        config, small = copy.deepcopy(config), dict[int, int]()
        for name, token in vars(config).items():
            if re.search("token_(id|index)$", name) and isinstance(token, int):
                setattr(config, name, small.setdefault(token, 200 + len(small)))
        tokens = [small.get(token, 8 + token % 192) for token in prompt] + REPLY
        self._tokens = [[8 + i % 192 for i in range(len(tokens))], tokens]
        super().__init__(config)

    def own_logits(self, twin: Any) -> list[Tensor]:
        real = self.images.features.values.shape[2]
        self._width = twin.get_input_embeddings().embedding_dim
        output = tree_map_only(
            Tensor,
            lambda x: x[..., : self._width].float().cpu() if x.shape[-1:] == (real,) else x,
            self._output,
        )
        arguments: Any = {}, self._inputs | {"mm_encoder_outputs": {"image": output}}
        return [
            twin(input_ids=torch.tensor([tokens]), use_cache=False, **own).logits[0]
            for tokens, own in zip(self._tokens, arguments, strict=True)
        ]

    def batched_logits(self, network: Network) -> Tensor:
        """A chunk ends before the image, in it, after it, and at each token of the reply."""
        features, length = self.images.features, len(self._tokens[0])
        narrow = replace(features, values=features.values[..., : self._width].float())
        images, blocks = replace(self.images, features=narrow), length // 16 + 1
        network.allocate(CacheSize(2 * blocks, states=2))
        sequence = Sequence(self._tokens[1], bidirectional=images.runs * images.bidirectional)
        logits = []
        for end in (
            1,
            images.runs[0].start + 1,
            length // 2,
            *range(length - len(REPLY), length + 1),
        ):
            if (start := sequence.computed) < end:
                sequence.computed = sequence.chunk_end(end - start)
                chunk = range(start, sequence.computed)
                text, shown = (
                    checked_span(network, tokens, chunk, range(i, 2 * blocks, 2), i)
                    for i, tokens in enumerate(self._tokens)
                )
                spans = [text, shown._replace(images=images)]
                logits.append(network.forward(spans, []).unflatten(0, (2, -1)).clone())
        return torch.cat(logits, 1).flatten(0, 1)
