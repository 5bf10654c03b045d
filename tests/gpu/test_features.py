"""Every route and feature on a GPU, against the same engine on a CPU in float32."""

import base64

import numpy as np
import pytest
import torch

from latentgate_models.contract import Done
from latentgate_models.contract.image import Preview
from latentgate_models.contract.text import Sampling
from latentgate_models.image.load import load_image_engine
from latentgate_models.image.sampling.samplers import SAMPLERS
from latentgate_models.image.sampling.schedules import OWN
from latentgate_models.loader.hub import DEMO
from latentgate_models.ops.reference import ReferenceOps
from latentgate_models.text.load import load_text_engine
from tests.image import checkpoints, drawing
from tests.ops import backends
from tests.text import test_diffusion as diffusion
from tests.text.checkpoints import (
    LIMITS,
    job,
    random_tokens,
    run,
    save_adapter,
    save_random,
    tokens_of,
)
from tests.text.families import PAGED, RECURRENT
from tests.text.test_mtp import save_with_head

pytestmark = backends.ON_GPU.marks


def assert_draws_alike(engines, *prompt, **fields):
    """Rounding moves a picture far less than another seed does."""
    ours, exact = (drawing.draw(engine, *prompt, **fields) for engine in engines)
    other = drawing.draw(engines[1], *prompt, **fields, seed=8)
    assert np.abs(ours - exact).mean() < 0.25 * np.abs(other - exact).mean()


def painters(folder, **options):
    return [load_image_engine(folder, device=device, **options) for device in ("cuda", "cpu")]


@pytest.mark.parametrize("name", checkpoints.BUILDERS)
def test_an_image_family(tmp_path, name):
    checkpoints.save(name, tmp_path)
    fields = {} if name.startswith(("sd", "dit", "ddim")) else {"size": (32, 32)}  # or it is 1024
    if "edit" in name:
        fields["image"] = drawing.encoded(drawing.scene())
    assert_draws_alike(painters(tmp_path), "207", num_inference_steps=3, **fields)


def test_an_image_adapter(tmp_path):
    network = checkpoints.save("sd3.5", tmp_path).transformer
    loras = {"ink": checkpoints.save_lora(tmp_path / "ink.safetensors", network)}
    assert_draws_alike(painters(tmp_path, loras=loras), model="ink", num_inference_steps=3)


def test_the_demo_models_features(monkeypatch):
    engines, prompt = painters(DEMO), "a red sneaker"
    image, mask = map(drawing.encoded, (drawing.scene(), drawing.hole()))
    for fields in [
        *({"sampler": name} for name in SAMPLERS if name != OWN),
        {"image": image, "strength": 0.8},
        {"image": image, "mask": mask},
        {"clip_guidance_scale": 1.0},
        {"output_format": "webp"},
    ]:
        assert_draws_alike(engines, prompt, **fields)
    [log] = drawing.run(engines[0], drawing.job(prompt, partial_images=2))
    assert sum(isinstance(event, Preview) for event in log) == 2
    assert_draws_alike(painters(DEMO, step_cache=0.1), prompt)
    monkeypatch.setattr("latentgate_models.image.vae.encode_decode.WHOLE_PIXELS", 0)
    assert_draws_alike(engines, prompt, image=image, strength=0.8)


def assert_writes_alike(folder, tokens=2, loading=(), models=("m",), **fields):
    """Rounding changes a token now and then, and with it all that follow, so runs are short."""
    prompts = [[5 + token % 16 for token in random_tokens(n, n)] for n in range(2, 140, 5)]
    jobs = [
        job(f"{model} {i}", prompt, tokens, model=model, **fields)
        for i, prompt in enumerate(prompts)
        for model in models
    ]
    ours, exact = (
        [run(engine, each)[0] for each in jobs[:2]] + run(engine, *jobs[2:])
        for ops in (backends.make("gpu"), ReferenceOps())
        for engine in [load_text_engine(folder, ops, LIMITS, **dict(loading))]
    )
    assert all(isinstance(log[-1], Done) for log in ours)
    first, second = (np.array(list(map(tokens_of, logs))) for logs in (ours, exact))
    assert len(np.unique(second)) > 1
    assert (first == second).mean() >= 0.7


@pytest.mark.parametrize("family", [*PAGED, *RECURRENT, "mamba", "bloom"])
def test_a_text_family(tmp_path, family):
    options = (PAGED | RECURRENT).get(family, {}) | {"dtype": torch.bfloat16}
    save_random(tmp_path, family.split()[0], **options)
    assert_writes_alike(tmp_path)


def test_text_adapters(tmp_path):
    save_random(base := tmp_path / "base", "qwen2", torch.bfloat16)
    save_adapter(base, tmp_path / "a", r=6, target_modules="all-linear")
    assert_writes_alike(base, 4, {"loras": {"a": tmp_path / "a"}}, models=("m", "a"))


def test_a_draft_model(tmp_path):
    save_random(tmp_path, "llama", torch.bfloat16)
    assert_writes_alike(tmp_path, 5, {"draft": tmp_path})


def test_drafts_from_an_mtp_head(tmp_path):
    save_with_head(tmp_path, "deepseek_v3", "model.layers.3.", **PAGED["deepseek_v3"])
    assert_writes_alike(tmp_path, 4, {"draft": "mtp"})


def test_penalties_and_a_schema(tmp_path):
    save_random(tmp_path, "llama", torch.bfloat16)
    sampling = Sampling(temperature=0.2, top_p=0.9, repetition_penalty=1.3)
    assert_writes_alike(
        tmp_path, 3, sampling=sampling, json_schema={"enum": ["red", "green", 1000]}
    )


def test_masked_diffusion(tmp_path):
    diffusion.save_bert(tmp_path)
    assert_writes_alike(tmp_path, 4, num_inference_steps=2)


def test_block_diffusion(tmp_path):
    diffusion.save_gemma(tmp_path)
    assert_writes_alike(tmp_path, 8, num_inference_steps=1)


def test_serve_puts_both_kinds_of_model_on_the_gpu(cluster, tmp_path):
    save_random(folder := tmp_path / "llama", "llama", torch.bfloat16)
    client = cluster.serve("--model", folder, "--model", "demo", "--device", "cuda:0").openai
    ask = {"model": str(folder), "prompt": "a", "extra_body": {"ignore_eos": True}}
    assert client.completions.create(**ask, max_tokens=100).usage.completion_tokens == 100
    [picture] = client.images.generate(model="demo", prompt="a red sneaker").data
    assert drawing.pixels(base64.b64decode(picture.b64_json)).std() > 5
