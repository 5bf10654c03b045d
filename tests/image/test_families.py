"""Each family against its diffusers pipeline, from the same seed."""

import json
import shutil
from functools import partial
from itertools import pairwise, product

import diffusers as d
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from latentgate_models.contract import LoadError, RequestError
from latentgate_models.image.fused import base as fused
from latentgate_models.image.load import load_image_engine
from tests.image import checkpoints
from tests.image.drawing import distance, draw, encoded, hole, job, pixels, run, scene, watch

PROMPT = "A cab, black"
PIXART = {"use_resolution_binning": False, "clean_caption": False}
SDE = {"algorithm_type": "sde-dpmsolver++"}
OPTIONS = {
    "sd3": {},
    "sd3.5": {},
    "flux-dev": {},
    "flux-schnell": {"max_sequence_length": 256},
    "klein": {"guidance_scale": 1.0},
    "klein-base": {},
    "flux2-dev": {},
    "kontext": {"max_area": 48 * 32},
    "z-image": {},
    "qwen-image": {"negative_prompt": " "},
    "pixart-alpha": PIXART,
    "pixart-sigma": PIXART,
    "sdxl": {},
}


def seeded():
    return torch.Generator().manual_seed(7)


def oracle(pipeline, **options):
    image = np.asarray(pipeline(generator=seeded(), **options).images[0])
    assert image.std() > 5, "a blank picture would match anything"
    return image


def altered(folder, copy, file, **changes):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | changes))
    return copy


@pytest.mark.parametrize("name", OPTIONS)
def test_matches_its_pipeline_at_the_default_guidance(family, name):
    _, pipeline, engine = family(name)
    size = (48, 32) if name in ("kontext", "qwen-image") else (32, 24)
    both = {"num_inference_steps": 4}
    theirs = oracle(pipeline, prompt=PROMPT, width=size[0], height=size[1], **both, **OPTIONS[name])
    assert distance(draw(engine, PROMPT, size=size, **both), theirs) <= 1
    assert distance(draw(engine, "z" * 70, size=size, **both), theirs) > 1


@pytest.mark.parametrize("name", ["sd3.5", "pixart-sigma", "sdxl"])
@pytest.mark.parametrize("scale", [1.0, 3.0])
def test_negative_prompt_at_the_default_size(family, name, scale):
    _, pipeline, engine = family(name)
    both = {"negative_prompt": "blur", "guidance_scale": scale, "num_inference_steps": 3}
    theirs = oracle(pipeline, prompt=PROMPT, **both, **OPTIONS[name])
    assert distance(draw(engine, PROMPT, **both), theirs) <= 1


@pytest.mark.parametrize(
    ("name", "guidance"), [("z-image", "guidance_scale"), ("qwen-image", "true_cfg_scale")]
)
@pytest.mark.parametrize("scale", [0.0, 1.0, 3.0])
def test_guidance_means_what_it_does_to_the_pipeline(family, name, guidance, scale):
    _, pipeline, engine = family(name)
    both = {"negative_prompt": "blur, " * 8, "num_inference_steps": 3}
    theirs = oracle(pipeline, prompt=PROMPT, width=32, height=32, **both, **{guidance: scale})
    assert distance(draw(engine, PROMPT, size=(32, 32), guidance_scale=scale, **both), theirs) <= 1


@pytest.mark.parametrize(
    ("name", "as_on_a_gpu"),
    [*product(["z-image", "qwen-image"], [False, True]), ("flux2-dev", False)],
)
def test_prompts_of_different_lengths_share_a_pass(family, monkeypatch, name, as_on_a_gpu):
    engine = family(name).engine
    jobs = [
        job("a cab " * i, id=str(i), seed=i, size=(32, 32), num_inference_steps=2 + i % 2)
        for i in (0, 1, 6, 25)
    ]
    solo = [run(engine, each)[0] for each in jobs]
    if as_on_a_gpu:
        monkeypatch.setattr(engine.family, "_fused", None)
    monkeypatch.setattr(fused, "ACTIVATIONS", 30_000)  # some passes, but not all
    batches = watch(monkeypatch, engine.family, "predict")
    for together, alone in zip(run(engine, *jobs), solo, strict=True):
        assert distance(pixels(together[0].data), pixels(alone[0].data)) <= 1
    assert len(batches) == 3


