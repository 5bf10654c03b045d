"""Writers of quantized safetensors. Each turns a weight into its tensors and what they stand for.

compressed-tensors and transformers write their own layouts. AWQ's and GPTQ's libraries need a GPU,
so their words are packed here, one integer at a time.
"""

import json
import re
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from compressed_tensors import BaseCompressor, QuantizationConfig
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.text.checkpoints import update_json

LINEAR = re.compile(r"(_proj|\.w[123])\.weight$")


def quantize(folder, layout):
    """Rewrites `folder`. Returns a copy of it with the same weights in float32."""
    write, files = layout
    plain = shutil.copytree(folder, folder.with_name(f"{folder.name}-plain"))
    packed, dense = {}, {}
    torch.manual_seed(0)
    for name, weight in load_file(folder / "model.safetensors").items():
        if LINEAR.search(name):
            parts, dense[name] = write(weight)
            packed |= {name.removesuffix("weight") + end: part for end, part in parts.items()}
        else:
            packed[name] = dense[name] = weight
    for place, tensors in (folder, packed), (plain, dense):
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, place / "model.safetensors", {"format": "pt"})
    for name, values in files.items():
        update_json(folder / name, **values)
    return plain


def declared(method, **more):
    return {"config.json": {"quantization_config": {"quant_method": method, **more}}}


def compressed(preset, format, **changes):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=format, quantization_status="compressed"
    )
    stated = json.loads(config.model_dump_json())
    return partial(_compress, scheme, format), {"config.json": {"quantization_config": stated}}


def _compress(scheme, format, weight):
    args, (columns, depth) = scheme.weights, weight.shape
    whole_row = columns if args.strategy == "tensor" else 1
    height, width = args.block_structure or (whole_row, args.group_size or depth)
    padded = pad(weight, (0, -depth % width, 0, -columns % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), args, state.get("weight_global_scale")
    )
    scale = scale.flatten() if args.strategy == "tensor" else scale
    state |= {"weight_scale": scale} | ({} if args.symmetric else {"weight_zero_point": zero})
    compressor = BaseCompressor.get_value_from_registry(format)
    parts = compressor.compress(state, scheme)
    dense = compressor.decompress(parts, scheme)["weight"]
    if "nvfp4" in format:  # the library rounds its products to bfloat16
        steps = (
            parts["weight_scale"].float().repeat_interleave(16, 1) / parts["weight_global_scale"]
        )
        exact = (2 * dense / steps).round() / 2 * steps
        torch.testing.assert_close(exact, dense.float(), rtol=2**-7, atol=0)
        dense = exact
    if scheme.input_activations and scheme.input_activations.dynamic is not True:
        parts["input_global_scale" if "nvfp4" in format else "input_scale"] = torch.tensor([0.1])
    return parts, dense.float()


def renamed(layout, files, **changes):
    """Another exporter's names for the same codes. `changes` give a new name and a conversion."""

    def write(weight):
        parts, dense = layout[0](weight)
        for old, (new, convert) in changes.items():
            parts[new] = convert(parts.pop(old))
        return parts, dense

    return write, files


def fp8_blocks(weight):
    quantizer = SimpleNamespace(
        quantization_config=SimpleNamespace(weight_block_size=(32, 32), scale_fmt="float")
    )
    made = Fp8Quantize(quantizer).convert({"m.weight": [weight]})
    parts = {name.removeprefix("m."): tensor for name, tensor in made.items()}
    return parts, Fp8Dequantize(quantizer).convert(dict(parts))["weight"]


def cast(dtype, weight):
    return {"weight": weight.to(dtype)}, weight.to(dtype).float()


