"""Checkpoints as people have them: single files, FP8 and GGUF components, and fp16 variants."""

import shutil

import diffusers as d
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

from latentgate.settings import EngineSettings
from latentgate.worker.engines import load_engine
from latentgate_models.contract import LoadError
from latentgate_models.image import linears
from latentgate_models.image.load import check_image_configs, load_image_engine
from latentgate_models.ops.cpu.quantized.packing import QuantizedPanels
from latentgate_models.ops.cpu.vector import HAS_BF16
from tests.image import checkpoints, originals
from tests.image.drawing import distance, draw
from tests.image.test_lora import ours, sized, trained

FP8_LEVELS = 8 if HAS_BF16 else 2  # of 255: where they can, FP8 weights round rows to bfloat16


def configs_of(folder, copy):
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors"))


def start(model, **settings):
    return load_engine(str(model), EngineSettings(device="cpu", **settings))


@pytest.mark.parametrize("name", ["sd1.5", "sdxl", "sd3.5"])
def test_a_single_file_draws_as_its_pipeline(family, tmp_path, name):
    folder, pipeline, _ = family(name)
    file = configs_of(folder, tmp_path / "copy") / "tuned.safetensors"
    save_file(originals.whole_checkpoint(pipeline), file)
    assert distance(ours(start(file)), sized(pipeline)) <= 1


def test_a_file_that_is_marked_for_v_prediction_is_sampled_so(family, tmp_path):
    folder, pipeline, _ = family("sdxl")
    file = configs_of(folder, tmp_path / "copy") / "tuned.safetensors"
    marks = {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)}
    save_file(originals.whole_checkpoint(pipeline) | marks, file)
    scheduler = type(pipeline.scheduler).from_config(
        pipeline.scheduler.config, prediction_type="v_prediction", rescale_betas_zero_snr=True
    )
    expected = sized(type(pipeline)(**pipeline.components | {"scheduler": scheduler}))
    assert distance(ours(start(file)), expected) <= 1 < distance(sized(pipeline), expected)


def quantized(tmp_path, weights, kind):
    """The file, and a plain one with the values that it stands for."""
    if isinstance(kind, Type):
        values = originals.write_gguf(file := tmp_path / "small.gguf", weights, kind)
    else:
        tensors, values = originals.to_fp8(weights, scaled=kind == "scaled")
        file = tmp_path / "small.safetensors"
        save_file(originals.prefixed("model.diffusion_model.", tensors), file)
    save_file(values, tmp_path / "values.safetensors")
    return file, tmp_path / "values.safetensors"


def with_transformer(saved, file):
    pipeline = saved.pipeline
    network = type(pipeline.transformer).from_single_file(
        file, config=str(saved.folder), subfolder="transformer"
    )
    changed = d.DiffusionPipeline.from_pretrained(saved.folder, transformer=network)
    changed.set_progress_bar_config(disable=True)
    return changed


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("klein", "cast"),
        ("klein", Type.Q4_0),
        ("sd3.5", "scaled"),
        ("sd3.5", Type.Q8_0),
        ("z-image", "scaled"),
        ("qwen-image", Type.Q8_0),
    ],
)
def test_a_quantized_transformer_stays_packed(family, tmp_path, monkeypatch, name, kind):
    saved, packed = family(name), []
    file, values = quantized(tmp_path, originals.original(saved.pipeline.transformer), kind)
    real = linears.stored
    monkeypatch.setattr(linears, "stored", lambda each: packed.append(each.shape) or real(each))
    monkeypatch.setattr(linears, "LARGE", 1)
    engine = start(saved.folder, component=[f"transformer={file}"])
    assert len(packed) > 10
    for layer in getattr(engine.family.network, "modules", list)():
        if isinstance(layer, linears.KernelLinear) and layer.weight.shape == (32, 32):
            assert isinstance(layer._packed.parts[0].weights, QuantizedPanels)
    most = 2 if isinstance(kind, Type) else FP8_LEVELS
    assert distance(ours(engine), sized(with_transformer(saved, values), name)) <= most


def test_a_text_encoder_and_a_vae_can_be_replaced(family, tmp_path, monkeypatch):
    folder, pipeline, _ = family("flux-dev")
    changed = d.DiffusionPipeline.from_pretrained(folder)
    changed.vae.decoder.conv_out.bias.data += 0.1
    tensors, values = originals.to_fp8(originals.original(pipeline.text_encoder_2), scaled=False)
    changed.text_encoder_2.load_state_dict(values)
    files = {"text_encoder_2": tmp_path / "t5.safetensors", "vae": tmp_path / "ae.safetensors"}
    save_file(tensors, files["text_encoder_2"])
    save_file(originals.original(changed.vae), files["vae"])
    monkeypatch.setattr(linears, "LARGE", 1)
    image = ours(load_image_engine(folder, files=files))
    assert distance(image, sized(changed)) <= FP8_LEVELS // 2 < distance(image, sized(pipeline))


def test_a_folder_with_only_fp16_variants(family, tmp_path):
    pipeline = d.DiffusionPipeline.from_pretrained(family("sdxl").folder, torch_dtype=torch.float16)
    pipeline.save_pretrained(tmp_path, variant="fp16", max_shard_size="50KB")
    assert distance(ours(start(tmp_path)), sized(pipeline.to(torch.float32))) <= 1


