"""One file that holds an image model or some of its components, in safetensors or GGUF.

Names and layouts are those of the model's authors, and diffusers' converters translate them. The
tensors are lazy, so a quantized weight is split and reordered while it stays packed.
"""

import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders import single_file_utils as converters
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from safetensors import SafetensorError, safe_open
from torch import Tensor

from latentgate_models.contract import LoadError, first_line
from latentgate_models.loader.checkpoint import read_tensors
from latentgate_models.loader.gguf.blocks import lazy_tensor
from latentgate_models.loader.gguf.file import GgufFile
from latentgate_models.loader.gguf.names import is_gguf
from latentgate_models.loader.lazy import LazyTensor
from latentgate_models.loader.pipeline_files import INDEX, t5_component
from latentgate_models.loader.safetensors import WEIGHTS

DENOISER, T5 = "denoiser", "t5"  # pipelines differ in their names for these two
# What comes before the tensors of each component.
SECTIONS = {
    DENOISER: r"(model\.)?diffusion_model\.",
    "vae": r"first_stage_model\.|vae\.",
    T5: r"text_encoders\.t5xxl\.transformer\.",
    "text_encoder_2": r"conditioner\.embedders\.1\.model\.|text_encoders\.clip_g\.transformer\.",
    "text_encoder": r"(cond_stage_model|conditioner\.embedders\.0|text_encoders\.\w+)"
    r"\.(transformer|model)\.",
}
# Empty tensors by which a checkpoint says how it was trained.
SCHEDULER_MARKS: dict[str, dict[str, Any]] = {
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True},
}
IGNORED = re.compile(
    r"""^(betas|alphas_cumprod(_prev)?|logvar|(sqrt|log_one|posterior)_\w+|denoiser\.sigmas)$
    | ^model_ema\. | ^(first_stage_model\.)?loss\.  # the schedule's tables; what training keeps
    | (^|\.)(position_ids|logit_scale|spiece_model|norm_final\.weight)$
    | (^|\.)(scaled_fp8|comfy_quant)$  # ComfyUI's notes of what the types show
    | ^cond_stage_model\.model\.(transformer\.resblocks\.23\.|text_projection)  # SD 2 stops short
    """,
    re.VERBOSE,
)


class SingleFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._unread: set[str] = set()  # of the tensors that were given out
        try:
            tensors = _read(path)
        except (OSError, ValueError, SafetensorError) as error:
            raise LoadError(f"{path} did not load: {first_line(error)}") from None
        self.scheduler: dict[str, Any] = {}
        for mark, settings in SCHEDULER_MARKS.items():
            if tensors.pop(mark, None) is not None:
                self.scheduler |= settings
        self._tensors = {name: each for name, each in tensors.items() if not IGNORED.search(name)}
        self._sections: dict[str, dict[str, str]] = {}  # names within each -> names in the file
        for name in self._tensors:
            found = ((s, m) for s, prefix in SECTIONS.items() if (m := re.match(prefix, name)))
            section, prefix = next(found, ("", None))
            self._sections.setdefault(section, {})[name[prefix.end() :] if prefix else name] = name
        if "" in self._sections and DENOISER in self._sections:
            raise self._unused(min(self._sections[""]))

    def components(self, folder: Path) -> set[str]:
        """Those that it holds as a whole model, by their names in the pipeline in `folder`."""
        index = json.loads((folder / INDEX).read_bytes())
        denoiser = "unet" if "unet" in index else "transformer"
        names = {"": denoiser, DENOISER: denoiser, T5: t5_component(index) or T5}
        return {names.get(section, section) for section in self._sections}

    def repository(self) -> str:
        """The one that has this model's configs and tokenizers, as diffusers judges."""
        known = any(".input_blocks." in name for name in self._tensors)  # SD 1 is also its default
        if not known and converters.infer_diffusers_model_type(self._tensors) == "v1":
            raise LoadError(
                f"{self.path} is no image model that diffusers can tell by its tensors: give its "
                "repository as --model, and this file as --component transformer=FILE"
            )
        return converters.fetch_diffusers_config(self._tensors)["pretrained_model_name_or_path"]

    def state_dict(self, section: str, empty: Any) -> dict[str, Tensor]:
        """A section, or the tensors in none, under the names of `empty`, a network on `meta`."""
        names = self._sections.get(section) or self._sections.get("")
        if not names:
            raise LoadError(f"{self.path} holds no {section}")
        self._unread |= set(names.values())
        tensors: dict[str, Tensor] = {name: self._watched(whole) for name, whole in names.items()}
        try:
            return _convert(tensors, empty)
        except (LookupError, RuntimeError, ValueError) as error:
            cause = (
                f"{error} is missing or unknown" if type(error) is KeyError else first_line(error)
            )
            raise LoadError(f"{self.path} is not a {type(empty).__name__}: {cause}") from None

    def refuse_unread(self) -> None:
        """Once every weight has been read: the converters drop what they do not know."""
        if self._unread:
            raise self._unused(min(self._unread))

    def _watched(self, name: str) -> LazyTensor:
        tensor = self._tensors[name]

        def read() -> Any:
            self._unread.discard(name)
            return tensor.read()

        return LazyTensor(tensor.shape, read, tensor.dtype, tensor.quantized)

    def _unused(self, name: str) -> LoadError:
        return LoadError(f"{self.path} has the tensor {name}, which the model does not use")


def _read(path: Path) -> dict[str, LazyTensor]:
    if is_gguf(path):
        file = GgufFile(path)
        tensors = {name: lazy_tensor(name, entry) for name, entry in file.entries.items()}
        for name, tensor in tensors.items():  # ComfyUI reshapes what is not whole blocks
            if shape := file.metadata.get(f"comfy.gguf.orig_shape.{name}"):
                tensors[name] = LazyTensor(shape, partial(tensor.reshape, shape), quantized=False)
        return tensors
    if path.suffix != WEIGHTS or not path.is_file():
        raise ValueError("it must be a .safetensors or .gguf file, and pickles are never loaded")
    with safe_open(path, "pt") as header:
        for name in header.keys():  # noqa: SIM118 (it is no mapping)
            # ComfyUI stores the block scales of NVFP4 and MXFP8 in an order of its own.
            if name.endswith("weight_scale") and "8" in header.get_slice(name).get_dtype():
                raise ValueError(f"{name} scales blocks, which is not supported: use plain FP8")
    return read_tensors(path, mapped=True)


def _convert(tensors: dict[str, Tensor], empty: Any) -> dict[str, Tensor]:
    kind = type(empty).__name__
    if kind.startswith("CLIP"):
        if "positional_embedding" in tensors:
            tensors = converters.convert_open_clip_checkpoint(empty, tensors, prefix="")
        if kind.endswith("WithProjection") and "text_projection.weight" not in tensors:
            tensors["text_projection.weight"] = torch.eye(empty.config.hidden_size)  # SD3's CLIP-L
        return tensors
    if kind not in SINGLE_FILE_LOADABLE_CLASSES:
        return tensors
    empty._fix_state_dict_keys_on_load(tensors)  # older names of a VAE's attention
    expected: Mapping[str, Tensor] = empty.state_dict()
    if expected.keys() <= tensors.keys() or tensors.keys() <= expected.keys():
        return tensors
    prefix = converters.LDM_UNET_KEY if kind == "UNet2DConditionModel" else ""
    convert: Any = SINGLE_FILE_LOADABLE_CLASSES[kind]["checkpoint_mapping_fn"]
    return convert(checkpoint={prefix + n: t for n, t in tensors.items()}, config=empty.config)
