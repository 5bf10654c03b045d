"""Adapters against diffusers' loader, which applies them through peft."""

import re

import diffusers as d
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from latentgate_models.contract import LoadError
from latentgate_models.contract.image import Lora
from latentgate_models.image import gpu, linears
from latentgate_models.image.load import load_image_engine
from tests.image import checkpoints, originals
from tests.image.checkpoints import save_lora
from tests.image.drawing import distance, draw, job, pixels, run, watch

STEPS = {"num_inference_steps": 3}


def theirs(pipeline):
    return pipeline("a cab", generator=torch.Generator().manual_seed(7), **STEPS).images[0]


def test_adapters_and_the_base_model_share_an_engine(family, tmp_path):
    folder, base, plain = family("sd3.5")
    files = {
        name: save_lora(tmp_path / f"{name}.safetensors", base.transformer, seed)
        for seed, name in enumerate(["ink", "oil"])
    }
    engine = load_image_engine(folder, loras=files)
    assert engine.info.adapters == ("ink", "oil")
    *adapted, untouched = run(engine, *(job(id=m, model=m, **STEPS) for m in [*files, "base"]))
    assert distance(pixels(untouched[0].data), draw(plain, **STEPS)) <= 1
    for file, events in zip(files.values(), adapted, strict=True):
        pipeline = d.DiffusionPipeline.from_pretrained(folder)
        pipeline.load_lora_weights(file)
        assert distance(pixels(events[0].data), theirs(pipeline)) <= 1
        assert distance(pixels(events[0].data), pixels(untouched[0].data)) > 5


@pytest.mark.parametrize(
    ("rslora", "pattern"), [(False, "to_v"), (True, "to_v"), (False, "to_[qv]"), (True, "^up_.*")]
)
def test_a_peft_folder_with_convolutions_and_its_own_alpha(family, tmp_path, rslora, pattern):
    folder = family("sd1.5").folder
    pipeline = d.DiffusionPipeline.from_pretrained(folder)
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4,
        lora_alpha=2,
        alpha_pattern={pattern: 7},
        use_rslora=rslora,
        target_modules=["to_v", "to_out.0", "conv1", "downsamplers.0.conv"],
        init_lora_weights=False,
    )
    peft.get_peft_model(pipeline.unet, config).save_pretrained(tmp_path)
    engine = load_image_engine(folder, loras={"ink": tmp_path})
    assert distance(draw(engine, model="ink", sampler="ddim", **STEPS), _ddim(pipeline)) <= 1
    assert distance(draw(engine, sampler="ddim", **STEPS), _ddim(pipeline)) > 5


def test_an_adapter_that_was_trained_on_a_changed_base_is_refused(family, tmp_path):
    folder, base, _ = family("sd3")
    save_lora(tmp_path / "adapter_model.safetensors", base.transformer)
    peft.LoraConfig(init_lora_weights="pissa").save_pretrained(tmp_path)
    with pytest.raises(LoadError, match="pissa"):
        load_image_engine(folder, loras={"ink": tmp_path})


def test_a_kohya_file_that_adapts_the_text_encoder_too(family, tmp_path):
    folder, file = family("sd1.5").folder, tmp_path / "ink.safetensors"
    torch.manual_seed(0)
    tensors = {}
    for layer in (
        "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_v",
        *(f"lora_te_text_model_encoder_layers_0_self_attn_{x}_proj" for x in ("v", "out")),
    ):
        tensors[f"{layer}.lora_down.weight"] = torch.randn(2, 16)
        tensors[f"{layer}.lora_up.weight"] = torch.randn(16, 2)
        tensors[f"{layer}.alpha"] = torch.tensor(1.0)
    save_file(tensors, file)
    engine = load_image_engine(folder, loras={"ink": file})
    plain = draw(engine, sampler="ddim", **STEPS)
    pipeline = d.DiffusionPipeline.from_pretrained(folder)
    assert distance(plain, _ddim(pipeline)) <= 1
    pipeline.load_lora_weights(file)
    assert distance(draw(engine, model="ink", sampler="ddim", **STEPS), _ddim(pipeline)) <= 1
    assert distance(plain, _ddim(pipeline)) > 5


def test_a_prompt_is_encoded_once_for_adapters_of_the_denoiser(family, tmp_path, monkeypatch):
    folder, base, _ = family("sd3")
    file = save_lora(tmp_path / "ink.safetensors", base.transformer)
    engine = load_image_engine(folder, loras={"ink": file})
    prompts = watch(monkeypatch, engine.family, "encode")
    for scale in 0, 0.5, 1:
        engine.prepare(job("a cab", lora=(Lora("ink", scale),)), [])
    assert prompts.count("a cab") == 1