@pytest.mark.parametrize(
    ("name", "sampler", "schedule", "scheduler", "changes"),
    [
        ("sdxl", "euler_a", None, d.EulerAncestralDiscreteScheduler, {}),
        ("sd1.5", "euler_a", None, d.EulerAncestralDiscreteScheduler, {}),
        ("sdxl", "lcm", None, d.LCMScheduler, {}),
        ("sd1.5", "lcm", None, d.LCMScheduler, {}),
        ("sdxl", "dpmpp_2m_sde", None, d.DPMSolverMultistepScheduler, SDE),
        ("sd1.5", "dpmpp_2m_sde", "karras", d.DPMSolverMultistepScheduler, SDE),
        ("sdxl", "dpmpp_2m", "karras", d.DPMSolverMultistepScheduler, {}),
        ("sdxl", None, "karras", d.EulerDiscreteScheduler, {}),
        ("sd1.5", "euler", "karras", d.EulerDiscreteScheduler, {}),
        ("sd3", None, "karras", d.FlowMatchEulerDiscreteScheduler, {}),
        ("flux-dev", None, "karras", d.FlowMatchEulerDiscreteScheduler, {}),
        ("sd3", "lcm", None, d.FlowMatchEulerDiscreteScheduler, {"stochastic_sampling": True}),
    ],
)
def test_a_requests_sampler_and_schedule_are_diffusers_schedulers(
    family, monkeypatch, name, sampler, schedule, scheduler, changes
):
    folder, pipeline, engine = family(name)
    changes = changes | ({"use_karras_sigmas": True} if schedule else {})
    swapped = scheduler.from_pretrained(folder, subfolder="scheduler", **changes)
    monkeypatch.setattr(pipeline, "scheduler", swapped)
    if "stochastic_sampling" in changes:  # SD3's pipeline gives its scheduler no generator
        noise = seeded()
        torch.randn(4, 16, 16, generator=noise)
        swapped.step = partial(swapped.step, generator=noise)
    theirs = oracle(pipeline, prompt=PROMPT, width=32, height=32, num_inference_steps=6)
    chosen = {"sampler": sampler, "schedule": schedule, "num_inference_steps": 6}
    assert distance(draw(engine, PROMPT, size=(32, 32), **chosen), theirs) <= 1


def test_a_latent_consistency_model_at_all_its_defaults(tmp_path):
    def build():
        parts = {"unet": checkpoints.unet(cross_attention_dim=16, time_cond_proj_dim=8)}
        parts["scheduler"] = d.LCMScheduler(**checkpoints.SD_BETAS)
        return d.LatentConsistencyModelPipeline(**checkpoints.sd1().components | parts)

    theirs = oracle(checkpoints.save(build, tmp_path), prompt=PROMPT)
    assert distance(draw(load_image_engine(tmp_path), PROMPT), theirs) <= 1


@pytest.mark.parametrize("name", ["sd1.5", "sdxl"])
def test_a_long_prompt_is_its_chunks_side_by_side(family, name):
    _, pipeline, engine = family(name)
    chunks = ["a " * 75, "b " * 75, "c " * 20]

    def embeds(texts):
        plain = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": False}
        each = [pipeline.encode_prompt(text, **plain) for text in texts]
        return torch.cat([one[0] for one in each], 1), *each[0][2:3]

    given = dict(zip(["prompt_embeds", "pooled_prompt_embeds"], embeds(chunks), strict=False))
    given |= zip([f"negative_{key}" for key in given], embeds(["blur", "", ""]), strict=True)
    both = {"num_inference_steps": 3}
    ours = draw(engine, "".join(chunks), negative_prompt="blur", **both)
    assert distance(ours, oracle(pipeline, **given, **both)) <= 1
    cut = draw(engine, "".join(chunks), negative_prompt="blur", truncate_prompt=True, **both)
    assert distance(cut, oracle(pipeline, prompt=chunks[0], negative_prompt="blur", **both)) <= 1
    assert distance(cut, ours) > 1


def test_sd3_without_t5_reads_chunks_too(family):
    _, pipeline, engine = family("sd3")
    chunks, both = ["a " * 75, "b " * 9], {"guidance_scale": 1.0, "num_inference_steps": 3}
    first, second = (pipeline.encode_prompt(text, None, None) for text in chunks)
    given = {"prompt_embeds": torch.cat([first[0][:, :77], second[0]], 1)}
    theirs = oracle(pipeline, **given, pooled_prompt_embeds=first[2], **both)
    assert distance(draw(engine, "".join(chunks), **both), theirs) <= 1