def words(fields, bits, order=None):
    """Consecutive fields of the last axis in int32, the first lowest unless `order` says."""
    groups = fields.numpy().astype(np.uint32).reshape(len(fields), -1, 32 // bits)
    places = enumerate(order or range(32 // bits))
    return sum(groups[..., field] << np.uint32(bits * place) for place, field in places)


def _round(weight, bits, group_of, symmetric=False):
    """Codes [columns, depth], and scales and zero points [groups, columns]."""
    count, columns = int(group_of.max()) + 1, len(weight)
    scales = ((1 + torch.rand(count, columns)) * 0.4 / 2**bits).half()
    zeros = torch.randint(2**bits, (count, columns))
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    step, zero = scales[group_of].T.float(), zeros[group_of].T
    codes = ((weight / step).round() + zero).clamp(0, 2**bits - 1)
    return codes, scales, zeros, (codes - zero) * step


def _int32(array):
    return torch.from_numpy(array.astype(np.uint32).view(np.int32))


def awq(weight):
    codes, scales, zeros, dense = _round(weight, 4, torch.arange(weight.shape[1]) // 32)
    qweight, qzeros = (_int32(words(x, 4, [0, 2, 4, 6, 1, 3, 5, 7])) for x in (codes.T, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, dense


def gptq(bits=4, group_size=32, desc_act=False, sym=False, checkpoint_format="gptq"):
    def write(weight):
        depth = weight.shape[1]
        places = torch.randperm(depth) if desc_act else torch.arange(depth)
        group_of = places // (group_size if group_size > 0 else depth)
        codes, scales, zeros, dense = _round(weight, bits, group_of, sym)
        qzeros = words(zeros, bits)
        if checkpoint_format == "gptq":
            qzeros -= words(torch.ones_like(zeros), bits)
        parts = {"qweight": _int32(words(codes, bits)).T, "qzeros": _int32(qzeros)}
        return parts | {"scales": scales, "g_idx": group_of.int()}, dense

    stated = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    return write, declared("gptq", checkpoint_format=checkpoint_format, **stated)


def modelopt(algorithm):
    return {"hf_quant_config.json": {"quantization": {"quant_algo": algorithm}}}


FP8 = compressed("FP8", "float-quantized")
FP8_BLOCK = compressed("FP8_BLOCK", "float-quantized", block_structure=[48, 48])  # none divides
NVFP4 = compressed("NVFP4", "nvfp4-pack-quantized")
LAYOUTS = {
    "fp8 by tensor": renamed(
        FP8,
        declared("fp8", activation_scheme="static"),
        weight_scale=("weight_scale", torch.squeeze),
    ),
    "fp8 by block": (fp8_blocks, declared("fp8", weight_block_size=[32, 32])),
    "fp8 as ComfyUI": renamed(FP8, {}, weight_scale=("scale_weight", torch.squeeze)),
    "fp8 with no scale": (partial(cast, torch.float8_e4m3fn), {}),
    "modelopt fp8": (FP8[0], declared("modelopt", quant_algo="FP8")),
    "modelopt fp8 in its own file": (FP8[0], modelopt("FP8")),
    "modelopt nvfp4": renamed(
        NVFP4,
        modelopt("NVFP4"),
        weight_packed=("weight", torch.clone),
        weight_global_scale=("weight_scale_2", lambda scale: 1 / scale[0]),
        input_global_scale=("input_scale", torch.clone),
    ),
    "compressed fp8 by tensor": FP8,
    "compressed fp8 by channel": compressed("FP8_DYNAMIC", "float-quantized"),
    "compressed fp8 by block": FP8_BLOCK,
    "compressed w8a8": compressed("W8A8", "int-quantized"),
    "compressed w8a8 with zeros": compressed("W8A8", "int-quantized", symmetric=False),
    "compressed w8a16": compressed("W8A16", "pack-quantized", group_size=None, strategy="channel"),
    "compressed w4a16": compressed("W4A16", "pack-quantized", group_size=32),
    "compressed w4a16 with zeros": compressed("W4A16_ASYM", "pack-quantized", group_size=32),
    "compressed w2a16": compressed("W2A16", "pack-quantized", group_size=32),
    "compressed nvfp4": NVFP4,
    "compressed mxfp4": compressed("MXFP4A16", "mxfp4-pack-quantized"),
    "compressed mxfp8": compressed("MXFP8A16", "mxfp8-quantized"),
    "awq": (awq, declared("awq", bits=4, group_size=32, version="gemm", zero_point=True)),
    "awq in its own file": (awq, {"quant_config.json": {"w_bit": 4, "version": "GEMM"}}),
    "gptq": gptq(sym=True),
    "gptq desc_act": gptq(desc_act=True),
    "gptq v2, 8 bits by channel": gptq(8, -1, checkpoint_format="gptq_v2"),
    "gptq with a short last group": gptq(2, 48, desc_act=True),
}
