"""Prefix hashes, and the order in which workers get to a job."""

from threading import Thread

from hypothesis import given
from hypothesis import strategies as st

from latentgate.broker.local import LocalTransport
from latentgate.broker.routing import RoutingPolicy
from latentgate.broker.wire import Heartbeat
from latentgate.broker.worker_client import WorkerClient
from latentgate.gateway.prefixes import BLOCK, prefix_hashes
from latentgate_models.contract import Job, ModelInfo
from latentgate_models.contract.text import Chat, TextRequest
from tests.processes import eventually

INFO = ModelInfo("text", 8, 1000)


def hashes(prompt, tenant="", model="m", salt=""):
    return prefix_hashes(Job("id", model, TextRequest([prompt], cache_salt=salt), 0, tenant))


@given(st.integers(2 * BLOCK, 200_000), st.integers(0, 200_000))
def test_a_later_turn_shares_a_hash_that_covers_most_of_the_earlier(length, added):
    turns = [
        {"role": "user", "content": "x" * length},
        {"role": "assistant", "content": "y" * added},
    ]
    later = set(hashes(Chat(turns)))
    stranger = Chat([{"role": "user", "content": "x" * (length * 3 // 4 - BLOCK) + "z" * length}])
    assert later & set(hashes(Chat(turns[:1]))) - set(hashes(stranger))
    assert len(later) < 64


def test_prompts_that_share_no_cache_share_no_hash():
    text = "x" * 1000
    for other in {"tenant": "bob"}, {"model": "adapter"}, {"salt": "s"}:
        assert not set(hashes(text)) & set(hashes(text, **other))


def test_delays_put_the_holder_first_unless_it_is_overloaded_and_a_full_worker_last():
    policy = RoutingPolicy("w0", INFO)
    assert policy.claimant(8, 9, False, [], []).delay == 0  # it is alone
    policy.observe([Heartbeat(f"w{i}", "m", INFO, 0, policy.fingerprint) for i in range(4)], True)
    idle, loaded, hot = (policy.claimant(held, 8, True, [], []) for held in (0, 3, 4))
    full = policy.claimant(8, 40, False, [], [])
    assert loaded.hit_delay < idle.miss_delay < hot.hit_delay < full.hit_delay
    assert idle.delay < loaded.delay < full.delay


def test_an_outage_hides_no_peer():
    policy = RoutingPolicy("old", INFO)
    policy.observe([Heartbeat("new", "m", INFO, 0, "new")], complete=True)
    policy.observe([], complete=False)
    assert policy.peers == {"new"}
    policy.observe([], complete=True)
    assert not policy.peers


def test_conversations_stay_with_their_workers_and_a_hot_prompt_spreads(cluster):
    redis = cluster.redis()
    for _ in range(2):
        cluster.worker(redis.url, "counter", module="tests.scripted")
    gateway = cluster.gateway(redis.url)
    gateway.wait_for_workers("counter", 2)

    def submit(prompt, tokens):
        body = {"prompt": prompt, "max_tokens": tokens, "background": True}
        return gateway.http.post("/v1/completions", json=body).json()["id"]

    def worker_of(job_id):
        return eventually(lambda: [p for p in cluster.processes[1:3] if job_id in p.output()])[0]

    gateway.openai.completions.create(model="counter", prompt="go", max_tokens=150)  # they meet
    stays = 0
    for name in "abcdefghij":
        first, *later = (worker_of(submit(name * 300 * turn, 1)) for turn in range(1, 6))
        stays += sum(a is b for a, b in zip([first, *later], later, strict=False))
    assert stays >= 34  # of 40; a starved worker may be passed over
    hot = [submit("hot" * 100, 99_999) for _ in range(16)]
    assert len(set(map(worker_of, hot))) == 2


def test_workers_with_one_host_name_and_process_id_are_both_listed():
    """As are two containers on the host's network."""
    transport = LocalTransport()
    workers = [WorkerClient(transport, model, INFO) for model in ("text", "image")]
    for worker in workers:
        Thread(target=worker.run, daemon=True).start()
    try:
        eventually(lambda: len(transport.workers()) == 2, timeout=10)
    finally:
        for worker in workers:
            worker.stop()
