"""What a release stored in Redis opens, whole, in every later one. Never edit `stored_v1.json`."""

import json
from pathlib import Path

import pytest

from tests.processes import eventually
from tests.scripted import counted

STORED = json.loads((Path(__file__).parent / "stored_v1.json").read_bytes())


@pytest.fixture
def restored(cluster):
    redis = cluster.redis()
    for command in STORED["commands"]:
        redis.client.execute_command(*command)
    return redis, cluster.gateway(redis.url, "--api-key", "key", key="key")


def test_results_read_the_same_and_a_waiting_job_runs(cluster, restored):
    redis, gateway = restored
    assert {path: gateway.http.get(path).json() for path in STORED["ended"]} == STORED["ended"]
    cluster.worker(redis.url, "counter", module="tests.scripted")
    result = eventually(lambda: gateway.http.get(STORED["waiting"]).json().get("result"))
    assert result["choices"][0]["text"] == counted(7, 16)


def test_a_job_that_a_worker_cannot_read_fails_and_spares_the_worker(cluster, restored):
    redis, gateway = restored
    job_id = STORED["waiting"].rpartition("/")[2]
    redis.client.hset(f"latentgate:v1:job:{job_id}", "job", '{"request": {"type": "video"}}')
    cluster.worker(redis.url, "counter", module="tests.scripted")
    gateway.wait_for_workers("counter")
    assert gateway.openai.completions.create(model="counter", prompt="go").choices[0].text
    assert "cannot read" in str(redis.client.xrange(f"latentgate:v1:log:{job_id}"))
