"""Queueing, cancelling and background jobs, on both transports."""

import json
import socket

import openai
import psutil
import pytest

from latentgate.broker.gateway_client import PAGE
from tests.processes import eventually
from tests.scripted import counted
from tests.streams import frames, text_of

BODY = {"model": "counter", "prompt": "go", "seed": 7}
ENDLESS = BODY | {"max_tokens": 99_999}


@pytest.fixture(scope="module", params=["redis", "local"])
def started(request, module_cluster):
    redis = ["--redis-url", module_cluster.redis().url] if request.param == "redis" else []
    limits = "--max-sequences 1 --max-queue 2 --keep-alive 0.2 --result-ttl 3".split()
    keys = "--api-key ann --api-key bob".split()
    limits += ["--resume-window", "3600"]  # so only a cancellation frees the worker in time
    arguments = "--model", "counter", *redis, *limits, *keys
    return module_cluster.serve(*arguments, module="tests.scripted", key="ann")


@pytest.fixture
def server(started):
    yield started
    eventually(lambda: started.metric("latentgate_jobs") == 0)


def background(server, body, key="ann"):
    headers = {"authorization": f"Bearer {key}"}
    return server.http.post("/v1/completions", json=body | {"background": True}, headers=headers)


@pytest.fixture
def blocker(server):
    """A job that fills the worker."""
    path = background(server, ENDLESS).headers["location"]
    eventually(lambda: server.http.get(path).json()["status"] == "running")
    yield path
    server.http.delete(path)


def send_raw(server, body):
    connection = socket.create_connection(("127.0.0.1", server.port))
    data = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(data)}\r\n"
    connection.sendall(f"{head}authorization: Bearer ann\r\n\r\n{data}".encode())
    return connection


def test_a_background_job_is_kept_and_then_expires(server):
    accepted = background(server, BODY)
    assert (accepted.status_code, accepted.json()["status"]) == (202, "queued")
    path = f"/v1/jobs/{accepted.json()['id']}"
    *chunks, done = frames(server.http.get(f"{path}/events"))
    assert "".join(data["choices"][0]["text"] for _, data in chunks) == counted(7, 16)
    assert done[1] == "[DONE]"
    state = server.http.get(path).json()
    assert state["status"] == "completed"
    assert openai.types.Completion(**state["result"]).choices[0].text == counted(7, 16)
    eventually(lambda: server.http.get(path).status_code == 404)


@pytest.mark.parametrize("tokens", [PAGE - 2, 2 * PAGE])
def test_a_long_result_is_whole(server, tokens):
    path = background(server, BODY | {"max_tokens": tokens}).headers["location"]
    result = eventually(lambda: server.http.get(path).json().get("result"))
    assert result["choices"][0]["text"] == counted(7, tokens)


def test_deleting_cancels_and_then_erases(server, blocker):
    assert server.http.delete(blocker).json()["status"] == "cancelled"
    assert server.http.get(blocker).json()["status"] == "cancelled"
    assert server.openai.completions.create(**BODY).choices[0].text == counted(7, 16)
    assert server.http.delete(blocker).json()["status"] == "deleted"
    assert server.http.get(blocker).status_code == 404


def test_a_key_sees_only_its_own_jobs(server, blocker):
    for method, path in ("GET", blocker), ("DELETE", blocker), ("GET", f"{blocker}/events"):
        response = server.http.request(method, path, headers={"authorization": "Bearer bob"})
        assert response.status_code == 404
    assert server.http.get(blocker).json()["status"] == "running"


def test_a_flood_gets_429_and_starves_no_other_key(server, blocker):
    flood = [background(server, ENDLESS) for _ in range(3)]
    assert [each.status_code for each in flood] == [202, 202, 429]
    assert flood[2].headers["retry-after"] == "1"
    other = background(server, BODY, "bob").headers["location"]
    server.http.delete(blocker)
    eventually(lambda: server.http.get(flood[0].headers["location"]).json()["status"] == "running")
    server.http.delete(flood[0].headers["location"])
    headers = {"authorization": "Bearer bob"}
    eventually(lambda: server.http.get(other, headers=headers).json()["status"] == "completed")
    server.http.delete(flood[1].headers["location"])


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels_a_running_job(server, stream):
    with send_raw(server, ENDLESS | {"stream": stream}):
        eventually(lambda: server.metric("latentgate_jobs", state="running") == 1)
    assert server.openai.completions.create(**BODY, timeout=30).choices[0].text == counted(7, 16)


def test_hanging_up_cancels_a_waiting_job(server, blocker):
    with send_raw(server, ENDLESS):
        eventually(lambda: server.metric("latentgate_jobs", state="waiting") == 1)
    eventually(lambda: server.metric("latentgate_jobs", state="waiting") == 0)


def test_a_waiting_stream_is_kept_alive(server, blocker):
    with send_raw(server, BODY | {"stream": True}) as connection:
        eventually(lambda: b": keep-alive" in connection.recv(9999))
    stream = server.openai.completions.create(**BODY, stream=True)
    server.http.delete(blocker)
    assert text_of(stream) == counted(7, 16)


def test_a_workers_refusal_is_a_real_status_even_for_a_stream(module_cluster):
    server = module_cluster.serve("--model", "counter", module="tests.scripted")
    with pytest.raises(openai.BadRequestError, match="Refused"):
        server.openai.completions.create(**BODY | {"prompt": "refuse"}, stream=True)


def test_a_reader_that_never_reads_costs_little_and_holds_up_nobody(cluster):
    redis = cluster.redis()
    gateway = cluster.gateway(redis.url, "--model", "counter", "--api-key", "ann", key="ann")
    cluster.worker(redis.url, "counter", module="tests.scripted", env={"PACE": "0.0002"})
    memory = psutil.Process(gateway.popen.pid).memory_info
    before = memory().rss
    with send_raw(gateway, BODY | {"prompt": "wide", "max_tokens": 15_000, "stream": True}):
        eventually(lambda: redis.client.info("memory")["used_memory"] > 140e6, 120)
        assert gateway.openai.completions.create(**BODY).choices[0].text == counted(7, 16)
        assert memory().rss - before < 50e6


def test_a_model_with_no_worker_queues_until_its_deadline(cluster):
    redis = cluster.redis()
    gateway = cluster.gateway(redis.url, "--model", "counter", "--job-timeout", 1)
    with pytest.raises(openai.InternalServerError, match="deadline") as caught:
        gateway.openai.completions.create(**BODY)
    assert caught.value.status_code == 504
    with pytest.raises(openai.NotFoundError, match=r"no model 'other'.*\['counter'\]"):
        gateway.openai.completions.create(**BODY | {"model": "other"})
