"""The image parts of `benchmarks.gpu`. Both sides start from new prompts.

latentgate ends with PNG files. diffusers ends earlier, with pixels in memory.
"""

import gc
import time
from typing import Any

import diffusers as d
import numpy as np
import torch
import transformers as t
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu import Bench
from latentgate_models.contract.image import Size
from latentgate_models.image.load import load_image_engine
from tests.gpu.oracle import paint
from tests.image import checkpoints
from tests.image.drawing import job, pictures, pixels, run

# name -> (pixels a side, each request's steps)
LOADS = {"sd3.5": (512, [20, 24, 28, 32] * 4), "flux": (1024, [4])}
TINY = {"sd3.5": ("sd3.5", 32, [2, 3]), "flux": ("flux-schnell", 32, [4])}


def clip(kind: Any, width: int, layers: int) -> list[Any]:
    config = checkpoints.clip(kind).config
    config.hidden_size = config.projection_dim = width
    config.intermediate_size, config.num_attention_heads = 4 * width, width // 64
    config.num_hidden_layers = layers
    return [kind(config).bfloat16(), checkpoints.clip_tokenizer()]


def t5() -> list[Any]:
    sizes = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    config = t.T5Config(**sizes, feed_forward_proj="gated-gelu")
    return [t.T5EncoderModel(config).bfloat16(), checkpoints.t5_tokenizer()]


def vae(scale: float, shift: float) -> Any:
    return d.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        latent_channels=16,
        scaling_factor=scale,
        shift_factor=shift,
        use_quant_conv=False,
        use_post_quant_conv=False,
    ).bfloat16()


def sd35_medium() -> Any:
    transformer = d.SD3Transformer2DModel(
        num_layers=24,
        num_attention_heads=24,
        caption_projection_dim=1536,
        pos_embed_max_size=384,
        dual_attention_layers=tuple(range(13)),
        qk_norm="rms_norm",
    ).bfloat16()
    kind, scheduler = t.CLIPTextModelWithProjection, d.FlowMatchEulerDiscreteScheduler(shift=3.0)
    text_encoders = *clip(kind, 768, 12), *clip(kind, 1280, 32), *t5()
    return d.StableDiffusion3Pipeline(transformer, scheduler, vae(1.5305, 0.0609), *text_encoders)


def flux_schnell() -> Any:
    transformer = d.FluxTransformer2DModel().bfloat16()  # first, since it is 48 GB until rounded
    text_encoders = *clip(t.CLIPTextModel, 768, 12), *t5()
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=1.0)
    return d.FluxPipeline(scheduler, vae(0.3611, 0.1159), *text_encoders, transformer)


def saved_pipeline(bench: Bench, name: str) -> Any:
    if bench.tiny:
        return checkpoints.save(TINY[name][0], bench.folder)

    def build() -> Any:
        with torch.device(bench.device):
            return {"sd3.5": sd35_medium, "flux": flux_schnell}[name]().to(bench.device)

    checkpoints.BUILDERS["full size"] = build
    return checkpoints.save("full size", bench.folder)


def prompt(number: int, request: int) -> str:
    return f"a cab, {number}, {request}"


def compare(bench: Bench, name: str) -> None:
    side, steps = TINY[name][1:] if bench.tiny else LOADS[name]
    rounds = 1 if len(steps) > 2 else 5
    expected, flops = in_turn(bench, name, side, steps, rounds)
    gc.collect()  # two copies of FLUX would not fit
    torch.cuda.empty_cache()
    began = time.perf_counter()
    engine = load_image_engine(bench.folder, device=bench.device)
    bench.note(f"{name} start, s", time.perf_counter() - began)

    def draw(number: int, count: int | None = None, size: Size = (side, side)) -> list[bytes]:
        jobs = [
            job(prompt(number, i), id=str(i), seed=i, size=size, num_inference_steps=n)
            for i, n in enumerate(steps[:count])
        ]
        return [pictures(log)[0].data for log in run(engine, *jobs)]

    ours = pixels(draw(-1, 8)[0])
    error, unrelated = (np.abs(ours - each).mean() for each in expected)
    assert error < 0.25 * unrelated, f"{error} from diffusers' image, {unrelated} from another"
    seconds = bench.seconds(draw, rounds)
    bench.note(f"{name}, images/s", len(steps) / seconds)
    bench.note(f"{name}, TFLOP/s", flops * sum(steps) / seconds / 1e12)  # of the denoiser alone
    odd = side * 3 // 4, side * 5 // 4  # it has no graph, and nothing has run at this size
    first = bench.seconds(lambda _: draw(-2, 1, odd), rounds=1)
    bench.note(f"{name} first image at {odd[0]}x{odd[1]}, s", first)


def in_turn(
    bench: Bench, name: str, side: int, steps: list[int], rounds: int
) -> tuple[list[np.ndarray], int]:
    """Times diffusers. Returns its first image, one of another seed, and a step's operations."""
    pipeline = saved_pipeline(bench, name)

    def draw(number: int, i: int, seed: int) -> np.ndarray:
        return np.asarray(paint(pipeline, prompt(number, i), side, seed, steps[i]))

    expected = [draw(-1, 0, seed) for seed in (0, 1)]
    seconds = bench.seconds(lambda number: [draw(number, i, i) for i in range(len(steps))], rounds)
    bench.note(f"{name} diffusers, images/s", len(steps) / seconds)
    return expected, operations(pipeline, side, 3) - operations(pipeline, side, 2)


def operations(pipeline: Any, side: int, steps: int) -> int:
    with FlopCounterMode(display=False) as counter:
        paint(pipeline, "a", side, 0, steps, output_type="latent")
    return counter.get_total_flops()
