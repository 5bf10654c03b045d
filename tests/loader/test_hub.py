"""Downloads. The hub client reads its address on import, so these run in processes of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from latentgate_models.contract import LoadError
from latentgate_models.loader.hub import DEMO, commit_of, locate
from latentgate_models.loader.pipeline_files import needed_files
from tests.hub import REPO, Hub
from tests.text.checkpoints import save_random

OLD = {"config.json": b"{}", "generation_config.json": b"[1]", "model.safetensors": b"old"}
NEW = OLD | {"generation_config.json": b"[2]", "model.safetensors": b"new"}
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "cache") as server:
        yield server
        server.shutdown()


def python(hub, *arguments, **env):
    command, env = [sys.executable, *arguments], os.environ | hub.env | env
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)


def download(hub, model=REPO, **env):
    """The folder, or the refusal."""
    script = f"from latentgate_models.loader.hub import locate; print(locate({model!r}))"
    done = python(hub, "-c", script, **env)
    return done.stderr.splitlines()[-1] if done.returncode else Path(done.stdout.strip())


def test_only_data_is_downloaded_and_it_serves_offline(hub):
    others = "modeling.py", "pytorch_model.bin", "onnx/config.json", "model.fp16.safetensors"
    trainer = "checkpoint-500/model.safetensors", "last-checkpoint/model.safetensors"
    hub.push(OLD | dict.fromkeys(others + trainer, b"no"))
    folder = download(hub)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == OLD
    assert download(hub, **OFFLINE) == folder


@pytest.mark.parametrize("name", ["model.safetensors", "generation_config.json"])
def test_a_partial_download_is_never_served(hub, name):
    commit, hub.failing = hub.push(OLD), {name}
    assert "did not download" in str(download(hub))
    assert f"lacks {name}" in str(download(hub, f"{REPO}@{commit}", **OFFLINE))
    hub.failing = set()
    complete = download(hub)
    newer, hub.failing = hub.push(NEW), {name}
    assert download(hub) == download(hub, **OFFLINE) == complete
    hub.failing = set()
    assert download(hub).name == download(hub, **OFFLINE).name == newer


def test_a_revision_pins_the_model(hub):
    old, new = hub.push(OLD, "v1"), hub.push(NEW)
    assert [download(hub, REPO + at).name for at in ("", "@v1", f"@{old}")] == [new, old, old]
    assert download(hub, f"{REPO}@v1", **OFFLINE).name == old
    assert "has no branch, tag or commit v2" in download(hub, f"{REPO}@v2")


GGUFS = """Model-Q4_K_M.gguf Model-Q4_K_S.gguf Model-BF16.gguf Model.f16.gguf mmproj-Model-F16.gguf
    Q8_0/Model-Q8_0-00001-of-00002.gguf Q8_0/Model-Q8_0-00002-of-00002.gguf config.json""".split()


def test_a_tag_downloads_only_its_gguf_file(hub):
    commit = hub.push(dict.fromkeys(GGUFS, b"old"))
    file = download(hub, f"{REPO}:q4_k_m")
    assert [path.name for path in file.parent.iterdir()] == [file.name] == GGUFS[:1]
    assert commit_of(file) == commit
    newer = hub.push(dict.fromkeys(GGUFS, b"new"), "main", "v2")
    first = download(hub, f"{REPO}:Q8_0@v2")
    assert commit_of(first) == newer
    assert [first, first.parents[1] / GGUFS[6]] == sorted(first.parents[1].rglob("*.*"))
    assert download(hub, f"{REPO}:Q8_0") == first
    assert download(hub, f"{REPO}:Q4_K_M", **OFFLINE) == file


def test_a_tag_picks_one_of_a_folder_s_gguf_files(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    for name in GGUFS:
        (tmp_path / name).touch()
    for tag, index in ("F16", 3), ("bf16", 2), ("Q8_0", 5), ("Model-Q4_K_S.gguf", 1):
        assert locate(f"{tmp_path}:{tag}") == tmp_path / GGUFS[index]
    assert locate(str(tmp_path / "Q8_0")) == tmp_path / GGUFS[5]
    for end, named in ("", "several"), (":Q4_K", "ends in Q4_K: .*Q4_K_M"), ("/x.gguf", "no file"):
        with pytest.raises(LoadError, match=named):
            locate(f"{tmp_path}{end}")


def test_a_mistyped_folder_is_named(tmp_path):
    with pytest.raises(LoadError, match="modle is no folder"):
        locate(str(tmp_path / "modle"))


def test_an_unknown_quantization_is_refused_before_any_weights_or_code_are_fetched(hub, tmp_path):
    save_random(tmp_path / "m", "gpt_oss", head_dim=16, num_local_experts=4)
    config = json.loads((path := tmp_path / "m/config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "hqq"}}))
    hub.push(tmp_path / "m")
    done = python(hub, "-m", "latentgate", "serve", "--port", "0", "--model", REPO)
    assert done.returncode == 1
    assert "quantized with quant_method hqq" in done.stderr.splitlines()[-1]
    assert not hub.fetched(".safetensors")
    assert all(REPO in path or "models" not in path for path in hub.paths)


def test_a_pinned_model_beside_an_image_model(hub, tmp_path, cluster):
    """Its config names a kernel on the hub, and one flag holds the defaults of both models."""
    save_random(tmp_path / "m", "bloom")
    config = json.loads((path := tmp_path / "m/config.json").read_text())
    path.write_text(json.dumps(config | {"attn_implementation": "kernels-community/flash-attn2"}))
    commit = hub.push(tmp_path / "m", "v1")
    defaults = json.dumps({"do_sample": False, "max_new_tokens": 9, "num_inference_steps": 2})
    models = "--model", f"{REPO}@v1", "--model", str(DEMO)
    server = cluster.serve(*models, "--generation-config", defaults, env=hub.env)
    assert not [path for path in hub.paths if "kernels" in path]

    pools = server.http.get("/v1/status").json()["pools"]
    revisions = {pool["model"]: [each["revision"] for each in pool["workers"]] for pool in pools}
    assert revisions == {f"{REPO}@v1": [commit], str(DEMO): [None]}
    assert commit[:7] in python(hub, "-m", "latentgate", "status", "--url", server.url).stdout

    chat = {"messages": [{"role": "user", "content": "Hi"}], "extra_body": {"ignore_eos": True}}
    one, two = (
        server.openai.chat.completions.create(model=m, **chat) for m in (REPO, f"{REPO}@v1")
    )
    assert one.choices[0].message.content == two.choices[0].message.content
    assert one.usage.completion_tokens == 9
    drawn = [
        server.openai.images.generate(prompt="a bag", extra_body={"seed": 1, **more})
        .data[0]
        .b64_json
        for more in ({}, {"num_inference_steps": 2})
    ]
    assert drawn[0] == drawn[1]


SDXL = """sd_xl_base_1.0 sd_xl_offset_example-lora_1.0 text_encoder/model text_encoder/model.fp16
    unet/diffusion_pytorch_model unet/diffusion_pytorch_model.fp16 vae/diffusion_pytorch_model.fp16
    unet/diffusion_pytorch_model.non_ema vae_1_0/diffusion_pytorch_model safety_checker/model
    text_encoders/t5xxl_fp16 text_encoder_2/model-00001-of-00002 text_encoder_2/model-00002-of-00002
    text_encoder_2/model.fp16-00001-of-00002 text_encoder_2/model.fp16-00002-of-00002""".split()
PARTS = "text_encoder", "text_encoder_2", "unet", "vae", "safety_checker"
PIPELINE = {f"{name}.safetensors": name.encode() for name in SDXL} | {
    "model_index.json": json.dumps({name: ["library", "Class"] for name in PARTS}).encode()
}


def weights_in(folder):
    return {path.read_text() for path in folder.rglob("*.safetensors")}


def test_a_pipeline_downloads_the_parts_that_load_in_one_variant(hub):
    hub.push(PIPELINE)
    folder = download(hub)
    assert weights_in(folder) == {SDXL[i] for i in (2, 4, 6, 11, 12)}
    assert download(hub, **OFFLINE) == folder
    assert download(hub, f"{REPO}:{SDXL[0]}.safetensors").read_text() == SDXL[0]
    assert "has no other.safetensors" in download(hub, f"{REPO}:other.safetensors")


def test_a_gpu_takes_sixteen_bits_unless_another_variant_is_at_hand(tmp_path):
    def needed(**options):
        names = needed_files(tmp_path, list(PIPELINE), sixteen_bits=True, **options)
        return {name.removesuffix(".safetensors") for name in names} - {"model_index.json"}

    (tmp_path / "model_index.json").write_bytes(PIPELINE["model_index.json"])
    assert needed() == {SDXL[i] for i in (3, 5, 6, 13, 14)}
    for name in SDXL[2], SDXL[11]:  # the second is one shard of two
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.safetensors").touch()
    assert needed(replaced=["unet"]) == {SDXL[i] for i in (2, 6, 13, 14)}


@pytest.mark.slow
def test_a_single_file_downloads_only_what_it_lacks(hub, tmp_path):
    from safetensors.torch import save_file

    from tests.image import checkpoints, originals

    pipeline = checkpoints.save("sd1.5", tmp_path / "base")
    tensors = originals.whole_checkpoint(pipeline)
    kept = {name: each for name, each in tensors.items() if not name.startswith("first_stage")}
    save_file(kept, file := tmp_path / "tuned.safetensors")
    hub.repo = "stable-diffusion-v1-5/stable-diffusion-v1-5"
    hub.push(tmp_path / "base")
    script = (
        "from latentgate.worker.engines import EngineSettings, load_engine;"
        f"print(load_engine({str(file)!r}, EngineSettings(device='cpu')).info.kind)"
    )
    done = python(hub, "-c", script)
    assert done.stdout.strip() == "image", done.stderr
    assert {Path(path).parent.name for path in hub.fetched(".safetensors")} == {"vae"}
