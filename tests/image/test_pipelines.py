"""Checkpoints with no family of ours, against the same pipeline called directly."""

import io
import json
import logging
import threading

import diffusers as d
import pytest
import transformers as t
from PIL import Image

from latentgate_models.contract import Done, RequestError, Started
from latentgate_models.contract.image import Picture, Progress
from latentgate_models.image.load import load_image_engine
from latentgate_models.ops.layer import PackedLinear
from tests.image import checkpoints as c
from tests.image.drawing import distance, draw, encoded, hole, job, pictures, pixels, run, scene
from tests.image.test_families import PROMPT, oracle

SMALL = {"size": (32, 32), "num_inference_steps": 3}


def gemma():
    return t.Gemma2Model(t.Gemma2Config(**c.decoder(2, 16)))


def sana():
    blocks = {"block_types": ("ResBlock",) * 5 + ("EfficientViTBlock",)}
    blocks |= {"block_out_channels": (4,) * 6, "layers_per_block": (1,) * 6}
    blocks |= {"qkv_multiscales": ((),) * 5 + ((5,),)}
    halves = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in blocks.items()}
    vae = d.AutoencoderDC(latent_channels=4, attention_head_dim=2, **halves)
    transformer = d.SanaTransformer2DModel(4, 4, 2, 8, 1, 2, 8, 16, 16, sample_size=16)
    scheduler = d.DPMSolverMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    return d.SanaPipeline(c.qwen_tokenizer(), gemma(), vae, transformer, scheduler)


def auraflow():
    transformer = d.AuraFlowTransformer2DModel(16, 2, 4, 1, 1, 8, 4, 40, 32, 4, 256)
    encoder = t.UMT5EncoderModel(t.UMT5Config(vocab_size=64, d_model=40, d_ff=32, num_layers=1))
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=1.73)
    return d.AuraFlowPipeline(c.t5_tokenizer(), encoder, c.vae(), transformer, scheduler)


def lumina2():
    transformer = d.Lumina2Transformer2DModel(
        16, 2, 4, None, 16, 1, 1, 1, 1, 16, axes_dim_rope=(8, 4, 4), cap_feat_dim=16
    )
    scheduler, vae = d.FlowMatchEulerDiscreteScheduler(shift=6.0), c.vae(levels=4, shift_factor=0.1)
    return d.Lumina2Pipeline(transformer, scheduler, vae, gemma(), c.qwen_tokenizer())


def chroma():
    transformer = d.ChromaTransformer2DModel(
        **c.FLUX,
        joint_attention_dim=40,
        axes_dims_rope=(4, 6, 6),
        approximator_hidden_dim=16,
        approximator_layers=1,
    )
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0, use_beta_sigmas=True)
    return d.ChromaPipeline(
        scheduler, c.vae(shift_factor=0.1), c.t5(), c.t5_tokenizer(), transformer
    )


def cogview3():
    transformer = d.CogView3PlusTransformer2DModel(2, 4, 1, 8, 2, 4, 40, 8, 2, 16, 16)
    scheduler = d.CogVideoXDDIMScheduler(prediction_type="v_prediction", clip_sample=False)
    return d.CogView3PlusPipeline(c.t5_tokenizer(), c.t5(), c.vae(), transformer, scheduler)


def playground():
    """SDXL's pipeline, with a scheduler and a VAE that its family does not take."""
    vae = c.vae(scaling_factor=0.5, latents_mean=[-1.6, 1.9, -1.4, 2], latents_std=[8, 6, 7, 5])
    parts = {"vae": vae, "scheduler": d.EDMDPMSolverMultistepScheduler()}
    return d.StableDiffusionXLPipeline(**c.sdxl().components | parts)


def klein_kv():
    return d.Flux2KleinKVPipeline(**c.klein(distilled=True).components)


@pytest.fixture
def engine(family):
    engine, threads = family(auraflow).engine, threading.active_count()
    yield engine
    assert (engine.step(), engine.room(), threading.active_count()) == ([], 1, threads)


@pytest.mark.parametrize(
    "build",
    [
        auraflow,
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (sana, lumina2, chroma, cogview3, playground)
        ),
    ],
)
def test_matches_the_pipeline_at_its_own_guidance(family, build):
    _, pipeline, engine = family(build)
    theirs = oracle(pipeline, prompt=PROMPT, width=48, height=32, num_inference_steps=3)
    assert distance(draw(engine, PROMPT, size=(48, 32), num_inference_steps=3), theirs) <= 1


def test_a_requests_fields_become_its_arguments(family, engine):
    both = {"negative_prompt": "blur", "guidance_scale": 9.0, "num_inference_steps": 2}
    theirs = oracle(family(auraflow).pipeline, prompt=PROMPT, width=32, height=32, **both)
    (log,) = run(engine, job(PROMPT, size=(32, 32), **both))
    assert distance(pixels(log[0].data), theirs) <= 1
    told = json.loads(Image.open(io.BytesIO(log[0].data)).text["latentgate"])
    assert told == both | {"prompt": PROMPT, "width": 32, "height": 32, "seed": 7, "model": "base"}


@pytest.mark.slow
def test_a_pipeline_that_takes_images_edits(family):
    _, pipeline, engine = family(klein_kv)
    images = [scene(64, 64), scene(80, 64)]
    theirs = oracle(pipeline, prompt=PROMPT, image=list(map(Image.fromarray, images)))
    uploads = {"image": encoded(images[0]), "more_images": (encoded(images[1]),)}
    assert distance(draw(engine, PROMPT, **uploads), theirs) <= 1
    with pytest.raises(RequestError, match="no mask"):
        engine.prepare(job(**uploads, mask=encoded(hole())), [])


@pytest.mark.slow
def test_the_start_says_so_and_the_kernels_are_under_it(family, caplog):
    folder, _, engine = family(playground)
    assert any(isinstance(m, PackedLinear) for m in engine.pipeline.parts["unet"].modules())
    with caplog.at_level(logging.WARNING):
        load_image_engine(folder)
    assert "StableDiffusionXLPipeline runs this model" in caplog.text
    assert "EDMDPMSolverMultistepScheduler" in caplog.text


def test_tenants_take_turns_and_keep_their_solo_pictures(engine):
    jobs = [job(name, id=name, tenant=name, n=2, **SMALL) for name in "ab"]
    for each, log in zip(jobs, run(engine, *jobs, apart=1), strict=True):
        assert log == run(engine, each)[0]


def test_progress_and_a_replay_from_any_point(engine):
    each = job(n=2, progress=True, **SMALL)
    (whole,) = run(engine, each)
    assert [type(event) for event in whole] == [*[Progress] * 3, Picture] * 2 + [Done]
    assert [picture.seed for picture in pictures(whole)] == [7, 8]
    for cut in range(len(whole)):
        assert run(engine, each, log=[Started(), *whole[:cut]])[0] == whole[cut:]


def test_cancelling_stops_it_between_steps(engine):
    engine.add(engine.prepare(job(size=(32, 32), num_inference_steps=1000), []))
    engine.step()
    engine.cancel("job")


def test_a_size_that_the_pipeline_refuses_fails_that_job(engine):
    ((failure,),) = run(engine, job(size=(30, 31)))
    assert (failure.status, "divisible" in failure.message) == (400, True)


@pytest.mark.parametrize(
    "field", [{"sampler": "ddim"}, {"image": encoded(scene())}, {"prompt": "x " * 300}], ids=min
)
def test_what_it_would_drop_is_refused(engine, field):
    with pytest.raises(RequestError) as refusal:
        engine.prepare(job(**field), [])
    assert refusal.value.failure.param == min(field)
