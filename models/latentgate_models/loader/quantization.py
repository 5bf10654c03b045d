"""Recognizes quantized checkpoints, whose weights would be garbage if read as they are stored."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open

from latentgate_models.contract import LoadError
from latentgate_models.loader.safetensors import weight_files

KEYS = "quantization_config", "compression_config", "quantization"
FILES = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
METHODS = "quant_method", "quant_algo", "format"
FLOATS = "F64", "F32", "F16", "BF16"
FP8 = "F8_E4M3", "F8_E5M2"


def refuse_quantized(folder: Path, *, plain_fp8: bool = False) -> None:
    """`folder` holds one network: its configs, and its weights if they have been downloaded.

    `plain_fp8` is for a caller that widens unscaled FP8 weights, and refuses scales itself.
    """
    for evidence in _evidence(folder, FLOATS + FP8 if plain_fp8 else FLOATS):
        raise LoadError(
            f"{folder} is quantized ({evidence}), which is not supported: "
            "use the model's unquantized checkpoint"
        )


def _evidence(folder: Path, readable: tuple[str, ...]) -> Iterator[str]:
    if (config := folder / "config.json").exists():
        yield from _declared(json.loads(config.read_bytes()))
    for path in filter(Path.exists, (folder / name for name in FILES)):
        stated = json.loads(path.read_bytes())
        yield _describe(path.name, stated.get("quantization", stated))
    for path in filter(Path.exists, weight_files(folder)):
        with safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118 (it is no mapping)
                dtype = file.get_slice(name).get_dtype()
                # Other integer tensors are positions and masks.
                if dtype not in readable and (dtype.startswith("F") or name.endswith("weight")):
                    yield f"{name} is {dtype}"


def _declared(config: dict[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        if key in KEYS and value:
            yield _describe(key, value)
        elif isinstance(value, dict) and key.endswith("_config"):
            yield from _declared(value)


def _describe(source: str, stated: Any) -> str:
    methods = [str(stated[key]) for key in METHODS if isinstance(stated, dict) and stated.get(key)]
    return f"{source}: {', '.join(methods)}" if methods else source