def _ddim(pipeline):
    pipeline.scheduler = d.DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
    return theirs(pipeline)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda key, tensor: (key.replace("to_q", "to_z"), tensor), "not a layer"),
        (lambda key, tensor: (key, tensor.repeat(2, 2)), "another size"),
        (
            lambda key, tensor: (key.replace("lora_B", "lora_magnitude_vector"), tensor),
            "plain LoRA",
        ),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(family, tmp_path, spoil, cause):
    folder, base, _ = family("sd3")
    tensors = load_file(save_lora(tmp_path / "good.safetensors", base.transformer))
    save_file(dict(spoil(*item) for item in tensors.items()), tmp_path / "bad.safetensors")
    with pytest.raises(LoadError, match=cause):
        load_image_engine(folder, loras={"ink": tmp_path / "bad.safetensors"})


SPELLINGS = {
    "kohya": (lambda name: "lora_unet_" + name.replace(".", "_"), "lora_down", "lora_up"),
    "comfy": (lambda name: f"diffusion_model.{name}", "lora_down", "lora_up"),
    "ai-toolkit": (lambda name: f"diffusion_model.{name}", "lora_A", "lora_B"),
    "diffsynth": (lambda name: name, "lora_A.default", "lora_B.default"),
}
DOUBLE_BLOCKS = r"double_blocks\.\d\.(img|txt)_(attn|mlp)"
SIZED = {"width": 32, "height": 32} | STEPS


def trained(weights, spelling, pattern="", prefix=""):
    """An adapter of the matrices that match, and `weights` with it merged in."""
    torch.manual_seed(1)
    (spell, first, second), tensors, merged = SPELLINGS[spelling], {}, dict(weights)
    for key, weight in weights.items():
        if weight.ndim > 1 and key.endswith(".weight") and re.search(pattern, key):
            name = spell(key.removesuffix(".weight")).replace("lora_unet", prefix or "lora_unet")
            down = torch.randn(4, *weight.shape[1:]) / weight[0].numel() ** 0.5
            up, scale = torch.randn(len(weight), 4, *[1] * (weight.ndim - 2)) / 3, 1
            tensors |= {f"{name}.{first}.weight": down, f"{name}.{second}.weight": up}
            if first == "lora_down":
                tensors[f"{name}.alpha"], scale = torch.tensor(2.0), 0.5
            merged[key] = weight + scale * (up.flatten(1) @ down.flatten(1)).view_as(weight)
    return tensors, merged


def ours(engine, **fields):
    return draw(engine, size=(32, 32), **STEPS, **fields)


def sized(pipeline, name=""):
    options = {"klein": {"guidance_scale": 1.0}, "qwen-image": {"negative_prompt": " "}}
    seeded = torch.Generator().manual_seed(7)
    return pipeline(prompt="a cab", generator=seeded, **SIZED, **options.get(name, {})).images[0]


def assert_adapts_as_diffusers(saved, name, tensors, file):
    save_file(tensors, file)
    engine = load_image_engine(saved.folder, loras={"ink": file})
    pipeline = d.DiffusionPipeline.from_pretrained(saved.folder)
    pipeline.load_lora_weights(file)
    expected = sized(pipeline, name)
    assert distance(ours(engine, model="ink"), expected) <= 1
    assert distance(ours(engine), expected) > 5


@pytest.mark.parametrize(
    ("name", "spelling", "pattern"),
    [
        ("sdxl", "kohya", r"_blocks?\."),
        ("flux-dev", "kohya", DOUBLE_BLOCKS),
        ("flux-dev", "comfy", DOUBLE_BLOCKS),
        ("klein", "kohya", "_blocks"),
        ("klein", "ai-toolkit", "_blocks"),
        ("qwen-image", "kohya", "_blocks"),
        ("qwen-image", "comfy", "_blocks"),
        ("qwen-image", "diffsynth", "_blocks"),
        ("z-image", "kohya", "^layers"),
    ],
)
def test_a_trainers_file_matches_diffusers(family, tmp_path, name, spelling, pattern):
    pipeline = (saved := family(name)).pipeline
    denoiser = pipeline.unet if name == "sdxl" else pipeline.transformer
    tensors, _ = trained(originals.original(denoiser), spelling, pattern)
    if name == "sdxl":
        for prefix, clip in ("lora_te1", "text_encoder"), ("lora_te2", "text_encoder_2"):
            weights = originals.clip(getattr(pipeline, clip))
            tensors |= trained(weights, "kohya", "layers", prefix)[0]
    assert_adapts_as_diffusers(saved, name, tensors, tmp_path / "ink.safetensors")


def test_older_diffusers_and_xlabs_files_match_diffusers(family, tmp_path):
    torch.manual_seed(0)
    block = "unet.mid_block.attentions.0.transformer_blocks.0"
    clip = "text_encoder.text_model.encoder.layers.0"
    older = {f"{block}.attn1.processor.to_{x}_lora": (16, 16) for x in ("v", "out")}
    older |= {f"{clip}.self_attn.to_{x}_lora": (16, 16) for x in ("q", "k", "v", "out")}
    older |= {f"{clip}.mlp.fc1.lora_linear_layer": (32, 16), f"{block}.ff.net.2.lora": (16, 64)}
    xlabs = {f"double_blocks.0.processor.qkv_lora{i}": (96, 32) for i in (1, 2)}
    xlabs |= {f"double_blocks.0.processor.proj_lora{i}": (32, 32) for i in (1, 2)}
    for name, layers in ("sdxl", older), ("flux-dev", xlabs):
        tensors = {f"{n}.down.weight": torch.randn(2, s[1]) / 3 for n, s in layers.items()}
        tensors |= {f"{n}.up.weight": torch.randn(s[0], 2) for n, s in layers.items()}
        assert_adapts_as_diffusers(family(name), name, tensors, tmp_path / f"{name}.safetensors")


