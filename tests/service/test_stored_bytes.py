"""What one key stores is bounded, on both transports, and costs other keys nothing."""

import pytest

from latentgate.gateway.submit import _without_body
from latentgate_models.contract.image import ImageRequest
from tests.processes import eventually
from tests.scripted import counted

LIMIT = 4 << 20
BODY = {"model": "counter", "prompt": "go", "seed": 7}


@pytest.fixture(scope="module", params=["redis", "local"])
def started(request, module_cluster):
    arguments = "--model counter --max-sequences 1 --api-key ann --api-key bob".split()
    env = {"PACE": "0.001", "LATENTGATE_MAX_BODY_MB": "64"}
    if request.param == "redis":
        arguments += ["--redis-url", module_cluster.redis("--maxmemory", 4 * LIMIT).url]
    else:
        env["LATENTGATE_MAX_STORED_MB"] = str(LIMIT >> 20)
    server = module_cluster.serve(*arguments, module="tests.scripted", key="ann", env=env)
    eventually(lambda: server.metric("latentgate_workers"))
    return server


class Ann:
    def __init__(self, server):
        self.server, self.paths = server, []

    def submit(self, **fields):
        response = self.server.http.post(
            "/v1/completions", json=BODY | fields | {"background": True}
        )
        self.paths += [response.headers["location"]] if response.is_success else []
        return response

    def run(self, **fields):
        """The state in which the job ends."""
        path = self.submit(**fields).raise_for_status().headers["location"]
        self.server.http.get(f"{path}/events")
        return self.server.http.get(path).json()

    def erase_all(self):
        for path in 2 * self.paths[::-1]:  # the first cancels
            self.server.http.delete(path)


@pytest.fixture
def ann(started):
    caller = Ann(started)
    yield caller
    caller.erase_all()


def assert_bob_is_served(server):
    reply = server.openai.with_options(api_key="bob").completions.create(**BODY, timeout=30)
    assert reply.choices[0].text == counted(7, 16)


def test_a_flood_of_requests_gets_429_for_its_key_alone(started, ann):
    ann.submit(max_tokens=99_999)
    flood = [ann.submit(prompt="x" * 1_000_000) for _ in range(40)]
    assert [each.status_code for each in flood] == [202] * 4 + [429] * 36
    assert "--max-stored-mb" in flood[-1].json()["error"]["message"]
    assert started.metric("latentgate_jobs_refused_total", reason="quota_exceeded") == 36
    assert_bob_is_served(started)
    ann.erase_all()
    assert ann.submit(prompt="x" * 1_000_000).status_code == 202


def test_one_request_just_under_the_limit_runs_and_a_larger_one_gets_413(ann):
    assert ann.run(prompt="x" * (LIMIT - 2000))["status"] == "completed"
    for size in LIMIT, 10 * LIMIT:
        assert ann.submit(prompt="x" * size).status_code == 413


def test_an_ended_job_drops_its_body(started, ann):
    assert {ann.run(prompt="x" * 3_000_000)["status"] for _ in range(8)} == {"completed"}
    eventually(lambda: 0 < started.metric("latentgate_store_used_bytes") < 2 * LIMIT)


@pytest.mark.parametrize(("tokens", "fits"), [(830, True), (840, False), (8400, False)])
def test_a_result_may_take_its_key_to_twice_the_limit(started, ann, tokens, fits):
    state = ann.run(prompt="wide", max_tokens=tokens)  # 10 kB a token
    if fits:
        assert len(state["result"]["choices"][0]["text"]) == tokens * 10_000
    else:
        assert state["error"]["code"] == "quota_exceeded"
    assert_bob_is_served(started)


def test_kept_results_count_and_delivered_ones_make_way(started, ann):
    for _ in range(4):
        reply = started.openai.with_options(max_retries=2).completions.create(
            **BODY | {"prompt": "wide"}, max_tokens=500
        )
        assert len(reply.choices[0].text) == 5_000_000
    eventually(lambda: ann.submit().is_success)
    assert ann.run(prompt="wide", max_tokens=500)["status"] == "completed"
    assert ann.submit().status_code == 429


def test_no_upload_outlives_its_job():
    kept = _without_body(ImageRequest("a", size=(8, 16), image=b"first", more_images=(b"second",)))
    assert kept.size == (8, 16) and not any(kept.uploads)