def test_a_long_prompt_counts_towards_its_tenants_share(family):
    short, long = (family("sd3").engine.prepare(job("a " * n), []).pixels for n in (75, 175))
    assert (short, long) == (32 * 32, 32 * 32 + 100 * 4 * 4)


def test_flow_matching_heun(family):
    def build():
        scheduler = d.FlowMatchHeunDiscreteScheduler(shift=3.0)
        return d.StableDiffusion3Pipeline(
            **checkpoints.sd3(3).components | {"scheduler": scheduler}
        )

    _, pipeline, engine = family(build)
    theirs = oracle(pipeline, prompt=PROMPT, num_inference_steps=4)
    assert distance(draw(engine, PROMPT, num_inference_steps=4), theirs) <= 1


@pytest.mark.parametrize(
    "scheduler", [d.PNDMScheduler, d.UniPCMultistepScheduler, d.HeunDiscreteScheduler]
)
def test_an_edit_on_the_checkpoints_own_scheduler(family, monkeypatch, scheduler):
    def build():
        parts = checkpoints.sd1().components
        parts["scheduler"] = scheduler.from_config(parts["scheduler"].config)
        return d.StableDiffusionPipeline(**parts, requires_safety_checker=False)

    _, pipeline, engine = family(build)
    posterior = d.models.autoencoders.vae.DiagonalGaussianDistribution
    monkeypatch.setattr(posterior, "sample", lambda self, generator=None: self.mean)
    both = {"strength": 0.5, "num_inference_steps": 8}
    pipeline = d.StableDiffusionImg2ImgPipeline(**pipeline.components)
    theirs = oracle(pipeline, prompt=PROMPT, image=Image.fromarray(scene()), **both)
    assert distance(draw(engine, PROMPT, image=encoded(scene()), **both), theirs) <= 1


def test_embedded_guidance_takes_the_requests_scale(family):
    _, pipeline, engine = family("flux-dev")
    both = {"guidance_scale": 9.0, "num_inference_steps": 3}
    theirs = oracle(pipeline, prompt=PROMPT, width=16, height=16, **both)
    assert distance(draw(engine, PROMPT, size=(16, 16), **both), theirs) <= 1


@pytest.mark.parametrize(
    ("sampler", "scheduler", "changes"),
    [
        ("dpmpp_2m", d.DPMSolverMultistepScheduler, {}),
        ("ddim", d.DDIMScheduler, {"clip_sample": False}),
        ("euler", d.EulerDiscreteScheduler, {"timestep_spacing": "linspace"}),
        ("euler", d.EulerDiscreteScheduler, {"use_karras_sigmas": True}),
        ("dpmpp_2m", d.DPMSolverMultistepScheduler, {"use_karras_sigmas": True}),
        (
            "euler",
            d.EulerDiscreteScheduler,
            {
                "prediction_type": "v_prediction",
                "rescale_betas_zero_snr": True,
                "timestep_spacing": "trailing",
            },
        ),
    ],
)
def test_stable_diffusion_follows_its_scheduler_file(family, tmp_path, sampler, scheduler, changes):
    folder, pipeline, _ = family("sd1.5")
    file = "scheduler/scheduler_config.json"
    engine = load_image_engine(altered(folder, tmp_path, file, **changes))
    swapped = scheduler.from_config(json.loads((tmp_path / file).read_text()))
    pipeline = d.StableDiffusionPipeline(
        **pipeline.components | {"scheduler": swapped}, requires_safety_checker=False
    )
    theirs = oracle(pipeline, prompt=PROMPT, num_inference_steps=5)
    assert distance(draw(engine, PROMPT, num_inference_steps=5, sampler=sampler), theirs) <= 1


@pytest.mark.parametrize("prompt", ["golden retriever", "A Golden_Retriever.", "207"])
def test_class_conditional_dit(family, prompt):
    _, pipeline, engine = family("dit")
    theirs = oracle(pipeline, class_labels=[207], num_inference_steps=4)
    assert distance(draw(engine, prompt, num_inference_steps=4), theirs) <= 1


@pytest.mark.parametrize("param", ["prompt", "negative_prompt"])
def test_an_unknown_class_is_refused_with_close_names(family, param):
    fields = {"prompt": "tench", param: "golden retreiver"}
    with pytest.raises(RequestError, match="golden retriever") as refusal:
        family("dit").engine.prepare(job(**fields), [])
    assert refusal.value.failure.param == param


def test_pixel_model_at_all_its_defaults(family):
    _, pipeline, engine = family("ddim")
    assert distance(draw(engine), oracle(pipeline)) <= 1


