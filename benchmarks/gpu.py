"""Checks, then times, the GPU path on random weights of real shapes: python -m benchmarks.gpu

It needs no network. Each part runs in a process of its own, so one that fails or runs out of time
loses only its own figures. `--tiny` tries the script itself, with small models on a CPU.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import torch
import typer

# name -> (module, function, model), in the order that they run
PARTS = {
    "1b": ("gpu_text", "engine", "1b"),
    "8b": ("gpu_text", "engine", "8b"),
    "flux": ("gpu_images", "compare", "flux"),
    "sd3.5": ("gpu_images", "compare", "sd3.5"),
    "1b-transformers": ("gpu_text", "baseline", "1b"),
    "8b-transformers": ("gpu_text", "baseline", "8b"),
    "1b-http": ("gpu_text", "http", "1b"),
    "8b-fp8": ("gpu_text", "engine", "8b-fp8"),
    "8b-int4": ("gpu_text", "engine", "8b-int4"),
    "qwen3-30b-a3b": ("gpu_text", "engine", "qwen3-30b-a3b"),
    "qwen3.5-9b": ("gpu_text", "engine", "qwen3.5-9b"),
    "z-image": ("gpu_images", "compare", "z-image"),
    "qwen-image": ("gpu_images", "compare", "qwen-image"),
    "flux-fp8": ("gpu_images", "compare", "flux fp8"),
    "flux-24gb": ("gpu_images", "compare", "flux 24gb"),
}
# (figure, what it is divided by)
RATIOS = [
    *(
        (f"{name} one stream, TB/s", "copy, TB/s")
        for name in ("1b", "8b", "8b-fp8", "8b-int4", "qwen3-30b-a3b", "qwen3.5-9b")
    ),
    *(
        pair
        for name in ("1b", "8b")
        for pair in [
            (f"{name} batch, TFLOP/s", "matmul, TFLOP/s"),
            (f"{name} batch, tokens/s", f"{name} transformers, tokens/s"),
            (f"{name} seeded stream, tokens/s", f"{name} one stream, tokens/s"),
            (f"{name} seeded batch, tokens/s", f"{name} batch, tokens/s"),
        ]
    ),
    ("1b HTTP single, tokens/s", "1b one stream, tokens/s"),
    ("1b HTTP batch, tokens/s", "1b batch, tokens/s"),
    *(
        pair
        for name in ("sd3.5", "flux", "z-image", "qwen-image", "flux fp8", "flux 24gb")
        for pair in [
            (f"{name}, TFLOP/s", "matmul, TFLOP/s"),
            (f"{name}, images/s", f"{name} diffusers, images/s"),
        ]
    ),
]


@dataclass
class Bench:
    tiny: bool
    folder: Path  # for checkpoints
    figures: Path

    @property
    def device(self) -> str:
        return "cpu" if self.tiny else "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.tiny else torch.bfloat16

    def seconds(self, work: Callable[[int], object], rounds: int = 3) -> float:
        """The median time. `work` is told the round, so that no cache can answer it."""
        times = []
        for number in range(rounds):
            self._wait()
            began = time.perf_counter()
            work(number)
            self._wait()
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    def note(self, name: str, value: float) -> None:
        print(f"{name}: {value:.4g}", flush=True)
        with self.figures.open("a") as file:
            print(json.dumps({name: value}), file=file)

    def _wait(self) -> None:
        if not self.tiny:
            torch.cuda.synchronize()


def ceilings(bench: Bench) -> None:
    side = 256 if bench.tiny else 8192
    a = torch.randn(16, side, side, device=bench.device, dtype=bench.dtype)
    b = torch.empty_like(a)
    copy = bench.seconds(lambda _: [b.copy_(a) for _ in range(8)], 5) / 8
    bench.note("copy, TB/s", 2 * a.nbytes / copy / 1e12)  # read and written
    matmul = bench.seconds(lambda _: [torch.mm(x, a[0].T, out=b[0]) for x in a], 5) / len(a)
    bench.note("matmul, TFLOP/s", 2 * side**3 / matmul / 1e12)


def report(figures: dict[str, float]) -> None:
    print("\n| Figure | Value |\n|---|---|")
    for name, value in figures.items():
        print(f"| {name} | {value:.4g} |")
    print("\n| Figure | Over | Ratio |\n|---|---|---|")
    for name, base in RATIOS:
        if name in figures and base in figures:
            print(f"| {name} | {base} | {figures[name] / figures[base]:.2f} |")


def main(
    only: str = typer.Option(",".join(PARTS), help="Parts to run, with commas between."),
    minutes: float = typer.Option(9.5, help="Whatever is unfinished by then is stopped."),
    tiny: bool = False,
    within: Path | None = typer.Option(None, hidden=True),  # noqa: B008
) -> None:
    if unknown := set(only.split(",")) - PARTS.keys():
        raise typer.BadParameter(f"{min(unknown)} is none of {', '.join(PARTS)}")
    if within:
        module, function, model = PARTS[only]
        torch.manual_seed(0)
        bench = Bench(tiny, within, within.parent / "figures")
        getattr(import_module(f"benchmarks.{module}"), function)(bench, model)
        return
    if not (tiny or torch.cuda.is_available()):
        sys.exit("torch finds no GPU; --tiny tries the script without one")
    deadline, unfinished = time.monotonic() + 60 * minutes, []
    print(
        "A trial on a CPU, whose figures mean nothing," if tiny else torch.cuda.get_device_name(),
        "with torch",
        torch.__version__,
    )
    with tempfile.TemporaryDirectory() as root:
        figures = Path(root, "figures")
        ceilings(Bench(tiny, Path(root), figures))
        torch.cuda.empty_cache()
        for part in only.split(","):
            began = time.monotonic()
            with tempfile.TemporaryDirectory(dir=root) as folder:
                command = [sys.executable, "-m", "benchmarks.gpu", "--only", part]
                command += ["--within", folder, *["--tiny"] * tiny]
                # `timeout` also ends the servers that the part started.
                limited = ["timeout", "-k", "5", f"{deadline - began:.1f}", *command]
                if deadline - began < 1 or subprocess.run(limited).returncode:
                    unfinished.append(part)
            print(f"{part} took {time.monotonic() - began:.0f} s", flush=True)
        lines = map(json.loads, figures.read_text().splitlines())
        report({name: value for line in lines for name, value in line.items()})
    if unfinished:
        sys.exit(f"failed or out of time: --only {','.join(unfinished)}")


if __name__ == "__main__":
    typer.run(main)
