"""Mixed jobs through a real cluster, without and with faults, and clients that resume."""

import random
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from itertools import cycle, islice

import httpx2

from tests.processes import eventually
from tests.streams import frames
from tests.text.checkpoints import save_random

FAULTS = "kill a worker", "kill a gateway", "restart Redis", "freeze a worker"
DIGITS = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "minItems": 40}
KINDS = [
    {},
    {"n": 3},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.2, "stop": "never"},
    {"response_format": {"type": "json_object", "schema": DIGITS}, "ignore_eos": False, "n": 2},
    {"background": True},
    {"stream": False},
]


def mixed_jobs(model, count, images):
    for seed in range(count):
        if images and seed % 10 == 9:
            yield (
                "images/generations",
                {"model": "demo", "prompt": "a red bag", "seed": seed, "stream": True},
            )
        else:
            usual = {"model": model, "prompt": f"Job {seed}. " * (1 + seed % 9), "seed": seed}
            length = {"max_tokens": 150, "ignore_eos": True, "stream": True}
            yield "completions", usual | length | KINDS[seed % len(KINDS)]


class ChaosTest:
    def __init__(self, cluster, images=False):
        self.model, self.images = str(cluster.folder / "model"), images
        save_random(self.model, "llama")
        self.redis = cluster.redis("--appendonly", "yes")
        models = [self.model] * 2 + ["demo"] * images
        self.workers = [cluster.worker(self.redis.url, model, "--threads", 1) for model in models]
        known = [word for model in models for word in ("--model", model)]
        self.gateways = [
            cluster.gateway(self.redis.url, *known, "--job-timeout", 90) for _ in range(2)
        ]
        self.gateways[0].wait_for_workers(self.model, 2)
        self.http = httpx2.Client(timeout=120)
        self.random, self.seen = random.Random(0), Counter()

    def run(self, count, faults=0):
        """Each job's outputs, by choice. Jobs go in waves, and a fault is injected in each wave."""
        jobs, waves, futures = list(mixed_jobs(self.model, count, self.images)), max(faults, 1), []
        with ThreadPoolExecutor(12) as pool:
            for wave, fault in zip(range(waves), cycle(FAULTS)):
                own = jobs[wave * count // waves : (wave + 1) * count // waves]
                started = [pool.submit(self.run_job, *job) for job in own]
                futures += started
                if faults:
                    list(islice(as_completed(started), len(own) // 4))
                    self.seen["faults with jobs open"] += not all(f.done() for f in started)
                    self.inject(fault)
                eventually(partial(self.recovered, started), 200)
        return [future.result() for future in futures]

    def recovered(self, futures):
        """Whether all jobs are done and all processes back. One that starts without Redis exits."""
        for process in self.workers + self.gateways:
            if process.popen.poll() is not None:
                assert "Check --redis-url" in process.output().splitlines()[-1]
                process.start()
        live = [gateway.metric("latentgate_workers") for gateway in self.gateways]
        return min(live) >= len(self.workers) and all(future.done() for future in futures)

    def inject(self, fault):
        self.seen[fault] += 1
        if fault == "freeze a worker":
            worker = self.random.choice(self.workers)
            worker.signal(signal.SIGSTOP)
            time.sleep(7)  # past its lease
            worker.signal(signal.SIGCONT)
            return
        victims = {"kill a worker": self.workers, "kill a gateway": self.gateways}
        victim = self.random.choice(victims.get(fault, [self.redis]))
        victim.kill()
        victim.start()

    def run_job(self, path, body):
        """A job is sent again only if no gateway ever said that it had it."""
        job_id, received, deadline = None, [], time.monotonic() + 200
        for gateway in cycle(self.random.sample(self.gateways, 2)):
            assert time.monotonic() < deadline, f"{job_id} was lost"
            if job_id:
                last = {"last-event-id": received[-1][0]} if received else {}
                asking = self.http.stream(
                    "GET", f"{gateway.url}/v1/jobs/{job_id}/events", headers=last
                )
            else:
                asking = self.http.stream("POST", f"{gateway.url}/v1/{path}", json=body)
            with suppress(httpx2.TransportError), asking as response:
                assert response.status_code in (200, 202, 503), response.read()
                self.seen["streams resumed"] += bool(received) and response.is_success
                job_id = job_id or response.headers.get("x-request-id") if body["stream"] else None
                if response.status_code == 200 and not body["stream"]:
                    response.read()
                    return outputs([response.json()])
                if response.status_code == 200:
                    for frame in frames(response):
                        received.append(frame)
                    return outputs(data for _, data in received)
            time.sleep(0.1)
        return None

    def failovers(self):
        return sum(worker.output().count("requeued") for worker in self.workers)


def outputs(chunks):
    texts = defaultdict(str)
    for chunk in chunks:
        if chunk != "[DONE]":
            assert "error" not in chunk, chunk
            texts["image"] += chunk.get("b64_json", "")
            for choice in chunk.get("choices", []):
                texts[choice["index"]] += choice["text"] + (choice["finish_reason"] or "")
    assert any(texts.values())
    return dict(texts)
