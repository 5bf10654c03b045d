"""Quantized safetensors give the weights and the text that their own libraries do, or a refusal."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from latentgate_models.loader.checkpoint import read_tensors
from latentgate_models.loader.lazy import LazyTensor, say_widened, stored
from latentgate_models.ops.formats import Quantized, dequantize
from tests.loader.quantized import LAYOUTS, LINEAR, cast, declared, quantize
from tests.loader.serving import SIZES, refusal, serves_as
from tests.text.checkpoints import save_random, update_json, update_tensors
from tests.text.families import DEEPSEEK, DELTA_RULE, SHARED_EXPERT, SPARSE

WHOLE_BLOCKS = {
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "v_head_dim": 16,
    "moe_intermediate_size": 32,
}
FAMILIES = {
    "qwen2": {},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "olmo2": {},
    "qwen2_moe": {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "deepseek_v3": DEEPSEEK | WHOLE_BLOCKS,
    "deepseek_v32": SPARSE | WHOLE_BLOCKS,
    "qwen3_5_moe_text": DELTA_RULE
    | SHARED_EXPERT
    | {
        "num_hidden_layers": 3,
        "linear_value_head_dim": 16,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "sliding_window": 8},
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("originals")


@pytest.fixture
def saved(originals, tmp_path):
    def copy(family):
        if not (originals / family).exists():
            save_random(originals / family, family, **SIZES | FAMILIES[family])
        return shutil.copytree(originals / family, tmp_path / "m")

    return copy


@pytest.mark.parametrize("layout", LAYOUTS)
def test_unpacked_weights_equal_the_exporter_s(saved, layout):
    folder = saved("qwen2")
    expected = load_file(quantize(folder, LAYOUTS[layout]) / "model.safetensors")
    tensors = read_tensors(folder)
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        weight = stored(tensor)
        assert isinstance(weight, Quantized) == bool(LINEAR.search(name))
        assert tensor.shape == weight.shape
        rounding = 3e-7 if "nvfp4" in layout else 0  # by an inverse, in place of a division
        torch.testing.assert_close(dequantize(weight), expected[name], rtol=rounding, atol=0)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen2", "modelopt fp8 in its own file"),
        ("qwen2", "gptq desc_act"),
        ("qwen3_moe", "awq"),
        ("qwen3_moe", "gptq desc_act"),
        ("qwen3_moe", "compressed nvfp4"),
        ("olmo2", "fp8 by block"),
        ("olmo2", "compressed w4a16"),
        ("qwen2_moe", "fp8 by block"),
        ("qwen2_moe", "gptq desc_act"),
        ("deepseek_v3", "compressed w4a16"),
        ("deepseek_v32", "compressed fp8 by block"),
        ("qwen3_5_moe_text", "compressed nvfp4"),
    ],
)
def test_text_is_that_of_the_unpacked_weights(saved, family, layout):
    folder = saved(family)
    packed = serves_as(folder, quantize(folder, LAYOUTS[layout]))
    assert len(packed) >= 4 * SIZES["num_hidden_layers"]
    assert any(len(shape) == 3 for shape in packed) == ("moe_intermediate_size" in FAMILIES[family])


def test_gpt_oss_in_mxfp4(saved):
    folder = saved("gpt_oss")
    plain = shutil.copytree(folder, folder.with_name("plain"))
    tensors, dense = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, depth, columns = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, columns, depth // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        dense[name] = convert_moe_packed_tensors(blocks, scales).float()
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    update_json(folder / "config.json", **declared("mxfp4")["config.json"])
    update_tensors(plain, dense)
    read = read_tensors(folder)
    assert all(torch.equal(stored(read[name].mT).dequantize(), w.mT) for name, w in dense.items())
    assert sum(len(shape) == 3 for shape in serves_as(folder, plain)) == len(dense)


def test_another_type_is_widened_with_a_line(saved, caplog):
    say_widened.cache_clear()
    folder = saved("qwen2")
    assert not serves_as(folder, quantize(folder, (partial(cast, torch.float8_e5m2), {})))
    assert caplog.text.count("widening the weights in torch.float8_e5m2") == 1


@pytest.mark.parametrize("family", ["qwen2", "olmo2"])
def test_only_a_bias_of_zeros_may_go_unused(saved, family):
    folder, name = saved(family), "model.layers.0.mlp.up_proj.bias"
    plain = quantize(folder, LAYOUTS["gptq"])
    update_tensors(
        folder, {name: torch.zeros(96), "model.layers.0.self_attn.k_scale": torch.ones(1)}
    )
    serves_as(folder, plain)
    update_tensors(folder, {name: torch.ones(96)})
    assert name in refusal(folder)


ROTATION = {"config_groups": {"r": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("named", "stated"),
    [
        ("bitsandbytes", {"quant_method": "bitsandbytes", "load_in_4bit": True}),
        ("quant_method unstated", {"group_size": 64, "bits": 4}),  # MLX
        ("version gemv", {"quant_method": "awq", "version": "GEMV"}),
        ("bits 3", {"quant_method": "gptq", "bits": 3}),
        ("marlin", {"quant_method": "gptq", "bits": 4, "is_marlin_format": True}),
        ("W4A8_AWQ", {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}),
        ("marlin-24", {"quant_method": "compressed-tensors", "format": "marlin-24"}),
        (
            "transform at input",
            {"quant_method": "compressed-tensors", "transform_config": ROTATION},
        ),
    ],
)
def test_other_methods_are_refused_by_name(saved, named, stated):
    folder = saved("qwen2")
    update_json(folder / "config.json", quantization_config=stated)
    assert named in refusal(folder)


@pytest.mark.parametrize(
    ("layout", "part", "tensor", "named"),
    [
        ("fp8 by block", "weight_scale_inv", None, "weight_scale is missing"),
        ("fp8 by block", "weight_scale_inv", torch.ones(5, 2), "does not fit"),
        ("fp8 by block", "weight", torch.ones(96, 32, dtype=torch.int8), "in no layout"),
        ("modelopt nvfp4", "pre_quant_scale", torch.ones(64), "pre_quant_scale"),
        ("compressed w8a8", "weight", torch.ones(96, 64), "weight_scale"),
        ("awq", "qzeros", torch.ones(1, 12, dtype=torch.int32), "does not fit"),
        ("awq", "weight", torch.ones(96, 64), "both quantized and plain"),
        ("gptq", "g_idx", torch.zeros(64, dtype=torch.int32), "does not fit"),
    ],
)
def test_parts_that_do_not_go_together_are_refused(saved, layout, part, tensor, named):
    folder = saved("qwen2")
    quantize(folder, LAYOUTS[layout])
    update_tensors(folder, {f"model.layers.1.mlp.up_proj.{part}": tensor})
    assert named in refusal(folder)


@pytest.mark.parametrize(
    ("operation", "stays"),
    [
        (lambda a, b: torch.cat([a, b]).bfloat16().float(), True),
        (lambda a, b: torch.stack([a, b])[:, ::2], True),
        (lambda a, b: torch.stack([a.T, b.T]).permute(0, 2, 1)[1].contiguous(), True),
        (lambda a, b: torch.cat([a.T, b.T], 1).T.chunk(3)[2], True),
        (lambda a, b: torch.nn.Parameter(a[torch.tensor([3, 0, -1])]), True),
        (lambda a, b: a.T, False),
        (lambda a, b: torch.cat([a, b], 1), False),
        (lambda a, b: a[:, 3:40] + b[2, 5], False),
    ],
)
def test_a_lazy_tensor_behaves_as_its_unpacked_weight(operation, stays):
    torch.manual_seed(0)
    codes = torch.randint(16, (2, 6, 64), dtype=torch.uint8)
    weights = [Quantized("int4", each, 32, 2.0 ** torch.randint(4, (6, 2)), 8) for each in codes]
    result = stored(operation(*(LazyTensor(w.shape, partial(lambda w: w, w)) for w in weights)))
    assert isinstance(result, Quantized) == stays
    assert torch.equal(dequantize(result), operation(*map(dequantize, weights)))
