"""A worker that hangs, freezes or faults, in a step or while it prepares a job."""

import subprocess
import sys

import httpx2
import openai
import psutil
import pytest

from latentgate.supervisor import _cause_of_death
from tests.processes import ROOT, eventually, free_port
from tests.scripted import counted

SCRIPTED = {"module": "tests.scripted"}


@pytest.fixture(scope="module")
def server(module_cluster):
    return module_cluster.serve("--model", "counter", "--stall-timeout", 3, **SCRIPTED)


def complete(server, prompt="go", client=None):
    create = (client or server.openai).with_options(timeout=60).completions.create
    return create(model="counter", prompt=prompt, max_tokens=3, seed=7).choices[0].text


def worker_of(server):
    return psutil.Process(int(complete(server, "who").split()[0]))


def test_a_hung_prepare_holds_up_no_other_job_and_fails_health(cluster):
    redis, port = cluster.redis(), free_port()
    gateway = cluster.gateway(
        redis.url, "--model", "counter", env={"LATENTGATE_API_KEY": "a,b"}, key="a"
    )
    cluster.worker(redis.url, "counter", "--stall-timeout", 2, "--metrics-port", port, **SCRIPTED)
    hang = {"model": "counter", "prompt": "prepare-hangs", "background": True}
    gateway.http.post("/v1/completions", json=hang)
    assert complete(gateway) == counted(7, 3)
    for _ in range(10):
        gateway.http.post("/v1/completions", json=hang)
    eventually(lambda: httpx2.get(f"http://127.0.0.1:{port}/health").text == "503 Stalled")
    assert complete(gateway, client=gateway.openai.with_options(api_key="b")) == counted(7, 3)


@pytest.mark.parametrize(
    ("fault", "replaced"), [("exhausts", False), ("faults", True), ("hangs", True)]
)
def test_a_job_outlives_a_fault_in_prepare(server, tmp_path, fault, replaced):
    before = worker_of(server)
    assert complete(server, f"prepare-{fault} {tmp_path / 'once'}") == counted(7, 3)
    assert (tmp_path / "once").exists()
    assert (worker_of(server) != before) == replaced


def test_a_job_that_never_fits_in_memory_fails_alone(server):
    with pytest.raises(openai.UnprocessableEntityError, match="more memory"):
        complete(server, "prepare-exhausts")
    assert complete(server) == counted(7, 3)


def test_serve_replaces_a_frozen_worker(server):
    worker_of(server).suspend()
    assert complete(server) == counted(7, 3)
    assert "frozen for 3 s" in server.output()


def test_serve_replaces_a_worker_that_hangs_in_a_step(server):
    before = worker_of(server)
    body = {"model": "counter", "prompt": "stall", "background": True}
    job = server.http.post("/v1/completions", json=body).headers["location"]
    eventually(lambda: not before.is_running())
    server.http.delete(job)
    assert complete(server) == counted(7, 3)


def test_memory_is_blamed_for_a_death_only_when_it_is_the_cause():
    command = [sys.executable, "-m", "tests.scripted", "serve", "--port", "0", "--model", "SIGUSR1"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=120)
    assert "died while loading, of signal" in result.stderr
    assert "memory" not in result.stderr
    assert "memory" not in _cause_of_death(-9, oom_killer_ran=False)
    assert "want of memory" in _cause_of_death(-9, oom_killer_ran=True)
