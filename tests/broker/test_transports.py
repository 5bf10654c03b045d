"""One contract, on Redis and on the local transport as a worker reaches it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from latentgate.broker import wire, worker_client
from latentgate.broker.local import LocalTransport
from latentgate.broker.redis import RedisTransport
from latentgate.broker.transport import (
    CHANGES,
    Claim,
    LeaseToken,
    LogAppend,
    Submission,
    UnavailableError,
    arrivals,
)
from latentgate_models.contract import Job, ModelInfo
from latentgate_models.contract.text import Delta, TextRequest
from tests.processes import eventually


@pytest.fixture(scope="module")
def redis(module_cluster):
    return module_cluster.redis()


@pytest.fixture(params=["redis", "local"])
def transport(request, redis):
    redis.client.flushall()
    return RedisTransport(redis.url) if request.param == "redis" else LocalTransport().serve()()


def submit(
    transport, job_id, tenant="", limit=100, deadline=60.0, idle_timeout=60.0, result_ttl=60.0
):
    submission = Submission(
        job_id, "org/m", tenant, f"job é {job_id}", "formatter", deadline, idle_timeout, result_ttl
    )
    return transport.submit(submission, limit)


def claim(transport, token="t", lease=60.0):
    return transport.claim("org/m", token, lease)


def test_a_job_from_start_to_end(transport):
    assert submit(transport, "a")
    assert transport.find("a") == ("job é a", "formatter")
    assert transport.backlog("org/m") == (1, 0)
    assert transport.claim("other", "t", 60) is None
    assert claim(transport) == Claim("a", "job é a", 0, 0)
    assert transport.backlog("org/m") == (0, 1)
    assert transport.latest("a") is None
    assert transport.append([LogAppend(LeaseToken("a", "t"), 0, ["1", "2", "3"], True)]) == []
    assert transport.read([("a", 0), ("b", 0), ("a", 2), ("a", 3)], 2) == [
        ["1", "2"],
        None,
        ["3"],
        [],
    ]
    assert (transport.latest("a"), transport.latest("b")) == ("3", None)
    assert transport.backlog("org/m") == (0, 0)
    assert not transport.end("a", "late")
    transport.erase("a")
    assert transport.find("a") is None


def test_gateways_find_the_job_without_files_and_workers_all_of_it(transport):
    transport.submit(Submission("a", "org/m", "", "job", "formatter", 60, 60, 60, "small"), 1)
    assert transport.find("a") == ("small", "formatter")
    assert claim(transport).job == "job"


def test_a_repeated_append_writes_once_and_a_gap_is_refused(transport):
    submit(transport, "a")
    claim(transport)
    for events in (["1"], ["1"], ["1", "2"]):
        assert transport.append([LogAppend(LeaseToken("a", "t"), 0, events, False)]) == []
    assert transport.append([LogAppend(LeaseToken("a", "t"), 3, ["4"], False)]) == ["t"]
    assert transport.read([("a", 0)], 9) == [["1", "2"]]


def test_a_silent_holder_is_replaced_and_fenced(transport):
    submit(transport, "a")
    claim(transport, "old", lease=0)
    transport.append([LogAppend(LeaseToken("a", "old"), 0, ["1"], False)])
    assert transport.requeue_expired("org/m") == 1
    assert claim(transport, "new") == Claim("a", "job é a", 1, 1)
    assert transport.append([LogAppend(LeaseToken("a", "old"), 1, ["stale"], True)]) == ["old"]
    assert transport.renew([LeaseToken("a", "old"), LeaseToken("a", "new")], 60) == ["old"]
    transport.release([LeaseToken("a", "old")], False)
    assert claim(transport) is None
    assert transport.read([("a", 0)], 9) == [["1"]]


def test_a_renewed_lease_is_not_requeued(transport):
    submit(transport, "a")
    claim(transport, lease=0)
    transport.renew([LeaseToken("a", "t")], 60)
    assert transport.requeue_expired("org/m") == 0


def test_crashes_add_up_until_the_log_grows(transport):
    submit(transport, "a")
    submit(transport, "b")
    for crashes, crashed in (0, True), (1, False), (1, True):
        assert claim(transport)[::2] == ("a", crashes)  # it keeps its place ahead of b
        transport.release([LeaseToken("a", "t")], crashed)
    assert claim(transport).crashes == 2
    transport.append([LogAppend(LeaseToken("a", "t"), 0, ["1"], False)])
    transport.release([LeaseToken("a", "t")], False)
    assert claim(transport).crashes == 0


def test_tenants_take_turns_and_have_their_own_limits(transport):
    assert [submit(transport, f"flood{i}", "x", limit=3) for i in range(4)] == [True] * 3 + [False]
    assert submit(transport, "other", "y", limit=3)
    assert transport.find("flood3") is None
    assert [claim(transport).id for _ in range(4)] == ["flood0", "other", "flood1", "flood2"]


def test_a_claim_can_be_kept_to_some_tenants(transport):
    for job_id, tenant in ("heavy", "x"), ("x1", "light:x"), ("x2", "light:x"), ("y", "light:y"):
        submit(transport, job_id, tenant)
    claims = [transport.claim("org/m", "t", 60, "light:") for _ in range(4)]
    assert [each and each.id for each in claims] == ["x1", "y", "x2", None]
    assert claim(transport).id == "heavy"


def test_ending_a_job_takes_it_from_its_holder_or_its_queue(transport):
    submit(transport, "held")
    submit(transport, "waiting")
    claim(transport)
    transport.erase("held")
    assert transport.end("held", "bye")
    assert transport.end("waiting", "bye")
    assert transport.renew([LeaseToken("held", "t")], 60) == ["t"]
    assert claim(transport) is None
    assert transport.read([("held", 0), ("waiting", 0)], 9) == [["bye"], ["bye"]]


def test_touching_puts_off_abandonment_but_not_the_deadline(transport):
    submit(transport, "wanted", idle_timeout=1.0)
    submit(transport, "abandoned", idle_timeout=1.0)
    submit(transport, "late", deadline=1.0)

    def overdue():
        transport.touch(["wanted", "late", "unknown"])
        return {"abandoned", "late"} <= set(transport.overdue())

    eventually(overdue)
    assert "wanted" not in transport.overdue()


def test_results_expire(transport):
    submit(transport, "a", result_ttl=0.2)
    transport.end("a", "bye")
    assert eventually(lambda: not transport.overdue() and transport.read([("a", 0)], 9) == [None])


def test_waiting_wakes_on_a_post_and_misses_none(transport):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(transport.wait, arrivals("org/m"), "0", 2)
        time.sleep(0.05)
        submit(transport, "a")
    assert waiting.result()[1] == ["a"]
    submit(transport, "b")
    transport.end("a", "bye")
    transport.end("b", "bye")
    cursor, ids = transport.wait(CHANGES, "0", 2)
    assert ids == ["a", "b"]
    assert transport.wait(CHANGES, cursor, 0.01) == (cursor, [])


def test_workers_are_listed_for_as_long_as_they_ask(transport):
    transport.announce("w1", "old", 60)
    transport.announce("w1", "new", 60)
    transport.announce("w2", "gone", 0)
    assert transport.workers() == ["new"]


def test_a_worker_reads_a_long_log_in_pages(transport, monkeypatch):
    job = Job("a", "org/m", TextRequest(["go"]), seed=0)
    log = [Delta(0, token) for token in range(2 * worker_client.REPLAY_PAGE + 1)]
    transport.submit(Submission("a", "org/m", "", wire.encode(job), "", 60, 60, 60), 1)
    claim(transport)
    transport.append([LogAppend(LeaseToken("a", "t"), 0, list(map(wire.encode, log)), False)])
    transport.release([LeaseToken("a", "t")], False)
    worker, read, limits = (
        worker_client.WorkerClient(transport, "org/m", ModelInfo("text", 1)),
        transport.read,
        [],
    )

    def failing_once(cursors, limit):
        limits.append(limit)
        if len(limits) == 2:
            raise UnavailableError
        return read(cursors, limit)

    monkeypatch.setattr(transport, "read", failing_once)
    lease = worker.claim()
    assert (lease.log, lease.written, lease.crashes) == (log, len(log), 0)
    assert limits == [worker_client.REPLAY_PAGE] * 4 + [1]
