"""Redis fails over, pauses or is set up wrongly, under real gateways and workers."""

import signal
from itertools import islice

import pytest

from latentgate.broker.redis import RedisTransport
from latentgate.broker.transport import Quota, Submission, UnavailableError
from tests.failover import Address, replica_of
from tests.processes import Process, eventually, free_port
from tests.scripted import counted
from tests.streams import text_of

BODY = {"model": "counter", "prompt": "go", "seed": 7}


def start(cluster, url, *arguments):
    cluster.worker(url, "counter", *arguments, module="tests.scripted")
    gateway = cluster.gateway(url, *arguments)
    gateway.wait_for_workers("counter")
    return gateway


def answers(gateway):
    return gateway.http.post("/v1/completions", json=BODY).status_code == 200


def test_a_stream_outlives_a_failover_behind_one_address(cluster):
    address = Address(cluster.redis())
    replica, gateway = replica_of(cluster, address.primary), start(cluster, address.url)
    stream = gateway.openai.completions.create(**BODY, max_tokens=300, stream=True)
    text = text_of(islice(stream, 20))
    address.fail_over(replica)
    eventually(lambda: answers(gateway))
    assert text + text_of(stream) == counted(7, 300)


def test_sentinels_lead_to_the_new_primary(cluster):
    primary, port = cluster.redis(), free_port()
    replica = replica_of(cluster, primary)
    for each in primary, replica:
        each.client.config_set("masterauth", "p@ss")
        each.client.config_set("requirepass", "p@ss")
    config = cluster.folder / "sentinel.conf"
    config.write_text(
        f"bind 127.0.0.1\nport {port}\nrequirepass watch\n"
        f"sentinel monitor main 127.0.0.1 {primary.port} 1\nsentinel auth-pass main p@ss\n"
        "sentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 5000\n"
    )
    sentinel = Process(["redis-server", config, "--sentinel"], cluster.folder / "sentinel.log")
    cluster.processes.append(sentinel)
    sentinel.wait_until(lambda: "+slave" in sentinel.output())
    hosts = f"127.0.0.1:{primary.port},127.0.0.1:{port}"  # the first is no Sentinel
    url = f"redis+sentinel://{hosts}/main/2?sentinel_password=watch"
    gateway = start(cluster, url, "--redis-password", "p@ss")
    path = gateway.http.post("/v1/completions", json=BODY | {"background": True}).headers[
        "location"
    ]
    eventually(lambda: gateway.http.get(path).json().get("result"))
    eventually(lambda: "db2" in replica.client.info())
    primary.kill()
    eventually(lambda: answers(gateway), 90)
    result = eventually(lambda: gateway.http.get(path).json().get("result"))
    assert result["choices"][0]["text"] == counted(7, 16)


@pytest.fixture(scope="module")
def shared(module_cluster):
    address = Address(module_cluster.redis())
    return address, start(module_cluster, f"{address.url}?protocol=3")


def test_protocol_3_in_the_url_works(shared):
    assert shared[1].openai.completions.create(**BODY).choices[0].text == counted(7, 16)


def test_a_submit_that_timed_out_in_a_pause_never_runs(cluster):
    redis = cluster.redis()
    transport, quota = RedisTransport(redis.url), Quota(9, 9999, 9999)
    submission = Submission("first", "m", "", "job", "", 60, 60, 60)
    transport.submit(submission, quota)
    time = transport._redis.time
    transport._redis.time = lambda: (time(), redis.signal(signal.SIGSTOP))[0]
    with pytest.raises(UnavailableError):
        transport.submit(submission._replace(id="late"), quota)
    redis.signal(signal.SIGCONT)
    eventually(lambda: redis.client.info("errorstats").get("errorstat_ERR"))
    assert transport.backlog("m") == (1, 0)


@pytest.mark.parametrize("fault", ["pause", "lost answer"])
def test_a_background_job_that_got_503_is_not_kept(shared, fault):
    address, gateway = shared
    redis = address.primary
    eventually(lambda: answers(gateway))
    before = set(redis.client.keys("*:job:*"))
    if fault == "pause":
        redis.signal(signal.SIGSTOP)
    else:
        address.drop_admissions = True
    refusal = gateway.http.post("/v1/completions", json=BODY | {"background": True})
    redis.signal(signal.SIGCONT)
    address.drop_admissions = False
    assert refusal.status_code == 503
    eventually(lambda: answers(gateway))
    eventually(lambda: len(set(redis.client.keys("*:job:*")) - before) == 1)


def test_an_evicting_redis_is_refused_if_it_can_be_asked(cluster):
    redis = cluster.redis("--maxmemory-policy", "allkeys-lru")
    worker = cluster.worker(redis.url, "counter", module="tests.scripted")
    assert worker.popen.wait(60) == 1
    [line] = worker.output().splitlines()
    assert "allkeys-lru" in line
    assert "noeviction" in line
    redis.client.execute_command("ACL", "SETUSER", "default", "-info")
    worker.start()
    worker.wait_until(lambda: "is ready" in worker.output())
