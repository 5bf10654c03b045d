"""The `latentgate` command with engines whose output a test chooses: `python -m tests.scripted`.

The model `counter` needs no tensor library, so its workers start at once. Any other model is a
tokenizer's folder under the real text engine, with a network that says what its prompt dictates.
"""

import os
import signal
import time
from collections import deque
from pathlib import Path

from latentgate import launch, supervisor
from latentgate.cli import app
from latentgate_models.contract import Done, ModelInfo, RequestError
from latentgate_models.contract.text import Delta, Logprob


def counted(seed, count):
    return "".join(f"{seed + i} " for i in range(count))


class AcceleratorError(RuntimeError):
    """As torch names a CUDA fault."""


def cuda_fault(*_):
    Counter.prepare = cuda_fault  # it lasts as long as the process
    raise AcceleratorError("CUDA error: an illegal memory access was encountered")


PREPARE_FAULTS = {
    "prepare-hangs": lambda: time.sleep(600),
    "prepare-exhausts": lambda: bytearray(2**60),
    "prepare-faults": cuda_fault,
}


class Counter:
    """Counts up from the seed. Words of the prompt make it misbehave at its third token."""

    def __init__(self, capacity, adapters, kind="text"):
        self.info = ModelInfo(kind, capacity, 100_000, adapters)
        self.jobs = {}
        self.pace = float(os.environ.get("PACE", 0.01))

    def prepare(self, job, log):
        if job.request.prompts == ["refuse"]:
            raise RequestError("Refused.", "prompt")
        self.misbehave_in_prepare(*str(job.request.prompts[0]).partition(" ")[::2])
        return job, deque(range(sum(isinstance(e, Delta) for e in log), job.request.max_tokens))

    def add(self, prepared):
        self.jobs[prepared[0].id] = prepared

    def cancel(self, job_id):
        self.jobs.pop(job_id, None)

    def room(self):
        return self.info.capacity - len(self.jobs)

    def backlogged(self):
        """When it is full, it still takes one job of each tenant that has none here."""
        return {job.tenant for job, _ in self.jobs.values()}

    def step(self):
        events = []
        for job, left in list(self.jobs.values()):
            request, prompt = job.request, job.request.prompts[0]
            if left and left[0] == 2:
                self.misbehave(prompt)
            if left:
                i = left.popleft()
                text = "x" * 10_000 if prompt == "wide" else f"{job.seed + i} "
                text = f"{os.getpid()} " if prompt == "who" else text
                text = str(job.seeded) if prompt == "seeded" else text
                delta = Delta(0, i, text, finish=None if left else "length")
                if request.logprobs is not None:
                    top = [(b" %d" % (i % 999 + k), -k / 7) for k in range(request.logprobs)]
                    delta.logprob = Logprob(text.encode(), -1 / 7, top)
                events.append((job.id, delta))
            if not left:
                events.append((job.id, Done(1, request.max_tokens)))
                del self.jobs[job.id]
        if self.jobs:
            time.sleep(self.pace)
        return events

    def misbehave_in_prepare(self, word, path):
        """With a path, only until that file exists."""
        if word not in PREPARE_FAULTS or (path and Path(path).exists()):
            return
        if path:
            Path(path).touch()
        PREPARE_FAULTS[word]()

    def misbehave(self, prompt):
        if prompt == "die":
            os._exit(1)
        if prompt == "stall":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # as in a native call
            time.sleep(8)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        if prompt == "raise" or (prompt == "greedy" and len(self.jobs) > 1):
            raise MemoryError(prompt)


def load_engine(model, settings, share=1.0):
    if model.startswith("SIG"):
        signal.raise_signal(signal.Signals[model])
    if model == "counter":
        return Counter(settings.max_sequences or 64, tuple(settings.adapters(model)))
    if model in ("embedding", "rerank"):  # only to be listed
        return Counter(1, (), model)
    from tests.parrot import parrot_engine

    return parrot_engine(Path(model))


if "GPUS" in os.environ:
    supervisor.count_gpus = lambda: int(os.environ["GPUS"])
launch.load_engine = supervisor.load_engine = load_engine
if __name__ == "__main__":
    app()
