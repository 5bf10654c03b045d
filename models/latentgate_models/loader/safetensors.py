"""Finds a network's safetensors files, and knows which tensors no result depends on."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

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
