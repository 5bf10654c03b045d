"""Finds and reads a network's safetensors files, and refuses tensors that nothing uses."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open

from latentgate_models.contract import LoadError

if TYPE_CHECKING:  # finding and downloading a checkpoint needs no torch
    from torch import Tensor

WEIGHTS = ".safetensors"

# Tensors that real checkpoints carry, and that no text depends on.
TEXT_IGNORED = re.compile(
    r"""(^|\.)(
        rotary_emb\.inv_freq$ | (attn|attention)\.(masked_bias|bias|causal_mask)$  # constants
        | (pooler|seq_relationship|sop_classifier|mtp)\.  # heads for other tasks
        | (vision_model|vision_tower|visual|audio_tower|multi_modal_projector)\.  # other inputs
    )""",
    re.VERBOSE,
)
# Tensors that exports keep and no pipeline reads: the heads of a text encoder whose hidden states
# are used, and the caption that PixArt was trained with in place of a dropped one.
IMAGE_IGNORED = re.compile(
    r"^((lm_head|text_projection)\.weight|logit_scale|caption_projection\.y_embedding)$"
)


def weight_files(folder: Path) -> list[Path]:
    """The files of a network's weights, chosen as transformers and diffusers choose them."""
    for stem in "model", "diffusion_pytorch_model":
        if (whole := folder / f"{stem}{WEIGHTS}").exists():
            return [whole]
        if (index := folder / f"{stem}{WEIGHTS}.index.json").exists():
            shards = json.loads(index.read_bytes())["weight_map"].values()
            return [folder / name for name in sorted(set(shards))]
    return []


def unused_tensors(names: Iterable[str], ignored: re.Pattern[str]) -> list[str]:
    """Of the tensors that no layer took, those that could change a result."""
    return sorted(name for name in names if not ignored.search(name))


def refuse_unused(folder: Path, names: Iterable[str]) -> None:
    """`names` are a text checkpoint's tensors that no layer took."""
    if unused := unused_tensors(names, TEXT_IGNORED):
        more = f" and {len(unused) - 1} more" if unused[1:] else ""
        raise LoadError(f"{folder} has the tensor {unused[0]}{more}, which the model does not use")


class TensorReader:
    """A network's tensors by name, across its shards. It notes which were never read."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Path] = {}
        for path in weight_files(folder):
            with safe_open(path, "pt") as file:
                self._files |= dict.fromkeys(file.keys(), path)
        self.unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str) -> "Tensor":
        self.unread.discard(name)
        # Opened each time, so that the file's pages leave this process with the tensor.
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name)
