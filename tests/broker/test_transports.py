"""One contract, on Redis and on the local transport as a worker reaches it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from latentgate.broker import wire, worker_client
from latentgate.broker.local import LocalTransport
from latentgate.broker.redis import RedisTransport
from latentgate.broker.transport import (
    CHANGES,
    JOB_OVERHEAD,
    Claim,
    Claimant,
    LeaseToken,
    LogAppend,
    Quota,
    Submission,
    UnavailableError,
    arrivals,
)
from latentgate_models.contract import Job, ModelInfo
from latentgate_models.contract.text import Delta, TextRequest
from tests.processes import eventually

ROOMY = Quota(100, 1 << 30, 1 << 30)


@pytest.fixture(scope="module")
def redis(module_cluster):
    return module_cluster.redis()


@pytest.fixture(params=["redis", "local"])
def transport(request, redis):
    redis.client.flushall()
    return RedisTransport(redis.url) if request.param == "redis" else LocalTransport().serve()()


def submit(transport, job_id, tenant="", quota=ROOMY, **fields):
    submission = Submission(job_id, "org/m", tenant, f"job é {job_id}", "formatter", 60, 60, 60)
    return transport.submit(submission._replace(**fields), quota) == "queued"


def claim(transport, token="t", lease=60.0, **claimant):
    return transport.claim("org/m", token, lease, Claimant(**claimant))


def append(transport, job_id, after, events, last=False, token="t"):
    return transport.append([LogAppend(LeaseToken(job_id, token), after, events, last)], "overflow")


def test_a_job_from_start_to_end(transport):
    assert submit(transport, "a")
    assert transport.find("a") == ("job é a", "formatter")
    assert transport.backlog("org/m") == (1, 0)
    assert transport.claim("other", "t", 60, Claimant()) is None
    assert claim(transport) == Claim("a", "job é a", 0, 0, {})
    assert transport.backlog("org/m") == (0, 1)
    assert transport.latest("a") is None
    assert append(transport, "a", 0, ["1", "2", "3"], last=True) == []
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


def test_gateways_find_the_job_without_its_body_and_workers_all_of_it(transport):
    submit(transport, "a", job="job", job_without_body="small")
    assert transport.find("a") == ("small", "formatter")
    assert claim(transport).job == "job"
    transport.end("a", "bye")
    assert transport.find("a") == ("small", "formatter")


def test_a_repeated_append_writes_once_and_a_gap_is_refused(transport):
    submit(transport, "a")
    claim(transport)
    for events in (["1"], ["1"], ["1", "2"]):
        assert append(transport, "a", 0, events) == []
    assert append(transport, "a", 3, ["4"]) == ["t"]
    assert transport.read([("a", 0)], 9) == [["1", "2"]]


def test_a_silent_holder_is_replaced_and_fenced(transport):
    submit(transport, "a")
    claim(transport, "old", lease=0)
    append(transport, "a", 0, ["1"], token="old")
    assert transport.requeue_expired("org/m") == 1
    assert claim(transport, "new") == Claim("a", "job é a", 1, 1, {})
    assert append(transport, "a", 1, ["stale"], last=True, token="old") == ["old"]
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
        assert claim(transport)[:3:2] == ("a", crashes)  # it keeps its place ahead of b
        transport.release([LeaseToken("a", "t")], crashed)
    assert claim(transport).crashes == 2
    append(transport, "a", 0, ["1"])
    transport.release([LeaseToken("a", "t")], False)
    assert claim(transport).crashes == 0


def test_tenants_take_turns_and_have_their_own_limits(transport):
    quota = ROOMY._replace(waiting=3)
    assert [submit(transport, f"flood{i}", "x", quota) for i in range(4)] == [True] * 3 + [False]
    assert submit(transport, "other", "y", quota)
    assert transport.find("flood3") is None
    assert [claim(transport).id for _ in range(4)] == ["flood0", "other", "flood1", "flood2"]


def test_a_claim_skips_tenants_and_delays_all_but_unbatched_jobs(transport):
    for job_id, tenant in ("x", "x"), ("y", "y"), ("x1", "light:x"), ("y1", "light:y"):
        submit(transport, job_id, tenant)
    assert claim(transport, delay=60, skip=["light:x"]).id == "y1"
    assert claim(transport, delay=60).id == "x1"
    assert claim(transport, delay=60) is None
    assert eventually(lambda: claim(transport, delay=0.1, skip=["x"])).id == "y"
    assert claim(transport, skip=["x"]) is None
    assert claim(transport).id == "x"


def test_a_refused_job_is_left_to_unlike_workers_until_all_have_refused(transport):
    old, new = {"fingerprint": "old", "peers": ["new"]}, {"fingerprint": "new", "peers": ["old"]}
    submit(transport, "a")
    submit(transport, "b")
    claim(transport, **old)
    transport.refuse(LeaseToken("a", "t"), "old", "too new")
    assert claim(transport, **old).id == "b"
    assert claim(transport, **old) is None
    assert claim(transport, **new) == Claim("a", "job é a", 0, 0, {"old": "too new"})
    transport.refuse(LeaseToken("a", "t"), "new", "bad")
    assert claim(transport, **old).refusals == {"old": "too new", "new": "bad"}
    transport.release([LeaseToken("a", "t")], False)
    assert claim(transport, fingerprint="old").refusals == {"old": "too new"}


def test_a_job_prefers_the_workers_with_its_longest_prefix_until_it_is_requeued(transport):
    only_hits = {"delay": 60, "miss_delay": 60}
    for worker, prefixes in ("w1", ["system", "ann"]), ("w2", ["system", "bob"]):
        transport.announce(worker, "", 60)
        submit(transport, worker, prefixes=prefixes)
        claim(transport, worker=worker)
    submit(transport, "bob", prefixes=["system", "bob", "again"])
    assert claim(transport, worker="w1", miss_delay=60) is None
    assert claim(transport, worker="w2", **only_hits).id == "bob"
    for worker in "w1", "w2":
        submit(transport, f"new-{worker}", prefixes=["system", f"new-{worker}"])
        assert claim(transport, worker=worker, **only_hits)
    submit(transport, "cold", prefixes=["other"])
    assert claim(transport, worker="w1", **only_hits) is None
    assert claim(transport, worker="w1", miss_delay=60).id == "cold"
    transport.release([LeaseToken("bob", "t")], False)
    assert claim(transport, worker="w1", miss_delay=60).id == "bob"


SIZED = {"job": "é" * 4000, "job_without_body": "small", "formatter": ""}
KEPT = JOB_OVERHEAD + len("small")
TIGHT = Quota(100, KEPT + 8000, 2 * (KEPT + 8000))  # one such job fills the first limit exactly


def test_a_tenants_bytes_are_bounded_over_all_queues_and_freed_again(transport):
    assert not submit(transport, "over", "x", TIGHT, **SIZED | {"formatter": "1"})
    assert submit(transport, "a", "x", TIGHT, **SIZED)
    assert not submit(transport, "b", "light:x", TIGHT, queue="other")
    assert submit(transport, "c", "y", TIGHT, **SIZED)
    transport.end("a", "")
    assert submit(
        transport, "d", "x", TIGHT, **SIZED | {"job": "x" * (8000 - KEPT)}, result_ttl=0.1
    )
    transport.end("d", "")
    transport.erase("a")
    eventually(lambda: not transport.overdue() and submit(transport, "e", "x", TIGHT, **SIZED))


def test_a_log_that_outgrows_the_quota_ends_and_a_repeat_is_counted_once(transport):
    submit(transport, "a", "x", TIGHT, **SIZED)
    claim(transport)
    filling = "x" * TIGHT.admitted_bytes
    assert append(transport, "a", 0, [filling]) == append(transport, "a", 0, [filling]) == []
    assert append(transport, "a", 1, ["1"]) == ["t"]
    assert transport.read([("a", 1)], 9) == [["overflow"]]
    assert transport.backlog("org/m") == (0, 0)
    assert not submit(transport, "b", "x", TIGHT)


def test_delivered_results_make_way_oldest_first_and_no_others(transport):
    for job_id in "kept", "first", "second":
        submit(transport, job_id, "x", TIGHT, job="", job_without_body="")
        claim(transport)
        transport.mark_delivered(job_id)  # too early to count
        append(transport, job_id, 0, ["x" * 1500], last=True)
    transport.mark_delivered("first")
    transport.mark_delivered("second")
    assert submit(transport, "new", "x", TIGHT, job="x" * 1000)
    assert [bool(transport.find(each)) for each in ("kept", "first", "second")] == [1, 0, 1]


def test_jobs_that_redis_evicted_hold_up_no_others(redis):
    redis.client.flushall()
    transport = RedisTransport(redis.url)
    for job_id in "held", "waiting", "whole":
        submit(transport, job_id, deadline=0)
    claim(transport, lease=0)
    redis.client.delete("latentgate:v1:job:held", "latentgate:v1:job:waiting")
    transport.requeue_expired("org/m")
    assert claim(transport).id == "whole"
    assert [transport.end(each, "bye") for each in transport.overdue()] == [False, False, True]
    assert (transport.overdue(), transport.backlog("org/m")) == ([], (0, 0))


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
    submit(transport, "a", job=wire.encode(job))
    claim(transport)
    append(transport, "a", 0, list(map(wire.encode, log)))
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
    assert worker.try_claim(has_room=True) is None
    lease = worker.try_claim(has_room=True)
    assert (lease.log, lease.written, lease.crashes) == (log, len(log), 0)
    assert limits == [worker_client.REPLAY_PAGE] * 4 + [1]
