"""Workers, gateways and Redis fail under running streams."""

import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx2
import openai
import psutil
import pytest

from tests.processes import eventually
from tests.scripted import counted
from tests.streams import frames, text_of

SCRIPTED = {"module": "tests.scripted"}


@pytest.fixture
def redis(cluster):
    return cluster.redis("--appendonly", "yes")


@pytest.fixture
def gateway(cluster, redis):
    return cluster.gateway(redis.url, "--model", "counter", "--keep-alive", 1)


@pytest.fixture
def start_worker(cluster, redis):
    return lambda *arguments: cluster.worker(redis.url, "counter", *arguments, **SCRIPTED)


def complete(server, prompt="go", tokens=200, seed=7, **options):
    return server.openai.completions.create(
        model="counter", prompt=prompt, max_tokens=tokens, seed=seed, **options
    )


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_a_stream_outlives_its_worker(gateway, start_worker, blow):
    first = start_worker()
    stream = complete(gateway, stream=True)
    text = text_of(islice(stream, 20))
    start_worker()
    first.signal(blow)
    text += text_of(islice(stream, 100))
    first.signal(signal.SIGCONT)  # a frozen worker wakes, and must not write
    assert text + text_of(stream) == counted(7, 200)
    if blow == signal.SIGTERM:
        assert first.popen.wait() == 0


def test_a_draining_worker_hands_back_even_mid_step(gateway, start_worker):
    worker = start_worker()
    with complete(gateway, "stall", stream=True) as stream:
        next(stream), next(stream)
        worker.signal(signal.SIGTERM)
        eventually(lambda: gateway.metric("latentgate_jobs", state="waiting") == 1)
        assert worker.popen.poll() is None
        assert worker.popen.wait() == 0


def test_a_full_redis_refuses_new_jobs_and_drains(cluster, redis, start_worker):
    gateway = cluster.gateway(redis.url, "--model", "counter", "--max-stored-mb", 64)
    redis.client.config_set("maxmemory", "8mb")
    body = {"model": "counter", "prompt": "x" * 500_000, "background": True}
    statuses = [gateway.http.post("/v1/completions", json=body).status_code for _ in range(20)]
    assert (statuses[0], statuses[-1]) == (202, 503)
    assert gateway.output().count("reached its maxmemory") == 1
    refused = gateway.metric("latentgate_jobs_refused_total", reason="store_full")
    assert refused == statuses.count(503)
    eventually(lambda: gateway.metric("latentgate_store_limit_bytes") == 8 << 20)
    eventually(lambda: gateway.metric("latentgate_store_used_bytes") > 6 << 20)
    start_worker()
    eventually(lambda: gateway.metric("latentgate_jobs") == 0)


def test_an_adapters_job_never_runs_on_the_base_model(gateway, start_worker):
    old = start_worker("--lora", "sql=.")
    gateway.wait_for_workers("sql")
    old.stop()
    body = {"model": "sql", "prompt": "go"}
    path = gateway.http.post("/v1/completions", json=body | {"background": True}).headers[
        "location"
    ]
    start_worker()
    assert (
        "has the adapter 'sql'"
        in eventually(lambda: gateway.http.get(path).json().get("error"))["message"]
    )
    gateway.wait_for_workers("counter")
    assert gateway.http.post("/v1/completions", json=body).status_code == 404


def test_a_long_step_keeps_its_lease(gateway, start_worker):
    workers = start_worker(), start_worker()
    assert text_of(complete(gateway, "stall", 5, stream=True)) == counted(7, 5)
    assert not any("requeued" in worker.output() for worker in workers)


def test_a_job_that_kills_workers_fails_alone(cluster):
    server = cluster.serve("--model", "counter", **SCRIPTED)
    bystander = complete(server, tokens=300, stream=True)
    with pytest.raises(openai.UnprocessableEntityError, match="failed 4 times"):
        complete(server, "die")
    assert text_of(bystander) == counted(7, 300)
    assert server.output().count("restarting the worker") >= 4


def test_running_out_of_memory_shrinks_the_batch_or_fails_one_job(gateway, start_worker):
    worker = start_worker()
    bystander = complete(gateway, stream=True)
    with pytest.raises(openai.APIError, match="more memory"):
        text_of(complete(gateway, "raise", stream=True))
    assert complete(gateway, "greedy", 9).choices[0].text == counted(7, 9)
    assert text_of(bystander) == counted(7, 200)
    assert "MemoryError" in worker.output()
    assert worker.popen.poll() is None


