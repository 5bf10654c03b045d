"""Adapters against diffusers' loader, which applies them through peft."""

import diffusers as d
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from latentgate_models.contract import LoadError
from latentgate_models.image.load import load_image_engine
from tests.image.checkpoints import save_lora
from tests.image.drawing import distance, draw, job, pixels, run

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
