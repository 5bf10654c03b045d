"""Mixed jobs through a real cluster, without and with faults, and clients that resume."""

import random
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle, islice

import httpx2

from tests.failover import Address, replica_of
from tests.processes import eventually
from tests.streams import frames
from tests.text.checkpoints import save_random

DURABLE = "--appendonly", "yes"
SHORT_CONTEXT = 180  # too short for most of the jobs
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
        self.cluster, self.redis = cluster, Address(cluster.redis(*DURABLE))
        models = [self.model] * 2 + ["demo"] * images
        self.workers = [self.start_worker(model) for model in models]
        flags = [word for model in (*models, "idle") for word in ("--model", model)]
        flags += "--job-timeout 120 --max-stored-mb 16 --api-key user --api-key flood".split()
        self.gateways = [cluster.gateway(self.redis.url, *flags, key="user") for _ in range(2)]
        self.gateways[0].wait_for_workers(self.model, 2)
        self.http = httpx2.Client(timeout=120, headers={"authorization": "Bearer user"})
        self.random, self.seen = random.Random(0), Counter()
        # Each sets a fault up, yields the function that injects it, and then clears up.
        self.faults = {
            "kill a worker": lambda: self.kill(self.random.choice(self.workers)),
            "kill a gateway": lambda: self.kill(self.random.choice(self.gateways)),
            "restart Redis": lambda: self.kill(self.redis.primary),
            "freeze a worker": self.freeze,
            "fail Redis over": self.fail_over,
            "flood": self.flood,
            "rolling update": self.rolling_update,
        }

    def start_worker(self, model, *flags):
        return self.cluster.worker(self.redis.url, model, "--threads", 1, *flags)

    def run(self, count, rounds=0):
        """Each job's outputs, by choice. Jobs go in waves, and a fault is injected in each wave."""
        jobs, futures = list(mixed_jobs(self.model, count, self.images)), []
        faults = list(self.faults) * rounds
        with ThreadPoolExecutor(12) as pool:
            if not faults:
                return list(pool.map(lambda job: self.run_job(*job), jobs))
            for wave, fault in enumerate(faults):
                own = jobs[wave * count // len(faults) : (wave + 1) * count // len(faults)]
                eventually(partial(self.recovered, []), 200)
                with self.faults[fault]() as inject:
                    started = [pool.submit(self.run_job, *job) for job in own]
                    futures += started
                    list(islice(as_completed(started), len(own) // 4))
                    self.seen["faults with jobs open"] += not all(f.done() for f in started)
                    inject()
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

    @contextmanager
    def kill(self, victim):
        yield lambda: (victim.kill(), victim.start())

    @contextmanager
    def freeze(self):
        def inject():
            worker = self.random.choice(self.workers)
            worker.signal(signal.SIGSTOP)
            time.sleep(7)  # past its lease
            worker.signal(signal.SIGCONT)

        yield inject

    @contextmanager
    def fail_over(self):
        old = self.redis.primary
        yield partial(self.redis.fail_over, replica_of(self.cluster, old, *DURABLE))
        old.stop()

    @contextmanager
    def flood(self):
        """Another key fills the workers with wide jobs, and then its quota with large ones."""
        post = partial(self.gateways[0].http.post, headers={"authorization": "Bearer flood"})
        body = {"model": self.model, "prompt": "go", "ignore_eos": True, "background": True}
        wide = body | {"n": 128, "max_tokens": 400}
        responses = [post("/v1/completions", json=wide) for _ in range(12)]

        def inject():
            for model in [self.model] * 10 + ["idle"] * 20:  # with no worker, jobs stay stored
                large = body | {"model": model, "prompt": "x" * 1_000_000}
                responses.append(post("/v1/completions", json=large))

        yield inject
        self.seen["flood refused"] += sum(each.status_code == 429 for each in responses)
        for each in 2 * [each for each in responses[::-1] if each.is_success]:
            self.gateways[0].http.delete(each.headers["location"], **post.keywords)

    @contextmanager
    def rolling_update(self):
        """One worker gives way to one with a shorter context, and that is rolled back."""
        old, new = self.workers[0], self.start_worker(self.model, "--context-length", SHORT_CONTEXT)
        self.gateways[0].wait_for_workers(self.model, 3)
        self.workers[0] = new
        yield old.stop
        new.stop()
        self.seen["jobs passed on"] += new.output().count("job passed on")
        old.start()
        self.workers[0] = old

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
