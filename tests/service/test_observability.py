"""Metrics, probes and logs, of gateways and of workers."""

import json
import logging
import shlex
import signal
import sys
from itertools import islice

import httpx2
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from latentgate import logs
from latentgate.worker.faults import short_of_memory
from latentgate_models.contract import LoadError
from tests.processes import eventually, free_port
from tests.streams import text_of

BODY = {"model": "counter", "prompt": "my diary", "max_tokens": 20}
PASSWORD = "p@ss/w:rd %41#?"


class Worker:
    def __init__(self, cluster, redis, *arguments, **options):
        port = free_port()
        arguments = "--metrics-port", port, *arguments
        self.process = cluster.worker(
            redis.url, "counter", *arguments, module="tests.scripted", **options
        )
        self.http = httpx2.Client(base_url=f"http://127.0.0.1:{port}")
        self.process.wait_until(lambda: self.http.get("/ready").is_success)

    def metric(self, name):
        return sum(each.value for each in samples(self.http) if each.name == name)


def samples(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def parsed(line):
    return dict(field.split("=", 1) for field in shlex.split(line))


def story(process, request_id):
    lines = map(parsed, process.output().splitlines())
    return [line for line in lines if line.get("request_id") == request_id]


@pytest.fixture(scope="module")
def metrics_port():
    return free_port()


@pytest.fixture(scope="module")
def server(module_cluster, metrics_port):
    arguments = "--model", "counter", "--api-key", "ann", "--metrics-port", metrics_port
    return module_cluster.serve(*arguments, module="tests.scripted", key="ann")


def test_serve_reports_for_its_workers_and_counts_background_jobs(server):
    def output():
        return server.metric("latentgate_worker_tokens_total", kind="output")

    before, gaps = output(), server.metric("latentgate_time_between_tokens_seconds_count")
    server.http.post("/v1/completions", json=BODY | {"background": True})
    server.openai.completions.create(**BODY)
    eventually(lambda: output() == before + 40)
    assert 10 <= server.metric("latentgate_time_between_tokens_seconds_count") - gaps <= 19
    steps = server.metric("latentgate_worker_batch_size_count")
    assert steps < server.metric("latentgate_worker_batch_size_sum") == output()


def test_a_client_cannot_multiply_series(server):
    def probe(word):
        server.http.get(f"/{word}")
        server.http.get(f"/v1/jobs/{word}")
        server.http.get(f"/v1/models/{word}")
        server.http.post("/v1/completions", json=BODY | {"model": word})
        server.http.request(word, "/v1/completions", headers={"authorization": f"Bearer {word}"})
        return {(each.name, *sorted(each.labels.items())) for each in samples(server.http)}

    probe("GET")
    assert probe("PUT") == probe("PATCH")
    name = "latentgate_http_responses_total"
    assert server.metric(name, route="/v1/jobs/{job_id}", status="404") == 3
    assert server.metric(name, route="none", status="401") == 3


def test_the_metrics_port_needs_no_key_and_opens_nothing_else(server, metrics_port):
    http = httpx2.Client(base_url=f"http://127.0.0.1:{metrics_port}")
    assert "latentgate_broker_up 1.0" in http.get("/metrics").text
    assert http.get("/ready").status_code == 200
    assert http.post("/v1/completions", json=BODY).status_code == 404
    claim = {"host": f"127.0.0.1:{metrics_port}"}
    assert httpx2.get(f"{server.url}/metrics", headers=claim).status_code == 401
    assert httpx2.get(f"{server.url}/v1/status").status_code == 401


def test_one_id_follows_a_job_through_a_failover(cluster):
    redis = cluster.redis("--requirepass", PASSWORD)
    env = {"LATENTGATE_REDIS_PASSWORD": PASSWORD}
    gateway, first = cluster.gateway(redis.url, env=env), Worker(cluster, redis, env=env)
    gateway.wait_for_workers("counter")
    stream = gateway.openai.completions.create(**BODY | {"max_tokens": 100}, stream=True)
    text_of(islice(stream, 5))
    assert first.process.stop() == 0
    second = Worker(cluster, redis, env=env)
    text_of(stream)

    request_id = stream.response.headers["x-request-id"]
    assert [each["msg"] for each in story(gateway, request_id)] == ["job accepted", "job delivered"]
    assert story(first.process, request_id)[0]["replayed"] == "0"
    claimed, finished = story(second.process, request_id)
    assert int(claimed["replayed"]) > 5
    assert (finished["msg"], finished["status"]) == ("job finished", "200")
    assert second.metric("latentgate_worker_failovers_total") == 1
    for process in gateway, first.process, second.process:
        assert "diary" not in process.output()
        assert "w:rd" not in process.output()


def test_a_workers_probes_and_errors(cluster):
    redis = cluster.redis()
    gateway = cluster.gateway(redis.url, "--model", "counter")
    worker = Worker(cluster, redis, "--stall-timeout", 2)
    with pytest.raises(openai.UnprocessableEntityError):
        gateway.openai.completions.create(**BODY | {"prompt": "raise"})
    assert worker.metric("latentgate_worker_errors_total") >= 4

    redis.kill()
    eventually(lambda: worker.http.get("/ready").text == "503 No Redis")
    assert worker.http.get("/health").status_code == 200
    eventually(lambda: gateway.metric("latentgate_broker_up") == 0)
    redis.start()
    gateway.ready().http.post(
        "/v1/completions", json=BODY | {"prompt": "stall", "background": True}
    )
    eventually(lambda: worker.http.get("/health").text == "503 Stalled")


def start_loading(cluster, load, *arguments):
    """A worker whose model loads by evaluating `load`."""
    script = cluster.folder / "loader.py"
    script.write_text(
        "import time\nfrom latentgate import cli, launch\n"
        f"launch.load_engine = lambda *_: {load}\ncli.app()"
    )
    env = {"PYTHONPATH": str(cluster.folder)}
    return cluster.worker(cluster.redis().url, "big", *arguments, module="loader", env=env)


def test_a_loading_worker_is_alive_but_not_ready_and_heeds_sigterm(cluster):
    port = free_port()
    worker = start_loading(cluster, "time.sleep(99)", "--metrics-port", port)
    worker.wait_until(lambda: httpx2.get(f"http://127.0.0.1:{port}/health").is_success)
    assert httpx2.get(f"http://127.0.0.1:{port}/ready").text == "503 Loading"
    worker.signal(signal.SIGTERM)
    assert worker.popen.wait() == 0


def test_too_little_memory_takes_one_line(cluster):
    worker = start_loading(cluster, "bytearray(2**60)")
    assert worker.popen.wait() == 1
    assert worker.output().splitlines()[-1].startswith("latentgate: there is too little memory")
    assert "Traceback" not in worker.output()


def test_torchs_and_the_systems_want_of_memory_are_recognised_and_nothing_else():
    import mmap

    import torch

    for allocate in (lambda size: torch.empty(size, dtype=torch.uint8), lambda n: mmap.mmap(-1, n)):
        with pytest.raises(LoadError, match="too little memory for big"), short_of_memory("big"):
            allocate(2**60)
    with pytest.raises(RuntimeError, match="negative"), short_of_memory("big"):
        torch.empty(-1)


def test_a_log_line_is_one_line_and_leaves_out_an_exceptions_text():
    message = 'a "b"\nlevel=error \x1b[2J'
    try:
        raise ExceptionGroup("", [KeyError("my diary")])
    except ExceptionGroup:
        record = logging.LogRecord("", logging.ERROR, "", 0, message, (), sys.exc_info())
    line = logs.Logfmt().format(record)
    assert line.isprintable()
    assert f" msg={json.dumps(message)} error=KeyError" in line
    assert "diary" not in line
