"""Checkpoints as people have them: each gives diffusers' picture, or is refused by name."""

import json
import shutil

import diffusers as d
import pytest
import torch
from safetensors.torch import load_file, save_file

from latentgate_models.contract import LoadError, RequestError
from latentgate_models.image.load import check_image_configs, load_image_engine
from tests.image import checkpoints
from tests.image.drawing import distance, draw, encoded, job, scene, watch
from tests.image.test_families import PROMPT, altered, oracle

SCHEDULER = "scheduler/scheduler_config.json"
DPM = {"_class_name": "DPMSolverMultistepScheduler"}
EULER = {"_class_name": "EulerDiscreteScheduler"}
ANCESTRAL = {"_class_name": "EulerAncestralDiscreteScheduler"}
DDIM = {"_class_name": "DDIMScheduler"}


def rewrite(file, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(change(tensors), file, {"format": "pt"})


def reloaded(folder):
    """diffusers' own reading of the folder, whichever scheduler its file now names."""
    config = json.loads((folder / SCHEDULER).read_text())
    scheduler = getattr(d, config["_class_name"]).from_config(config)
    return d.DiffusionPipeline.from_pretrained(folder, scheduler=scheduler)


def settings(engine, **fields):
    return engine.prepare(job(**fields), []).settings


@pytest.mark.parametrize("name", checkpoints.BUILDERS)
def test_an_unknown_tensor_in_any_part_stops_the_start(family, tmp_path, name):
    shutil.copytree(family(name).folder, tmp_path, dirs_exist_ok=True)
    files = list(tmp_path.glob("*/*.safetensors"))
    assert files
    for file in files:
        good = file.read_bytes()
        rewrite(file, lambda tensors: tensors | {"gate.bias": torch.ones(2)})
        with pytest.raises(LoadError, match=rf"{file.parent.name} holds .*gate\.bias$"):
            load_image_engine(tmp_path)
        file.write_bytes(good)


@pytest.mark.parametrize(
    ("name", "part", "unused"),
    [
        ("sd1.5", "text_encoder", "text_model.embeddings.position_ids"),
        ("sdxl", "text_encoder", "text_projection.weight"),
        ("pixart-sigma", "transformer", "caption_projection.y_embedding"),
    ],
)
def test_what_real_exports_keep_and_no_pipeline_reads_is_let_go(
    family, tmp_path, name, part, unused
):
    folder, _, engine = family(name)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (file,) = (tmp_path / part).glob("*.safetensors")
    rewrite(file, lambda tensors: tensors | {unused: torch.ones(1, 77)})
    ours = draw(load_image_engine(tmp_path), num_inference_steps=2)
    assert distance(ours, draw(engine, num_inference_steps=2)) <= 1


@pytest.mark.parametrize(
    ("name", "part", "suffix"),
    [("flux-dev", "transformer", "weight_scale"), ("sd3.5", "text_encoder_3", "scale_weight")],
)
def test_scaled_fp8_is_refused(family, tmp_path, name, part, suffix):
    def quantized(tensors):
        for key in [key for key in tensors if key.endswith(("to_q.weight", ".q.weight"))]:
            scale = tensors[key].abs().max() / 448
            tensors[key] = (tensors[key] / scale).to(torch.float8_e4m3fn)
            tensors[key.removesuffix("weight") + suffix] = scale
        return tensors

    shutil.copytree(family(name).folder, tmp_path, dirs_exist_ok=True)
    rewrite(*(tmp_path / part).glob("*.safetensors"), quantized)
    with pytest.raises(LoadError, match=f"{part} .*{suffix}"):
        load_image_engine(tmp_path)


def test_fp8_without_scales_is_widened(family, tmp_path):
    shutil.copytree(family("sd3").folder, tmp_path, dirs_exist_ok=True)
    (file,), pictures = (tmp_path / "transformer").glob("*.safetensors"), []
    for dtype in torch.float8_e4m3fn, torch.float32:
        rewrite(file, lambda tensors, dtype=dtype: {k: t.to(dtype) for k, t in tensors.items()})
        pictures.append(draw(load_image_engine(tmp_path), num_inference_steps=2))
    assert distance(*pictures) == 0


@pytest.mark.parametrize(
    ("name", "file", "changes", "named"),
    [
        (
            "sd3",
            "transformer/config.json",
            {"quantization_config": {"quant_method": "modelopt"}},
            "modelopt",
        ),
        (
            "sd3",
            "text_encoder/config.json",
            {"quantization_config": {"quant_method": "fp8"}},
            "fp8",
        ),
    ],
)
def test_a_config_is_refused_before_the_weights_are_there(
    family, tmp_path, name, file, changes, named
):
    altered(family(name).folder, tmp_path, file, **changes)
    for weights in tmp_path.glob("*/*.safetensors"):
        weights.unlink()
    for load in load_image_engine, check_image_configs:
        with pytest.raises(LoadError, match=named) as refusal:
            load(tmp_path)
        assert "\n" not in str(refusal.value)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # diffusers'
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("sd1.5", DDIM | {"clip_sample": True}),
        ("sd1.5", DDIM | {"clip_sample": False, "steps_offset": 0}),
        ("sd1.5", DPM | {"algorithm_type": "sde-dpmsolver++"}),
        ("sdxl", DPM | {"algorithm_type": "sde-dpmsolver++", "use_karras_sigmas": True}),
        # Solvers and options that only diffusers' own scheduler has.
        ("sd1.5", {}),
        ("sd1.5", {"skip_prk_steps": False}),
        ("sd1.5", {"_class_name": "UniPCMultistepScheduler"}),
        ("sd1.5", {"_class_name": "DEISMultistepScheduler"}),
        ("sd1.5", {"_class_name": "DPMSolverSinglestepScheduler"}),
        ("sdxl", {"_class_name": "LMSDiscreteScheduler"}),
        ("sdxl", {"_class_name": "LMSDiscreteScheduler", "use_karras_sigmas": True}),
        ("sdxl", {"_class_name": "UniPCMultistepScheduler", "prediction_type": "v_prediction"}),
        ("sdxl", {"_class_name": "KDPM2DiscreteScheduler"}),
        ("sdxl", {"_class_name": "TCDScheduler"}),
        ("sd1.5", DPM | {"solver_order": 3}),
        ("sd1.5", DPM | {"solver_type": "heun"}),
        ("sd1.5", DPM | {"lambda_min_clipped": -5.1}),
        ("sd1.5", DDIM | {"thresholding": True}),
        ("sdxl", {"final_sigmas_type": "sigma_min"}),
        ("sdxl", {"interpolation_type": "log_linear"}),
        ("sdxl", {"use_exponential_sigmas": True}),
        ("sdxl", {"_class_name": "LCMScheduler"}),
        ("sdxl", {"_class_name": "HeunDiscreteScheduler"}),
        # Keys that are left from another scheduler.
        ("sdxl", DDIM | {"clip_sample": False, "use_karras_sigmas": True}),
        ("sdxl", ANCESTRAL | {"clip_sample": True, "timestep_spacing": "linspace"}),
    ],
)
def test_a_scheduler_file_means_what_it_does_to_diffusers(family, tmp_path, name, changes):
    folder = altered(family(name).folder, tmp_path, SCHEDULER, **changes)
    theirs = oracle(reloaded(folder), prompt=PROMPT, num_inference_steps=5)
    assert distance(draw(load_image_engine(folder), PROMPT, num_inference_steps=5), theirs) <= 1


