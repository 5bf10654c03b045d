"""What a checkpoint's configs say of its quantization. It is known before any weights are."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from latentgate_models.contract import LoadError
from latentgate_models.loader.safetensors import weight_files

KEYS = "quantization_config", "compression_config", "quantization"
# Older exports state it in a file of their own, whose name tells the method.
FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
METHODS = "fp8 fbgemm_fp8 modelopt compressed-tensors awq gptq mxfp4".split()
MODELOPT = "FP8 FP8_PER_CHANNEL_PER_TOKEN FP8_PB_WO MXFP8 NVFP4 W4A16_NVFP4 MIXED_PRECISION".split()
COMPRESSED_TENSORS = """dense int-quantized float-quantized naive-quantized pack-quantized
    nvfp4-pack-quantized mxfp4-pack-quantized mxfp8-quantized mixed-precision""".split()
PACKED_BITS = 2, 4, 8  # others cross words, and each release lays them out in its own way
FUSED_TRANSFORMS = "weight_input", "weight_output"  # others rotate activations as the model runs


@dataclass(frozen=True)
class Quantization:
    """What the tensors' names, types and shapes leave open."""

    method: str = ""  # empty if no config states one
    block_columns: frozenset[int] = frozenset()  # the sizes of what shares a scale
    block_depths: frozenset[int] = frozenset()
    zeros_less_one: bool = False  # GPTQ's first format stores each zero point less one


def read_quantization(folder: Path) -> Quantization:
    """Refuses a method or an option whose weights would be misread."""
    source, stated = next(_statements(folder), ("", {}))
    if not source:
        return Quantization()
    method = str(stated.get("quant_method") or "").lower()
    schemes = [each for each in _listed(stated.get("config_groups")) if isinstance(each, dict)]
    for key, value, known in _choices(method, stated, schemes):
        if value not in known:
            raise LoadError(
                f"{folder} is quantized with {key} {value or 'unstated'} (in {source}), which is "
                f"not supported; these are: {', '.join(map(str, known))}"
            )
    weights = [stated, *(scheme.get("weights") or {} for scheme in schemes)]
    blocks = [w.get("weight_block_size") or w.get("block_structure") for w in weights]
    groups = [w.get("group_size") or w.get("q_group_size") for w in weights]
    return Quantization(
        method,
        frozenset(block[0] for block in blocks if block),
        frozenset(n for n in [*groups, *(b[1] for b in blocks if b)] if n and n > 0),
        method == "gptq" and _gptq_format(stated) == "gptq",
    )


def refuse_quantized(folder: Path) -> None:
    """For a network that its own library reads. That widens plain FP8, and nothing else."""
    evidence = [f"{source}: {stated.get('quant_method')}" for source, stated in _statements(folder)]
    for path in filter(Path.exists, weight_files(folder)):
        with safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118 (it is no mapping)
                dtype = file.get_slice(name).get_dtype()
                readable = dtype in ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
                # Other integer tensors are positions and masks.
                if not readable and (dtype.startswith("F") or name.endswith("weight")):
                    evidence.append(f"{name} is {dtype}")
    if evidence:
        raise LoadError(
            f"{folder} is quantized ({evidence[0]}), which is not supported: "
            "use the model's unquantized checkpoint"
        )


def _statements(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    if (config := folder / "config.json").exists():
        yield from _in_config(json.loads(config.read_bytes()))
    for name, method in FILES.items():
        if (path := folder / name).exists():
            stated = json.loads(path.read_bytes())
            yield name, {"quant_method": method} | stated.get("quantization", stated)


def _in_config(config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in config.items():
        if key in KEYS and value:
            stated = value if isinstance(value, dict) else {"quant_method": value}
            stated = stated | stated.get("quantization", {})
            yield key, ({"quant_method": "modelopt"} if "quant_algo" in stated else {}) | stated
        elif isinstance(value, dict) and key.endswith("_config"):
            yield from _in_config(value)


def _choices(
    method: str, stated: dict[str, Any], schemes: list[dict[str, Any]]
) -> Iterator[tuple[str, Any, Any]]:
    """Each setting that decides how bytes are read, its value, and the values that we read."""
    yield "quant_method", method, METHODS
    if method == "modelopt":
        for layer in stated, *_listed(stated.get("quantized_layers")):
            yield "quant_algo", layer.get("quant_algo"), MODELOPT
    elif method == "awq":
        yield "bits", stated.get("bits", stated.get("w_bit", 4)), [4]
        for key in "version", "format", "checkpoint_format":
            yield key, str(stated.get(key) or "gemm").lower(), ["gemm"]
    elif method == "gptq":
        yield "bits", stated.get("bits"), PACKED_BITS
        yield "checkpoint_format", _gptq_format(stated), ["gptq", "gptq_v2"]
        yield "pack_dtype", stated.get("pack_dtype", "int32"), ["int32"]
        yield "rotation", stated.get("rotation") or "none", ["none"]
    elif method == "compressed-tensors":
        for each in stated, *schemes:
            yield "format", each.get("format") or "dense", COMPRESSED_TENSORS
        for scheme in schemes:
            yield "num_bits", (scheme.get("weights") or {}).get("num_bits", 8), PACKED_BITS
        sparsity = stated.get("sparsity_config") or {}
        yield "the sparsity format", sparsity.get("format", "dense"), ["dense"]
        for transform in _listed((stated.get("transform_config") or {}).get("config_groups")):
            for applied in transform.get("apply", []):
                yield "a transform at", applied.get("location"), FUSED_TRANSFORMS


def _gptq_format(stated: dict[str, Any]) -> str:
    if stated.get("is_marlin_format"):
        return "marlin"
    return str(stated.get("checkpoint_format") or stated.get("format") or "gptq").lower()


def _listed(by_name: dict[str, Any] | None) -> list[Any]:
    return list((by_name or {}).values())