def test_redis_restarts_under_running_and_waiting_jobs(redis, gateway, start_worker):
    start_worker("--max-sequences", 1)
    running = complete(gateway, stream=True)
    text = text_of(islice(running, 20))
    body = {"model": "counter", "prompt": "go", "seed": 3, "background": True}
    waiting = gateway.http.post("/v1/completions", json=body).headers["location"]
    redis.kill()
    assert gateway.http.get("/ready").status_code == 503
    assert gateway.http.get("/health").status_code == 200
    refusal = gateway.http.post("/v1/completions", json=body)
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    redis.start()
    assert text + text_of(running) == counted(7, 200)
    result = eventually(lambda: gateway.http.get(waiting).json().get("result"))
    assert result["choices"][0]["text"] == counted(3, 16)


def test_a_job_that_redis_forgot_fails_clearly(redis, gateway, start_worker):
    start_worker()
    stream = complete(gateway, stream=True)
    redis.client.flushall()
    with pytest.raises(openai.APIError, match="no longer stored"):
        text_of(stream)
    assert complete(gateway, tokens=3).choices[0].text == counted(7, 3)


def test_a_client_resumes_through_another_gateway(cluster, redis, gateway, start_worker):
    start_worker()
    other, seen = cluster.gateway(redis.url), []
    body = {"model": "counter", "prompt": "go", "seed": 7, "max_tokens": 200, "stream": True}
    with (
        pytest.raises(httpx2.TransportError),
        gateway.http.stream("POST", "/v1/completions", json=body) as response,
    ):
        for frame in frames(response):
            seen.append(frame)
            if len(seen) == 20:
                gateway.kill()
    path = f"/v1/jobs/{response.headers['x-request-id']}/events"
    seen += frames(other.http.get(path, headers={"last-event-id": seen[-1][0]}))
    assert seen == list(frames(other.http.get(path)))
    assert "".join(data["choices"][0]["text"] for _, data in seen[:-1]) == counted(7, 200)
    assert list(frames(other.http.get(path, headers={"last-event-id": seen[-1][0]}))) == []
    assert other.http.get(path, headers={"last-event-id": "999-1"}).status_code == 400


def test_a_job_that_nobody_resumes_is_cancelled(cluster, redis, gateway):
    doomed = cluster.gateway(
        redis.url, "--model", "counter", "--resume-window", 2, "--keep-alive", 0.1
    )
    stream = complete(doomed, stream=True)
    assert gateway.metric("latentgate_jobs") == 1
    doomed.kill()
    eventually(lambda: gateway.metric("latentgate_jobs") == 0)
    state = gateway.http.get(f"/v1/jobs/{stream.response.headers['x-request-id']}").json()
    assert state["error"]["code"] == "deadline_exceeded"


@pytest.mark.parametrize("command", ["gateway", "serve"])
def test_sigterm_lets_open_streams_finish(cluster, gateway, start_worker, command):
    start_worker()
    server = gateway if command == "gateway" else cluster.serve("--model", "counter", **SCRIPTED)
    stream = complete(server, stream=True)
    children = psutil.Process(server.popen.pid).children()
    server.signal(signal.SIGTERM)
    assert text_of(stream) == counted(7, 200)
    assert server.popen.wait() == 0
    eventually(lambda: all(map(has_exited, children)))
    assert "Traceback" not in server.output()


def test_workers_do_not_outlive_a_killed_server(cluster):
    server = cluster.serve("--model", "counter", **SCRIPTED)
    children = psutil.Process(server.popen.pid).children()
    server.kill()
    assert children
    eventually(lambda: all(map(has_exited, children)))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_work_spreads_by_capacity(gateway, start_worker):
    big, small = start_worker("--max-sequences", 60), start_worker("--max-sequences", 20)
    gateway.wait_for_workers("counter", 2)
    complete(gateway, tokens=150)  # meanwhile each hears of the other
    with ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda _: complete(gateway, "who").choices[0].text, range(16))
        owners = [int(reply.split()[0]) for reply in replies]
    assert 10 <= owners.count(big.popen.pid) <= 13
    assert 3 <= owners.count(small.popen.pid) <= 6
