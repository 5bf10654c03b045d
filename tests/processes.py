"""Real processes for tests: Redis, and the `latentgate` commands."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx2
import openai
import redis

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, timeout=30):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while True:
        with suppress(httpx2.TransportError, redis.ConnectionError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


class Process:
    def __init__(self, command, log, env=None):
        self.command, self.log, self.env = [str(word) for word in command], log, env or {}
        self.start()

    def start(self):
        env = {name: value for name, value in os.environ.items() if "LATENTGATE" not in name}
        with self.log.open("a") as log:
            self.popen = subprocess.Popen(
                self.command, stdout=log, stderr=log, cwd=ROOT, env=env | self.env
            )

    def signal(self, number):
        self.popen.send_signal(number)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def stop(self):
        self.signal(signal.SIGCONT)
        self.signal(signal.SIGTERM)
        try:
            return self.popen.wait(15)
        finally:
            self.kill()

    def output(self):
        return self.log.read_text()

    def wait_until(self, condition, timeout=240):
        def check():
            assert self.popen.poll() is None, self.output()
            return condition()

        return eventually(check, timeout)


class Redis(Process):
    def __init__(self, folder, *options):
        assert shutil.which("redis-server"), "tests need redis-server 7 or newer: run `make redis`"
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", decode_responses=True)
        base = ["--bind", "127.0.0.1", "--port", self.port, "--dir", folder, "--save", ""]
        super().__init__(["redis-server", *base, *options], folder / "redis.log")

    def start(self):
        seen = self.output().count("Ready to accept") if self.log.exists() else 0
        super().start()
        self.wait_until(lambda: self.output().count("Ready to accept") > seen)


class Server(Process):
    """`latentgate serve` or `latentgate gateway`, with an `openai` client and a plain one."""

    def __init__(self, command, log, env=None, key="none"):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        self.http = httpx2.Client(
            base_url=self.url, headers={"authorization": f"Bearer {key}"}, timeout=120
        )
        super().__init__([*command, "--port", self.port], log, env)

    def ready(self):
        self.wait_until(lambda: self.http.get("/ready").status_code == 200)
        return self

    def wait_for_workers(self, model, count=1):
        self.wait_until(
            lambda: any(
                each["id"] == model and each["workers"] == count
                for each in self.http.get("/v1/models").json().get("data", [])
            )
        )

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


class Cluster:
    """Starts processes, and stops them all at the end of a `with`."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            with suppress(subprocess.TimeoutExpired):
                process.stop()

    def redis(self, *options):
        folder = self.folder / f"redis-{len(self.processes)}"
        folder.mkdir()
        return self._keep(Redis(folder, *options))

    def serve(self, *arguments, **options):
        return self._start(Server, "serve", *arguments, **options).ready()

    def gateway(self, url, *arguments, **options):
        return self._start(Server, "gateway", "--redis-url", url, *arguments, **options).ready()

    def worker(self, url, model, *arguments, **options):
        return self._start(
            Process, "worker", "--redis-url", url, "--model", model, *arguments, **options
        )

    def _start(self, kind, command, *arguments, module="latentgate", **options):
        log = self.folder / f"{command}-{len(self.processes)}.log"
        return self._keep(kind([sys.executable, "-m", module, command, *arguments], log, **options))

    def _keep(self, process):
        self.processes.append(process)
        return process
