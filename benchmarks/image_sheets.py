"""Draws the uncurated sheets in docs/pictures: python -m benchmarks.image_sheets NAME"""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import typer
from PIL import Image, ImageDraw

from latentgate_models.contract import Job
from latentgate_models.image.load import load_image_engine
from latentgate_models.image.sampling.samplers import SAMPLERS
from latentgate_models.loader.hub import locate
from latentgate_models.training.data import COLOURS, GARMENTS, HELD_OUT
from tests.image.drawing import job, pictures, run

CELL, LEFT, TOP = 64, 110, 22
SUBJECTS = ["red sneaker", "blue dress", "yellow bag", "green coat", "white shirt", "orange boot"]


def sheet(
    model: str, rows: Sequence[str], columns: Sequence[str], jobs: Sequence[Job]
) -> Image.Image:
    """`jobs` fill it row by row."""
    page = Image.new("RGB", (LEFT + CELL * len(columns), TOP + CELL * len(rows)))
    pen = ImageDraw.Draw(page)
    for i, log in enumerate(run(load_image_engine(locate(model)), *jobs)):
        row, column = divmod(i, len(columns))
        picture = Image.open(io.BytesIO(pictures(log)[0].data))
        place = LEFT + CELL * column, TOP + CELL * row
        page.paste(picture.resize((CELL, CELL), Image.Resampling.NEAREST), place)
        if (rows[row], columns[column]) in HELD_OUT:
            pen.text(place, "*", font_size=18)
    for i, name in enumerate(rows):
        pen.text((8, TOP + CELL * (i + 0.5)), name, anchor="lm", font_size=13)
    for i, name in enumerate(columns):
        pen.text((LEFT + CELL * (i + 0.5), TOP / 2), name, anchor="mm", font_size=11)
    return page


def main(name: Literal["demo", "samplers-demo", "samplers-cifar"]) -> None:
    if name == "demo":
        prompts = [f"a {colour} {garment}" for colour in COLOURS for garment in GARMENTS]
        jobs = [job(prompt, id=prompt, seed=seed) for seed, prompt in enumerate(prompts)]
        page = sheet("demo", list(COLOURS), GARMENTS, jobs)
    else:
        cifar = name == "samplers-cifar"
        jobs = [
            job(f"a {subject}", id=f"{s} {i}", seed=i, sampler=s, num_inference_steps=steps)
            for s in SAMPLERS
            for steps in [200 if cifar and s == "ddpm" else 50 if cifar else 20]
            for i, subject in enumerate(SUBJECTS)
        ]
        columns = [f"seed {i}" for i in range(len(SUBJECTS))] if cifar else SUBJECTS
        page = sheet("google/ddpm-cifar10-32" if cifar else "demo", list(SAMPLERS), columns, jobs)
    page.save(Path("docs/pictures") / f"{name}.png", optimize=True)


if __name__ == "__main__":
    typer.run(main)
