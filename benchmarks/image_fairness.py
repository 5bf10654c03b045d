"""Seconds for one `demo` image, alone and while another key fills the engine with long jobs.

python -m benchmarks.image_fairness
"""

import statistics
import time

from latentgate_models.contract import Done, Job
from latentgate_models.contract.image import ImageRequest
from latentgate_models.image.load import load_image_engine
from latentgate_models.loader.hub import DEMO

PROMPT = "a red sneaker"
FLOOD = ImageRequest(PROMPT, n=16, num_inference_steps=1000, clip_guidance_scale=1)


def main() -> None:
    engine = load_image_engine(DEMO)

    def seconds() -> float:
        began = time.perf_counter()
        engine.step()  # a job that arrives just as a step starts waits for all of it
        engine.add(engine.prepare(Job("b", "demo", ImageRequest(PROMPT), 0, "b"), []))
        while not any(isinstance(event, Done) for _, event in engine.step()):
            pass
        return time.perf_counter() - began

    for name, flooding in ("alone", 0), ("beside two jobs of n: 16 with CLIP guidance", 2):
        for i in range(flooding):
            engine.add(engine.prepare(Job(f"a{i}", "demo", FLOOD, i, "a"), []))
        times = [seconds() for _ in range(3)]
        print(f"{name}: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")


if __name__ == "__main__":
    main()
