"""The image engine as it runs on a GPU, against diffusers. On a CPU a graph is a plain call."""

from threading import Event

import pytest
import torch

from latentgate_models.contract import Done
from latentgate_models.image import gpu
from latentgate_models.image.components import Components
from latentgate_models.image.engine import ImageEngine
from latentgate_models.image.families import find_family
from latentgate_models.image.io.async_output import AsyncDecoder
from latentgate_models.image.load import load_image_engine
from latentgate_models.image.lora.adapters import Adapters
from tests.gpu.oracle import paint
from tests.image import checkpoints
from tests.image.drawing import distance, job, pictures, pixels, run
from tests.ops.backends import ON_GPU

PROMPT = "A cab, black"


def in_torch(folder):
    """With diffusers' networks, as on a GPU."""
    components = Components(folder)
    components.native = False
    return components


def engine_on(device, folder):
    if device == "gpu":
        return load_image_engine(folder, device="cuda")
    components = in_torch(folder)
    family = find_family(components)(components)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "GRAPH_PASSES", 10)
        patch.setattr(gpu, "WARMUP_RUNS", 1)
        gpu.accelerate(family, Adapters())
    return ImageEngine(family, async_decoder=AsyncDecoder())


def check_latents(folder, device, name, size):
    """Five images make ten passes of SD3, and nine of FLUX leave a bucket's last pass idle."""
    pipeline, count = checkpoints.save(name, folder), 5 if name == "sd3.5" else 9
    engine, decoded = engine_on(device, folder), []
    decode, family = engine.family.autoencoder.decode, engine.family
    family.autoencoder.decode = lambda latents: decoded.extend(latents.cpu()) or decode(latents)
    jobs = [
        job(PROMPT, id=str(i), seed=i, size=(size, size), num_inference_steps=2 + (i == count - 1))
        for i in range(count)
    ]
    assert all(isinstance(log[-1], Done) for log in run(engine, *jobs))
    ours = torch.stack([decoded[0], decoded[-1]])

    def theirs():
        pair = (0, 2), (count - 1, 3)
        latents = [paint(pipeline, PROMPT, size, *each, output_type="latent") for each in pair]
        return torch.stack(latents).float().cpu()

    exact, allowed = theirs(), 1e-4
    if device == "gpu":  # the yardstick is how far diffusers itself moves in bf16
        pipeline.to("cuda", family.dtype)
        allowed = 2 * (theirs() - exact).norm() / exact.norm()
    assert (ours - exact).norm() / exact.norm() <= min(allowed, 0.1)


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
@pytest.mark.parametrize("name", ["sd3.5", "flux-schnell"])
def test_latents_on_graphs(tmp_path, monkeypatch, device, name):
    if name == "flux-schnell":
        monkeypatch.setattr("latentgate_models.image.families.flux.NATIVE", 16)
    check_latents(tmp_path, device, name, 32)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("device", [ON_GPU])
@pytest.mark.parametrize("name", ["sd3.5", "flux-schnell"])
def test_latents_on_compiled_blocks_at_a_size_with_no_graph(tmp_path, monkeypatch, device, name):
    monkeypatch.setattr(gpu, "COMPILED_PARAMETERS", 0)
    check_latents(tmp_path, device, name, 24)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    checkpoints.save("sd3", folder := tmp_path_factory.mktemp("sd3"))
    components = in_torch(folder)
    return find_family(components)(components)


def test_denoising_goes_on_while_an_image_is_decoded(family, monkeypatch):
    short = job(id="short", num_inference_steps=1)
    long = job(id="long", num_inference_steps=4, progress=True, seed=1)
    expected = run(ImageEngine(family), short, long)
    engine, go, decode = (
        ImageEngine(family, async_decoder=AsyncDecoder()),
        Event(),
        family.autoencoder.decode,
    )
    monkeypatch.setattr(family.autoencoder, "decode", lambda x: go.wait(60) and decode(x))
    for each in short, long:
        engine.add(engine.prepare(each, []))
    assert [event for _ in range(3) for _, event in engine.step()] == expected[1][:3]
    for each in short, long:
        engine.cancel(each.id)
    go.set()  # the cancelled attempt's picture must not reach the job that takes its name
    for log, other in zip(run(engine, short, long), expected, strict=True):
        assert list(map(type, log)) == list(map(type, other))
        assert distance(pixels(pictures(log)[0].data), pixels(pictures(other)[0].data)) <= 1


def test_small_images_leave_room_for_more_jobs(family):
    engine = ImageEngine(family, pixels=2 * 32 * 32, async_decoder=AsyncDecoder())
    rooms = []
    for i in range(6):
        rooms.append(engine.room())
        engine.add(engine.prepare(job(id=str(i), size=(16, 16)), []))
    assert rooms == [2, 1, 1, 1, 1, 0]


def test_the_batch_is_what_the_spare_memory_holds(family, monkeypatch):
    peaks = iter([1100, 1400])  # of drawing and of decoding, over weights of 1000
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: next(peaks))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 1000)
    monkeypatch.setattr(gpu, "spare_bytes", lambda *_: 1400)
    assert gpu.fitting_pixels(family, 1.0) == 3 * 32 * 32