@pytest.mark.parametrize("variant", ["fp16", "bf16"])
def test_a_cpu_keeps_a_sixteen_bit_variant_so_unless_asked_for_float32(
    family, tmp_path, monkeypatch, variant
):
    folder, dtype = family("sdxl").folder, {"fp16": torch.float16, "bf16": torch.bfloat16}[variant]
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    pipeline = d.DiffusionPipeline.from_pretrained(folder, torch_dtype=dtype)
    pipeline.save_pretrained(tmp_path, variant=variant)
    monkeypatch.setattr(linears, "LARGE", 1)
    auto, none = (start(tmp_path, quantize=each) for each in ("auto", "none"))
    assert (weight_sizes(auto), weight_sizes(none)) == ({2}, {4})
    most = FP8_LEVELS if variant == "bf16" else 2
    assert distance(ours(auto), sized(pipeline.to(torch.float32))) <= most
    assert distance(ours(none), sized(family("sdxl").pipeline)) <= 1


def weight_sizes(engine):
    """The bytes of a weight, in the packed layers of the denoiser and of the text encoders."""
    networks = engine.family.network, *(each.network for each in engine.family.text_encoders)
    layers = (m for each in networks for m in each.modules() if isinstance(m, linears.KernelLinear))
    panels = (layer._packed.parts[0].weights for layer in layers)
    return {4 if getattr(each, "dtype", None) == torch.float32 else 2 for each in panels}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"img_in.weight": None}, "no weights for x_embedder.weight"),
        ({"img_in.weight": torch.ones(2, 2)}, r"as \[2, 2\]; its config says"),
        ({"img_in.weight_scale": torch.ones(32, 1, dtype=torch.uint8)}, "scales blocks"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_before_other_weights_download(
    family, tmp_path, changes, cause
):
    folder, pipeline, _ = family("klein")
    tensors = originals.original(pipeline.transformer) | changes
    files = {"transformer": tmp_path / "bad.safetensors"}
    save_file({name: each for name, each in tensors.items() if each is not None}, *files.values())
    with pytest.raises(LoadError, match=cause):
        check_image_configs(configs_of(folder, tmp_path / "copy"), files=files)


def test_a_tensor_that_the_converter_would_drop_stops_the_start(family, tmp_path):
    folder, pipeline, _ = family("sd1.5")
    file = configs_of(folder, tmp_path / "copy") / "tuned.safetensors"
    for name in "model.diffusion_model.extra.weight", "embedding_manager.weight":
        save_file(originals.whole_checkpoint(pipeline) | {name: torch.ones(2)}, file)
        with pytest.raises(LoadError, match=f"{name}, which the model does not use"):
            start(file)


def test_what_cannot_be_a_model_or_a_component_is_named(family, tmp_path):
    folder = family("klein").folder
    save_file({"weight": torch.ones(2)}, file := tmp_path / "other.safetensors")
    (cut := tmp_path / "cut.safetensors").write_bytes(file.read_bytes()[:-2])
    (pickle := tmp_path / "model.ckpt").touch()
    for model, component, cause in [
        (file, [], "give its repository as --model"),
        (cut, [], "cut.safetensors did not load"),
        (folder, [f"transformer={pickle}"], "pickles are never loaded"),
        (folder, [f"unet={file}"], "no component unet, only text_encoder, transformer, vae"),
    ]:
        with pytest.raises(LoadError, match=cause):
            start(model, component=component)


def test_quantize_rounds_the_denoiser(family, monkeypatch):
    folder, _, exact = family("sd3.5")
    monkeypatch.setattr(linears, "LARGE", 1)
    assert 0 < distance(ours(start(folder, quantize="int4")), ours(exact)) < 40


@pytest.mark.slow
def test_flux_at_its_real_width_in_fp8_with_a_kohya_adapter(tmp_path, monkeypatch):
    """diffusers' converters split FLUX.1's single blocks only at that width."""
    monkeypatch.setitem(checkpoints.FLUX, "num_attention_heads", 192)
    folder, file, lora = tmp_path / "flux", tmp_path / "fp8.safetensors", tmp_path / "a.safetensors"
    pipeline = checkpoints.save("flux-dev", folder)
    for weight in pipeline.transformer.parameters():
        weight.copy_(weight.to(torch.float8_e4m3fn))
    weights = originals.original(pipeline.transformer.to(torch.float8_e4m3fn))
    save_file(weights, file)
    shapes = {name: torch.zeros(()).expand(each.shape) for name, each in weights.items()}
    save_file(trained(shapes, "kohya", r"single_blocks\.0\.linear|_attn")[0], lora)
    engine = load_image_engine(folder, files={"transformer": file}, loras={"ink": lora})
    pipeline.transformer.to(torch.float32)
    small = {"width": 8, "height": 8, "num_inference_steps": 2}
    for model in "base", "ink":
        if model == "ink":
            pipeline.load_lora_weights(lora)
        theirs = pipeline("a cab", generator=torch.Generator().manual_seed(7), **small).images[0]
        image = draw(engine, model=model, size=(8, 8), num_inference_steps=2)
        assert distance(image, theirs) <= FP8_LEVELS
