"""A prompt's encoded images, and the arguments that give a network a step's part of them.

This is how transformers chunks a prefill itself: `mm_encoder_outputs` holds one row for each image
token of the chunk, and positions and token types are cut from those of the whole prompt.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from latentgate_models.ops import Span


@dataclass(frozen=True)
class ImageFeatures:
    # [1 + layers, image tokens, width]: embeddings, then what DeepStack adds after each layer
    values: Tensor
    output_class: type
    listed: bool  # the network expects a list with a tensor for each image

    @classmethod
    def of(cls, output: Any) -> Self:
        """From the result of a network's `get_image_features`."""
        layers = output.pooler_output, *(output.get("deepstack_features") or ())
        values = [torch.cat([x.reshape(-1, x.shape[-1]) for x in layer]) for layer in layers]
        return cls(torch.stack(values).cpu(), type(output), not isinstance(layers[0], Tensor))

    def output(self) -> Any:
        first, *others = ([layer] if self.listed else layer[None] for layer in self.values)
        deepstack = {"deepstack_features": others} if others else {}
        return self.output_class(pooler_output=first, **deepstack)


@dataclass(frozen=True)
class PromptImages:
    """What `Span.images` holds."""

    features: ImageFeatures  # of all its images, end to end
    places: Tensor  # [image tokens], where each is in the prompt
    runs: list[range]  # the same, as consecutive tokens
    bidirectional: bool  # in some layers, a run's tokens all see each other
    token_types: dict[str, Tensor]  # [prompt], by the name of the network's argument
    positions: Tensor | None  # [axes, prompt], where they are not 0, 1, 2 ..., as with M-RoPE


def has_image_tokens(span: Span) -> bool:
    end = span.start + len(span.tokens)
    return bool(span.images) and any(
        r.start < end and span.start < r.stop for r in span.images.runs
    )


def rotary_positions(spans: Sequence[Span]) -> Tensor | None:
    """[axes, rows], unless all tokens go by their places. A reply counts on from its prompt."""
    tables = [span.images and span.images.positions for span in spans]
    if not (axes := max((len(table) for table in tables if table is not None), default=0)):
        return None
    parts = []
    for span, table in zip(spans, tables, strict=True):
        places = torch.arange(span.start, span.start + len(span.tokens))
        if table is not None:
            within = places.clamp(max=table.shape[1] - 1)
            places = table[:, within] + places - within
        parts.append(places.expand(axes, -1))
    return torch.cat(parts, 1)


def token_types(spans: Sequence[Span], device: torch.device) -> dict[str, Tensor]:
    """Each [1, rows]. Text is of type 0."""
    types: dict[str, Tensor] = {}
    rows, first = sum(len(span.tokens) for span in spans), 0
    for span in spans:
        for name, values in span.images.token_types.items() if span.images else ():
            own = values[span.start : span.start + len(span.tokens)]
            types.setdefault(name, values.new_zeros(rows))[first : first + len(own)] = own
        first += len(span.tokens)
    return {name: values[None].to(device) for name, values in types.items()}


def encoder_outputs(
    spans: Sequence[Span], image_token: int, embed: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """The argument for spans of which some have image tokens.

    A network finds those by their id, which a reply or a prompt of ids may hold too. Such a token
    gets its own embedding, as it does in a step without images.
    """
    features: ImageFeatures = next(span.images.features for span in spans if span.images)
    stray = embed(torch.tensor([[image_token]]))[0]
    rows = []
    for span in spans:
        count = span.tokens.count(image_token)
        if span.images:
            bounds = torch.tensor([span.start, span.start + len(span.tokens)])
            first, end = torch.searchsorted(span.images.places, bounds).tolist()
            rows.append(span.images.features.values[:, first:end].to(stray))
            count -= end - first
        rows.append(stray.new_zeros(len(features.values), count, stray.shape[1]))
        rows[-1][0] = stray
    return {"mm_encoder_outputs": {"image": replace(features, values=torch.cat(rows, 1)).output()}}


def horizons(spans: Sequence[Span]) -> Tensor | None:
    """[rows], the last position that each sees in a bidirectional layer, if any sees ahead."""
    if not any(span.images.bidirectional for span in spans if span.images):
        return None
    parts = []
    for span in spans:
        last = torch.arange(span.start, span.start + len(span.tokens), dtype=torch.int32)
        for run in span.images.runs if span.images else ():
            last[max(run.start - span.start, 0) : max(run.stop - span.start, 0)] = run.stop - 1
        parts.append(last)
    return torch.cat(parts)