def test_score_model_on_the_variance_exploding_schedule(tmp_path):
    """diffusers' pipeline for these has another sampler, so the ODE is stepped by hand."""
    torch.manual_seed(0)
    unet = checkpoints.pixel_unet(time_embedding_type="fourier").eval().requires_grad_(False)
    scheduler = d.ScoreSdeVeScheduler(sigma_min=0.01, sigma_max=0.5)
    d.DDPMPipeline(unet, scheduler).save_pretrained(tmp_path)
    scheduler.set_timesteps(5)
    scheduler.set_sigmas(5)
    sigmas = [*scheduler.discrete_sigmas.flip(0), 0]
    x = 0.5 * torch.randn(1, 3, 16, 16, generator=seeded())
    for σ, following in pairwise(sigmas):
        x = x + (σ - following) * σ * unet(x, σ[None]).sample
    theirs = (x[0].permute(1, 2, 0).clamp(0, 1) * 255).round()
    ours = draw(load_image_engine(tmp_path), num_inference_steps=5, sampler="euler")
    assert distance(ours, theirs) <= 1


def test_the_shift_grows_above_the_trained_size_unless_it_is_given(family):
    _, pipeline, engine = family("sd3")
    ours = {"size": (64, 64), "num_inference_steps": 3}
    theirs = {"prompt": PROMPT, "width": 64, "height": 64}
    given = draw(engine, PROMPT, flow_shift=3, **ours)
    assert distance(given, oracle(pipeline, num_inference_steps=3, **theirs)) <= 1
    doubled = d.FlowMatchEulerDiscreteScheduler(shift=6.0)
    times = np.linspace(1, pipeline.scheduler.sigma_min, 3)
    pipeline = d.StableDiffusion3Pipeline(**pipeline.components | {"scheduler": doubled})
    assert distance(draw(engine, PROMPT, **ours), oracle(pipeline, sigmas=times, **theirs)) <= 1


@pytest.mark.parametrize(("masked", "strength"), [(False, 0.5), (True, 0.5), (True, 1.0)])
def test_edits_match_the_editing_pipelines(family, monkeypatch, masked, strength):
    _, pipeline, engine = family("flux-dev")
    # diffusers draws from the VAE's posterior where we take its mean, which would use up noise.
    posterior = d.models.autoencoders.vae.DiagonalGaussianDistribution
    monkeypatch.setattr(posterior, "sample", lambda self, generator=None: self.mean)
    both = {"strength": strength, "guidance_scale": 3.5, "num_inference_steps": 6}
    theirs = {"prompt": PROMPT, "image": Image.fromarray(scene()), "width": 32, "height": 32}
    kind, mask = d.FluxImg2ImgPipeline, None
    if masked:
        kind, mask = d.FluxInpaintPipeline, encoded(hole())
        theirs["mask_image"] = Image.fromarray(255 - hole()[..., 3])
    expected = oracle(kind(**pipeline.components), **theirs, **both).copy()
    if masked:
        expected[:, 16:] = scene()[:, 16:]
    assert distance(draw(engine, PROMPT, image=encoded(scene()), mask=mask, **both), expected) <= 1


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("model_index.json", {"_class_name": "OurOwnPipeline"}, "OurOwnPipeline"),
        ("model_index.json", {"_class_name": "WanPipeline"}, "not a text-to-image"),
        ("model_index.json", {"_class_name": "SanaPipeline", "vae": ["os", "system"]}, "never run"),
        ("scheduler/scheduler_config.json", {"prediction_type": "flow"}, "prediction_type"),
        ("unet/config.json", {"in_channels": 9}, "did not load"),
    ],
)
def test_anything_else_is_refused_in_one_line(family, tmp_path, file, changes, named):
    with pytest.raises(LoadError, match=named) as refusal:
        load_image_engine(altered(family("sd1.5").folder, tmp_path, file, **changes))
    assert "\n" not in str(refusal.value)


def test_missing_and_pickled_weights_are_refused(family, tmp_path):
    shutil.copytree(family("sd1.5").folder, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "text_encoder/model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(dict(list(weights.items())[1:]), file)
    with pytest.raises(LoadError, match="lacks 1 weights"):
        load_image_engine(tmp_path)
    file.unlink()
    torch.save(weights, file.with_name("pytorch_model.bin"))
    with pytest.raises(LoadError, match="pickles"):
        load_image_engine(tmp_path)
