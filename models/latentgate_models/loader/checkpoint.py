"""The one reader of checkpoints: a folder in transformers' layout, or a GGUF file.

Whatever the layout, weights come under transformers' names, dense or in one of `ops.formats`.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from latentgate_models.contract import LoadError, first_line
from latentgate_models.loader.gguf import config as gguf_config
from latentgate_models.loader.gguf import tensors as gguf_tensors
from latentgate_models.loader.gguf import tokenizer as gguf_tokenizer
from latentgate_models.loader.gguf.file import GgufFile
from latentgate_models.loader.gguf.names import is_gguf
from latentgate_models.loader.layouts import convert_layouts
from latentgate_models.loader.lazy import LazyTensor
from latentgate_models.loader.quantization import KEYS, Quantization, read_quantization
from latentgate_models.loader.safetensors import TEXT_IGNORED, unused_tensors, weight_files

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


@contextmanager
def loading(path: Path) -> Iterator[None]:
    """What a damaged or unknown checkpoint raises within becomes a `LoadError` of one line."""
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError, SafetensorError) as error:
        raise LoadError(f"{path} did not load: {first_line(error)}") from None


def require_weights(path: Path) -> None:
    if not (is_gguf(path) or weight_files(path)):
        raise LoadError(f"{path} has no model.safetensors, and pickles are never loaded")


def read_config(path: Path) -> PreTrainedConfig:
    """It states no quantization, so that transformers' quantizers never run."""
    if is_gguf(path):
        return gguf_config.read_config(GgufFile(path))
    read_quantization(path)  # refuses what would be misread
    config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    for each in config, *(getattr(config, name, None) for name in config.sub_configs):
        for key in KEYS if each is not None else ():
            vars(each).pop(key, None)
    return config


def read_generation_config(path: Path) -> dict[str, Any]:
    if is_gguf(path):
        return gguf_tokenizer.read_generation_config(GgufFile(path))
    file = path / "generation_config.json"
    return json.loads(file.read_bytes()) if file.exists() else {}


def read_tokenizer(path: Path) -> Any:
    if is_gguf(path):
        return gguf_tokenizer.read_tokenizer(GgufFile(path))
    tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # transformers made one up
        raise LoadError(f"{path} has no tokenizer files")
    # A processor's template, which knows images where the tokenizer's own may not.
    if (file := path / "chat_template.json").exists():
        tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    return tokenizer


def read_tensors(path: Path, mapped: bool = False) -> dict[str, LazyTensor]:
    """`path` may also be one safetensors file. See `read_safetensors` for `mapped`."""
    if is_gguf(path):
        return gguf_tensors.read_tensors(GgufFile(path))
    if path.is_file():
        return read_safetensors([path], Quantization(), mapped)
    return read_safetensors(weight_files(path), read_quantization(path), mapped)


def read_safetensors(
    files: Iterable[Path], quantization: Quantization, mapped: bool = False
) -> dict[str, LazyTensor]:
    """`mapped` is for a caller that holds all dense tensors at once: they stay in the file's pages.

    Otherwise each is copied as it is read, and leaves memory with its last use.
    """
    tensors = {}
    for path in files:
        file = safe_open(
            path, "pt", backend="mmap" if mapped and not quantization.method else "pread"
        )
        for name in file.keys():  # noqa: SIM118 (it is no mapping)
            header = file.get_slice(name)
            if not (dtype := DTYPES.get(header.get_dtype())):
                raise ValueError(f"{name} is {header.get_dtype()}, which is not supported")
            read = partial(file.get_tensor, name)
            tensors[name] = LazyTensor(header.get_shape(), read, dtype, quantized=False)
    return convert_layouts(tensors, quantization)


def refuse_unused(path: Path, names: Iterable[str], tensors: Mapping[str, LazyTensor]) -> None:
    """`names` are those of a text checkpoint's `tensors` that no layer took."""

    def adds_nothing(name: str) -> bool:  # AutoGPTQ gave a bias of zeros to layers that had none
        return name.endswith(".bias") and name in tensors and not tensors[name].any()

    if unused := [name for name in unused_tensors(names, TEXT_IGNORED) if not adds_nothing(name)]:
        more = f" and {len(unused) - 1} more" if unused[1:] else ""
        raise LoadError(f"{path} has the tensor {unused[0]}{more}, which the model does not use")


def mismatch(path: Path, name: str, stored: Iterable[int], wanted: Iterable[int]) -> LoadError:
    return LoadError(f"{path} has {name} as {list(stored)}; its config says {list(wanted)}")
