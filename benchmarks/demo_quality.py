"""How often `demo` draws what it is asked for: python -m benchmarks.demo_quality

The judge is a convolutional classifier of grey Fashion-MNIST that shares nothing with `demo`.
"""

import logging
import math
import random
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from torch import Tensor, nn
from torch.nn import functional as F

from latentgate_models.image.engine import ImageEngine
from latentgate_models.image.load import load_image_engine
from latentgate_models.loader.hub import DEMO
from latentgate_models.training.data import COLOURS, GARMENTS, HELD_OUT, Fashion
from latentgate_models.training.loop import fit
from tests.image.drawing import job, pictures, pixels, run

PROMPTS = 200
SETTINGS = {
    "defaults": {},
    "no guidance": {"guidance_scale": 1},
    "classifier guidance alone": {"guidance_scale": 1, "clip_guidance_scale": 1},
}


def train_judge(data: Fashion, file: Path) -> nn.Module:
    torch.manual_seed(0)
    judge = nn.Sequential(
        *(nn.Conv2d(1, 24, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(24, 48, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Dropout(0.3), nn.Linear(48 * 64, 128), nn.ReLU(), nn.Linear(128, len(GARMENTS))),
    )

    def losses(step: int) -> dict[str, Tensor]:
        rows = torch.randint(len(data), (64,))
        return {"class": F.cross_entropy(judge(data.greys[rows] / 255), data.garments[rows])}

    file.parent.mkdir(exist_ok=True)
    fit(judge, losses, steps=4000, rate=2e-3, file=file)
    return judge


def verdicts(
    engine: ImageEngine, judge: nn.Module, pairs: list[tuple[str, str]], **fields: Any
) -> tuple[np.ndarray, np.ndarray]:
    """For each pair, whether the garment and the colour came out right."""
    jobs = [job(f"a {c} {g}", id=str(i), seed=i, **fields) for i, (c, g) in enumerate(pairs)]
    drawn = np.stack([pixels(pictures(log)[0].data) for log in run(engine, *jobs)]) / 255
    images = torch.from_numpy(drawn).float()  # [prompts, 32, 32, 3]
    garments = judge(images.amax(3)[:, None]).argmax(1)  # every tint has one full channel
    tints = F.normalize(torch.tensor(list(COLOURS.values())))
    colours = (images.mean((1, 2)) @ tints.T).argmax(1)
    return (
        garments.numpy() == [GARMENTS.index(garment) for _, garment in pairs],
        colours.numpy() == [list(COLOURS).index(colour) for colour, _ in pairs],
    )


def main(
    model: Path = DEMO,
    data: Path = Path("/usr/share/datasets/fashion-mnist"),
    prompts: int = PROMPTS,
) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    judge, test = train_judge(Fashion(data), Path("runs/judge.pt")), Fashion(data, "t10k")
    guesses = torch.cat([judge(part / 255).argmax(1) for part in test.greys.split(500)])
    print(f"the judge on real test images: {(guesses == test.garments).float().mean():.1%}")

    every = list(product(COLOURS, GARMENTS))
    random.Random(0).shuffle(every)
    pairs = [every[i % len(every)] for i in range(prompts)]
    unseen = np.array([pair in HELD_OUT for pair in pairs])
    engine = load_image_engine(model)
    for name, fields in SETTINGS.items():
        garment, colour = verdicts(engine, judge, pairs, **fields)
        print(
            f"{name}: garment {garment.mean():.1%}, colour {colour.mean():.1%} of {prompts}; "
            f"{unseen.sum()} held out: {garment[unseen].mean():.1%} and {colour[unseen].mean():.1%}"
        )

    jobs = [job(f"a {c} {g}", id=str(i), seed=i) for i, (c, g) in enumerate(pairs)]
    exact = None
    for tolerance in 0, 0.1, 0.2, 0.4:
        engine = load_image_engine(model, step_cache=tolerance)
        began = time.perf_counter()
        drawn = np.stack([pixels(pictures(log)[0].data) for log in run(engine, *jobs)])
        rate = prompts / (time.perf_counter() - began)
        exact = drawn if exact is None else exact
        error = np.median(np.square(drawn - exact).mean((1, 2, 3)))
        psnr = 10 * math.log10(255**2 / error) if error else math.inf
        garment = verdicts(engine, judge, pairs)[0].mean()
        print(
            f"--step-cache {tolerance}: {rate:.0f} images/s, {psnr:.1f} dB, garment {garment:.1%}"
        )


if __name__ == "__main__":
    typer.run(main)
