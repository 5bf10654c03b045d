"""Which worker gets which device."""

from types import SimpleNamespace

import pytest
import torch

from latentgate import supervisor
from latentgate.settings import EngineSettings
from latentgate.supervisor import placements
from latentgate.worker import devices, engines
from latentgate_models.contract import LoadError
from latentgate_models.ops.cuda.memory import spare_bytes
from tests.ops.backends import ON_GPU


@pytest.mark.parametrize(
    ("gpus", "device", "expected"),
    [
        (0, "auto", [("a", "auto", 0.5), ("b", "auto", 0.5)]),
        (1, "auto", [("a", "cuda:0", 0.5), ("b", "cuda:0", 0.5)]),
        (2, "auto", [("a", "cuda:0", 1), ("b", "cuda:1", 1)]),
        (3, "cuda", [("a", "cuda:0", 1), ("b", "cuda:1", 1), ("a", "cuda:2", 1)]),
        (3, "cuda:1", [("a", "cuda:1", 0.5), ("b", "cuda:1", 0.5)]),
        (3, "cpu", [("a", "cpu", 0.5), ("b", "cpu", 0.5)]),
    ],
)
def test_placements(monkeypatch, gpus, device, expected):
    monkeypatch.setattr(supervisor, "count_gpus", lambda: gpus)
    assert placements(["a", "b"], device) == expected


@pytest.mark.parametrize("_", [ON_GPU])
def test_the_driver_and_torch_count_alike(_):
    assert supervisor.count_gpus() == torch.cuda.device_count() > 0


@pytest.mark.parametrize(
    ("build", "init_error", "expected"),
    [("2.11+cu128", 0, 3), ("2.11+cpu", 0, 0), ("2.11", 100, 0)],
)
def test_gpus_count_only_if_the_driver_starts_and_torch_can_use_them(
    monkeypatch, build, init_error, expected
):
    driver = SimpleNamespace(
        cuInit=lambda flags: init_error,
        cuDeviceGetCount=lambda count: setattr(count._obj, "value", 3),
    )
    monkeypatch.setattr(supervisor.ctypes, "CDLL", {"libcuda.so.1": driver}.get)
    monkeypatch.setattr(supervisor, "version", {"torch": build}.get)
    assert supervisor.count_gpus() == expected


def test_serve_starts_a_worker_on_every_gpu(cluster):
    options = {"module": "tests.scripted", "env": {"GPUS": "3"}}
    server = cluster.serve("--model", "counter", "--max-sequences", 1, **options)
    server.wait_for_workers("counter", 3)
    ask = {"model": "counter", "prompt": "who", "max_tokens": 10_000, "stream": True}
    streams = [server.openai.completions.create(**ask) for _ in range(3)]
    assert len({next(stream).choices[0].text for stream in streams}) == 3
    for stream in streams:
        stream.close()


def test_a_worker_is_told_whether_the_caller_chose_the_seed(cluster):
    client = cluster.serve("--model", "counter", module="tests.scripted").openai
    ask = {"model": "counter", "prompt": "seeded", "max_tokens": 1}
    told = [client.completions.create(**ask, seed=seed).choices[0].text for seed in (0, -1, None)]
    assert told == ["True", "False", "False"]


def test_what_a_device_cannot_do_is_refused(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(LoadError, match=r"cuda:99, but torch .* finds \d+ GPUs"):
        engines.load_engine(str(tmp_path), EngineSettings(device="cuda:99"))
    monkeypatch.setattr(devices, "take_device", lambda _: "mps")
    with pytest.raises(LoadError, match="fp8 is for NVIDIA GPUs"):
        engines.load_engine(str(tmp_path), EngineSettings(kv_cache_dtype="fp8"))
    with pytest.raises(LoadError, match="int8 is for CPUs"):
        engines.load_engine(str(tmp_path), EngineSettings(quantize="int8"))


@pytest.mark.parametrize("device", ["auto", "cuda:0"])
def test_a_driver_too_old_for_torch_is_one_line(monkeypatch, device):
    driver = SimpleNamespace(cuDriverGetVersion=lambda out: setattr(out._obj, "value", 12040))
    monkeypatch.setattr(supervisor.ctypes, "CDLL", {"libcuda.so.1": driver}.get)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(LoadError, match=r"^the NVIDIA driver supports CUDA 12.4, .* needs 13.0: "):
        devices.take_device(device)
    assert devices.take_device("cpu") == "cpu"
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert devices.take_device("auto") in ("cpu", "cuda:0")


@pytest.mark.parametrize(("free", "share", "spare"), [(60, 1, 60), (60, 0.5, 24), (10, 0.5, 10)])
def test_a_model_keeps_within_its_share_and_what_is_free(monkeypatch, free, share, spare):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 80))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 16)
    assert spare_bytes(torch.device("cuda"), share) == spare
