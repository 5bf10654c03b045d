"""Templated captions, and a tokenizer with one token for each word."""

import random
from dataclasses import dataclass

import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from latentgate_models.training.data import COLOURS, GARMENTS

LENGTH = 16  # tokens, the end mark included
END, UNKNOWN = "<|endoftext|>", "<|unknown|>"
UNSAID = -1
SYNONYMS = {
    "t-shirt": ("tshirt", "t shirt", "tee", "top", "t-shirts"),
    "trousers": ("trouser", "pants", "jeans"),
    "pullover": ("sweater", "jumper", "pullovers"),
    "dress": ("gown", "dresses"),
    "coat": ("jacket", "coats"),
    "sandal": ("sandals",),
    "shirt": ("blouse", "shirts"),
    "sneaker": ("sneakers", "trainer", "shoe", "shoes"),
    "bag": ("handbag", "purse", "bags"),
    "ankle boot": ("boot", "boots", "ankle boots"),
}
TEMPLATES = (
    *("a {colour} {garment}",) * 4,
    "{colour} {garment}",
    "an {colour} {garment}",
    "a photo of a {colour} {garment}",
    "a picture of the {colour} {garment}",
    "a pair of {colour} {garment}",
    "a {garment} in {colour}",
    "{garment} {colour}",
    "a {colour} {garment} on a black background",
)


@dataclass(frozen=True)
class Captions:
    ids: Tensor  # [batch, LENGTH]
    colours: Tensor  # [batch], UNSAID where the caption names none
    garments: Tensor  # [batch], likewise


def build_tokenizer() -> PreTrainedTokenizerFast:
    """Any other word becomes one `UNKNOWN`, which the model learns to pass over."""
    texts = [template.format(colour="", garment="") for template in TEMPLATES]
    texts += [*COLOURS, *GARMENTS, *(name for names in SYNONYMS.values() for name in names)]
    words = [END, UNKNOWN, *sorted(set(" ".join(texts).split()))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, UNKNOWN))
    core.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"\bt-shirts?\b|\w+"), "removed", invert=True)
    core.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=[(END, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        model_max_length=LENGTH,
        eos_token=END,
        pad_token=END,
        unk_token=UNKNOWN,
    )


def describe(
    tokenizer: PreTrainedTokenizerFast, colours: Tensor, garments: Tensor, dropout: float = 0.0
) -> Captions:
    """A caption for each picture. A share `dropout` are empty; a few name just one of the two."""
    draw = torch.rand(len(colours))
    empty = torch.rand(len(colours)) < dropout
    colours = colours.masked_fill(empty | (draw < 0.1), UNSAID)
    garments = garments.masked_fill(empty | (draw > 0.95), UNSAID)
    texts = list(map(_caption, colours.tolist(), garments.tolist()))
    ids = tokenizer(texts, padding="max_length", return_tensors="pt").input_ids
    return Captions(ids, colours, garments)


def _caption(colour: int, garment: int) -> str:
    if colour == garment == UNSAID:
        return ""
    name = UNKNOWN if garment == UNSAID else GARMENTS[garment]
    if name in SYNONYMS and random.random() < 0.4:
        name = random.choice(SYNONYMS[name])
    hue = "" if colour == UNSAID else list(COLOURS)[colour]
    parts = [part.format(colour=hue, garment=name) for part in random.choice(TEMPLATES).split()]
    if random.random() < 0.4:
        room = LENGTH - 1 - len(" ".join(parts).split())
        for _ in range(random.randint(1, room)):
            parts.insert(random.randint(0, len(parts)), UNKNOWN)
    return " ".join(parts)