@pytest.mark.parametrize(("name", "spelling"), [("klein", "comfy"), ("z-image", "ai-toolkit")])
def test_an_adapter_of_every_layer_equals_its_merged_weights(family, tmp_path, name, spelling):
    """diffusers drops some of these, or their alphas."""
    folder, pipeline, _ = family(name)
    pattern = "" if name == "klein" else "layers|refiner"
    tensors, merged = trained(originals.original(pipeline.transformer), spelling, pattern)
    save_file(tensors, lora := tmp_path / "ink.safetensors")
    save_file(merged, whole := tmp_path / "merged.safetensors")
    expected = ours(load_image_engine(folder, files={"transformer": whole}))
    engine = load_image_engine(folder, loras={"ink": lora})
    assert distance(ours(engine, model="ink"), expected) <= 1 < distance(ours(engine), expected)


def own_pipeline():
    """SD3, in a pipeline that no family is written for."""
    parts = checkpoints.sd3().components
    del parts["image_encoder"], parts["feature_extractor"]
    return d.StableDiffusion3PAGPipeline(**parts)


@pytest.mark.parametrize("name", ["sd3.5", "flux-dev", own_pipeline])
def test_scaled_and_stacked_adapters_match_diffusers(family, tmp_path, monkeypatch, name):
    folder, base, plain = family(name)
    files = {
        each: save_lora(tmp_path / f"{each}.safetensors", base.transformer, seed, scale=0.5)
        for seed, each in enumerate(["ink", "oil"])
    }
    monkeypatch.setattr(linears, "LARGE", 1)
    engine = load_image_engine(folder, loras=files)
    stacks = [{"ink": 0.4}, {"oil": -0.5, "ink": 1.3}, {}]
    lists = [tuple(Lora(*item) for item in stack.items()) for stack in stacks]
    jobs = [job(id=str(each), lora=each, size=(32, 32), **STEPS) for each in lists]
    *adapted, untouched = (pixels(events[0].data) for events in run(engine, *jobs))
    assert distance(untouched, ours(plain)) == 0
    pipeline = d.DiffusionPipeline.from_pretrained(folder)
    for each, file in files.items():
        pipeline.load_lora_weights(file, adapter_name=each)
    for stack, image in zip(stacks, adapted, strict=False):
        pipeline.set_adapters(list(stack), list(stack.values()))
        assert distance(image, sized(pipeline)) <= 1 < distance(image, untouched)


@pytest.mark.slow
def test_compiled_blocks_follow_the_adapter_and_its_scale(family, tmp_path, monkeypatch):
    folder, base, _ = family("flux-dev")
    monkeypatch.setattr(linears, "LARGE", 1)
    file = save_lora(tmp_path / "ink.safetensors", base.transformer)
    engine, graphs = load_image_engine(folder, loras={"ink": file}), []
    lists = (), (Lora("ink", 0.3),), (Lora("ink", 0.9),), ()
    expected = [ours(engine, lora=each) for each in lists]
    compile_block = torch.nn.Module.compile

    def traced(block, **options):
        compile_block(block, backend=lambda graph, _: graphs.append(graph) or graph, **options)

    monkeypatch.setattr(torch.nn.Module, "compile", traced)
    monkeypatch.setattr(gpu, "COMPILED_PARAMETERS", 0)
    gpu.accelerate(engine.family, engine._adapters, graphs=False)
    ours(engine)
    compiled = len(graphs)
    assert any("packed_linear" in graph.code for graph in graphs)
    for each, image in zip(lists, expected, strict=True):
        assert distance(ours(engine, lora=each), image) <= 1
    assert len(graphs) == compiled


@pytest.mark.parametrize(
    "extra",
    [
        "lora_unet_double_blocks_0_img_attn_qkv.dora_scale",
        "lora_unet_double_blocks_0_img_attn_qkv.diff_b",
        "lora_unet_double_blocks_7_img_attn_qkv.lora_down.weight",
        "lora_te2_text_model_encoder_layers_0_mlp_fc1.lora_down.weight",
    ],
)
def test_what_diffusers_would_drop_stops_the_start(family, tmp_path, extra):
    folder, pipeline, _ = family("flux-dev")
    tensors, _ = trained(originals.original(pipeline.transformer), "kohya", DOUBLE_BLOCKS)
    tensors |= {extra: torch.ones(4, 32), extra.replace("down", "up"): torch.ones(96, 4)}
    save_file(tensors, tmp_path / "ink.safetensors")
    with pytest.raises(LoadError, match=extra.partition(".")[0]):
        load_image_engine(folder, loras={"ink": tmp_path})
