"""The image parts of `benchmarks.gpu`. Both sides start from new prompts.

latentgate ends with PNG files. diffusers ends earlier, with pixels in memory.
"""

import gc
import time
from pathlib import Path
from typing import Any, NamedTuple

import diffusers as d
import numpy as np
import torch
import transformers as t
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu import Bench
from latentgate_models.contract.image import Size
from latentgate_models.image.load import load_image_engine
from tests.gpu.oracle import paint
from tests.image import checkpoints
from tests.image.drawing import job, pictures, pixels, run

CARD_BYTES = 23.2 * 2**30  # what a 24 GB card leaves beside CUDA's context


class Load(NamedTuple):
    tiny: str  # the small checkpoint that stands in for it
    side: int
    steps: list[int]  # of each request
    ours: dict[str, Any] = {}  # further fields of a request
    theirs: dict[str, Any] = {}  # the same, as the pipeline takes them


UNGUIDED = {"guidance_scale": 0.0}
LOADS = {
    "sd3.5": Load("sd3.5", 512, [20, 24, 28, 32] * 4),
    "flux": Load("flux-schnell", 1024, [4]),
    "z-image": Load("z-image", 1024, [8], UNGUIDED, UNGUIDED),
    "qwen-image": Load("qwen-image", 1024, [8], theirs={"negative_prompt": " "}),
}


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


def z_image() -> Any:
    transformer = d.ZImageTransformer2DModel(axes_lens=[1536, 512, 512]).bfloat16()
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    qwen = t.Qwen3Model(t.Qwen3Config(**sizes, num_key_value_heads=8)).bfloat16()
    scheduler, tokenizer = (
        d.FlowMatchEulerDiscreteScheduler(shift=3.0),
        checkpoints.qwen_tokenizer(),
    )
    return d.ZImagePipeline(scheduler, vae(0.3611, 0.1159), qwen, tokenizer, transformer)


def qwen_image() -> Any:
    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    text |= {"num_attention_heads": 28, "num_key_value_heads": 4}
    config = t.Qwen2_5_VLConfig(
        text_config=text | {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}},
        vision_config={"hidden_size": 1280, "out_hidden_size": 3584},
    )
    small = checkpoints.qwen_image()
    torch.set_default_dtype(torch.bfloat16)  # in float32 it is 115 GB
    networks = {
        "vae": d.AutoencoderKLQwenImage(),
        "text_encoder": t.Qwen2_5_VLForConditionalGeneration(config),
        "transformer": d.QwenImageTransformer2DModel(),
    }
    torch.set_default_dtype(torch.float32)
    return d.QwenImagePipeline(**small.components | networks)


FULL_SIZE = {
    "sd3.5": sd35_medium,
    "flux": flux_schnell,
    "z-image": z_image,
    "qwen-image": qwen_image,
}


def saved_pipeline(bench: Bench, model: str) -> Any:
    def build() -> Any:
        with torch.device(bench.device):
            return FULL_SIZE[model]().to(bench.device)

    return checkpoints.save(LOADS[model].tiny if bench.tiny else build, bench.folder)


def save_fp8(transformer: Any, file: Path) -> None:
    """The blocks' matrices in FP8, with a scale each."""
    tensors = {}
    for name, tensor in transformer.state_dict().items():
        if "blocks" in name and tensor.ndim == 2:
            scale = tensor.abs().max().float() / torch.finfo(torch.float8_e4m3fn).max
            tensors[f"{name}_scale"], tensor = scale.cpu(), (tensor / scale).to(torch.float8_e4m3fn)
        tensors[name] = tensor.cpu()
    save_file(tensors, file)


def prompt(number: int, request: int) -> str:
    return f"a cab, {number}, {request}"


def compare(bench: Bench, name: str) -> None:
    """`name` is a model, perhaps with `fp8` or `24gb` after it. diffusers has neither."""
    model, _, variant = name.partition(" ")
    load, options = LOADS[model], dict[str, Any]()
    load = load._replace(side=32 if model == "sd3.5" else 64, steps=[2, 3]) if bench.tiny else load
    side, steps, rounds = load.side, load.steps, 1 if len(load.steps) > 1 else 5
    pipeline = saved_pipeline(bench, model)
    expected, flops = in_turn(bench, name, pipeline, load, rounds)
    if variant == "fp8":
        options["files"] = {"transformer": bench.folder / "fp8.safetensors"}
        save_fp8(pipeline.transformer, options["files"]["transformer"])
    del pipeline
    gc.collect()  # two copies of FLUX would not fit
    torch.cuda.empty_cache()
    if limited := variant == "24gb" and not bench.tiny:
        options["share"] = CARD_BYTES / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(options["share"])  # any more fails the part
    began = time.perf_counter()
    engine = load_image_engine(bench.folder, device=bench.device, **options)
    bench.note(f"{name} start, s", time.perf_counter() - began)

    def draw(number: int, count: int | None = None, size: Size = (side, side)) -> list[bytes]:
        jobs = [
            job(prompt(number, i), id=str(i), seed=i, size=size, num_inference_steps=n, **load.ours)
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
    if limited:
        bench.note(f"{name} peak memory, GB", torch.cuda.max_memory_reserved() / 1e9)


def in_turn(
    bench: Bench, name: str, pipeline: Any, load: Load, rounds: int
) -> tuple[list[np.ndarray], int]:
    """Times diffusers. Returns its first image, one of another seed, and a step's operations."""
    side, steps = load.side, load.steps

    def draw(number: int, i: int, seed: int) -> np.ndarray:
        return np.asarray(paint(pipeline, prompt(number, i), side, seed, steps[i], **load.theirs))

    def operations(steps: int) -> int:
        with FlopCounterMode(display=False) as counter:
            paint(pipeline, "a", side, 0, steps, output_type="latent", **load.theirs)
        return counter.get_total_flops()

    expected = [draw(-1, 0, seed) for seed in (0, 1)]
    seconds = bench.seconds(lambda number: [draw(number, i, i) for i in range(len(steps))], rounds)
    bench.note(f"{name} diffusers, images/s", len(steps) / seconds)
    return expected, operations(3) - operations(2)
