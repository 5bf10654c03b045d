"""Unlike workers serve one model, and processes of other releases share their Redis."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import openai
import pytest

from tests.processes import eventually
from tests.scripted import counted

PREFIX = "latentgate:v1:"
BODY = {"model": "counter", "prompt": "go", "seed": 7}


@pytest.fixture(scope="module")
def redis(module_cluster):
    return module_cluster.redis()


@pytest.fixture(scope="module")
def gateway(module_cluster, redis):
    return module_cluster.gateway(redis.url, "--model", "counter")


@pytest.fixture
def start_worker(cluster, redis):
    return lambda *arguments: cluster.worker(
        redis.url, "counter", *arguments, module="tests.scripted"
    )


def test_jobs_find_the_worker_with_their_adapter(gateway, start_worker):
    start_worker(), start_worker("--lora", "sql=.")
    gateway.wait_for_workers("sql", 2)
    with ThreadPoolExecutor(20) as pool:
        body = BODY | {"model": "sql"}
        replies = pool.map(lambda _: gateway.openai.completions.create(**body), range(20))
        assert {reply.choices[0].text for reply in replies} == {counted(7, 16)}
    for _ in range(4):  # whichever worker is the last to refuse
        with pytest.raises(openai.BadRequestError, match="Refused"):
            gateway.openai.completions.create(**body | {"prompt": "refuse"})


def announce(redis, name, seconds, **heartbeat):
    redis.client.hset(f"{PREFIX}workers", name, json.dumps({"worker": name, **heartbeat}))
    redis.client.zadd(f"{PREFIX}listed", {name: time.time() + seconds})


def test_a_field_of_a_later_release_waits_for_its_workers_or_fails(redis, gateway, start_worker):
    body = {"model": "counter", "messages": [{"role": "user", "content": "go"}], "background": True}
    job_id = gateway.http.post("/v1/chat/completions", json=body).json()["id"]
    job = json.loads(redis.client.hget(f"{PREFIX}job:{job_id}", "job"))
    job["request"]["max_tokens"] = 3
    job["request"]["prompts"][0]["videos"] = ["..."]
    redis.client.hset(f"{PREFIX}job:{job_id}", "job", json.dumps(job))
    later = {"model": "counter", "card": {"kind": "text", "capacity": 1}, "running": 0}
    announce(redis, "later", 600, **later, fingerprint="later")
    start_worker()
    assert gateway.openai.completions.create(**BODY).choices[0].text == counted(7, 16)
    assert gateway.http.get(f"/v1/jobs/{job_id}").json()["status"] == "queued"
    announce(redis, "later", 0, **later)
    error = eventually(lambda: gateway.http.get(f"/v1/jobs/{job_id}").json().get("error"))
    assert "$.request.prompts[].videos" in error["message"]


def test_a_heartbeat_of_an_unknown_kind_is_skipped(redis, gateway, start_worker):
    announce(redis, "v", 600, model="film", card={"kind": "video", "capacity": 1}, running=0)
    worker = start_worker()
    gateway.wait_for_workers("counter")
    assert "film" not in [model.id for model in gateway.openai.models.list()]
    reply = gateway.openai.completions.create(**BODY, max_tokens=150)
    assert reply.choices[0].text == counted(7, 150)
    assert worker.popen.poll() is None


@pytest.mark.slow
def test_a_job_goes_only_to_a_worker_with_the_context_to_finish_it(cluster):
    from tests.text.checkpoints import save_random

    model, redis = str(cluster.folder / "model"), cluster.redis()
    save_random(model, "llama", max_position_embeddings=8192)
    long, _ = (
        cluster.worker(redis.url, model, "--threads", 1, "--context-length", length)
        for length in (8192, 64)
    )
    gateway = cluster.gateway(redis.url)
    gateway.wait_for_workers(model, 2)

    def complete(prompt, **options):
        extras = {"ignore_eos": True}
        return gateway.openai.completions.create(
            model=model, prompt=prompt, extra_body=extras, **options
        )

    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: complete("go", max_tokens=100), range(8))
        assert {reply.usage.completion_tokens for reply in replies} == {100}
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        complete("x" * 8193)

    chat = {"model": model, "messages": [{"role": "user", "content": "go"}], "n": 8}
    for _ in range(30):  # with no `max_tokens`, either worker may begin it
        stream = gateway.openai.chat.completions.create(
            **chat, stream=True, extra_body={"ignore_eos": True}
        )
        if len(list(islice(stream, 1000))) == 1000:
            break
    long.stop()
    with pytest.raises(openai.APIError, match="longer context"):
        list(stream)