def test_a_checkpoints_own_scheduler_logs_no_warning_for_each_image(family, tmp_path, monkeypatch):

    engine = load_image_engine(
        altered(family("sdxl").folder, tmp_path, SCHEDULER, use_exponential_sigmas=True)
    )
    warnings = watch(monkeypatch, d.schedulers.scheduling_euler_discrete.logger, "warning")
    draw(engine, num_inference_steps=2)
    assert warnings == []


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("unet/config.json", {"sample_size": 32, "_diffusers_version": "0.2.2"}),
        ("unet/config.json", {"sample_size": 16, "_diffusers_version": "0.8.0.dev0"}),
        ("text_encoder/config.json", {"use_attention_mask": True}),
    ],
)
def test_stable_diffusions_configs_are_read_as_diffusers_does(family, tmp_path, file, changes):
    altered(family("sd1.5").folder, tmp_path, file, **changes)
    config = json.loads((tmp_path / SCHEDULER).read_text())
    (tmp_path / SCHEDULER).write_text(json.dumps(config | EULER))
    theirs = oracle(reloaded(tmp_path), prompt=PROMPT, num_inference_steps=2)
    ours = draw(load_image_engine(tmp_path), PROMPT, num_inference_steps=2)
    assert ours.shape == theirs.shape
    assert distance(ours, theirs) <= 1


@pytest.mark.parametrize(
    ("name", "place", "steps"),
    [
        ("sdxl", "models--stabilityai--sdxl-turbo/snapshots/71153311", 1),
        ("sd1.5", "sd-turbo", 1),
        ("sd3.5", "stable-diffusion-3.5-large-turbo", 4),
        ("sd3.5", "SD3.5_Large_Turbo", 4),
    ],
)
def test_a_turbo_model_gets_its_cards_settings(family, tmp_path, name, place, steps):
    engine = load_image_engine(shutil.copytree(family(name).folder, tmp_path / place))
    chosen = settings(engine)
    assert (chosen.num_inference_steps, chosen.guidance_scale) == (steps, 0)
    assert settings(engine, guidance_scale=2, negative_prompt="blur").guidance_scale == 2
    with pytest.raises(RequestError, match="guidance_scale above 1"):
        settings(engine, negative_prompt="blur")
    # An edit does not start from pure noise, which would lose the upload.
    dark, light = (draw(engine, image=encoded(image)) for image in (scene() // 4, scene()))
    assert distance(dark, light) > 1


def test_the_operators_defaults_come_before_the_checkpoints_and_the_cards(family, tmp_path):
    folder = shutil.copytree(family("sdxl").folder, tmp_path / "sdxl-turbo")
    (folder / "generation_config.json").write_text('{"num_inference_steps": 2, "sampler": "heun"}')
    chosen = settings(load_image_engine(folder, generation_config={"sampler": "ddim"}))
    assert (chosen.num_inference_steps, chosen.guidance_scale, chosen.sampler) == (2, 0, "ddim")


@pytest.mark.parametrize(
    "config",
    [{"clip_skip": 2}, {"num_inference_steps": 0}, {"sampler": "a"}, {"guidance_scale": 3}],
)
def test_a_default_that_cannot_apply_stops_the_start(family, config):
    with pytest.raises(LoadError, match=next(iter(config))):
        load_image_engine(family("ddim").folder, generation_config=config)


def test_an_edit_in_one_step_is_refused(family):
    with pytest.raises(RequestError, match="2 or more"):
        settings(family("sd3").engine, image=encoded(scene()), num_inference_steps=1)


@pytest.mark.parametrize(("steps", "strength"), [(2, None), (4, 0.9)])
def test_an_edit_in_few_steps_still_starts_from_its_image(family, steps, strength):
    fields = {"num_inference_steps": steps, "strength": strength}
    dark, light = (
        draw(family("sd3").engine, image=encoded(image), **fields)
        for image in (scene() // 4, scene())
    )
    assert distance(dark, light) > 1
