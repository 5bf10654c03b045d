"""The gateway and Redis under a scripted engine: `python -m benchmarks.service`."""

import asyncio
import json
import resource
import signal
import time
from http.client import HTTPConnection
from itertools import pairwise
from statistics import median

import psutil

from benchmarks.running import temporary_cluster
from tests.processes import Cluster, Server, eventually
from tests.scripted import counted

BODY = {"model": "counter", "prompt": "go", "seed": 7, "stream": True}


def first_token(gateway: Server) -> float:
    """The engine answers at once, so all of this is the service's own."""
    connection, times = HTTPConnection("127.0.0.1", gateway.port), []
    for _ in range(200):
        time.sleep(0.02)
        start = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(BODY | {"max_tokens": 1}))
        response = connection.getresponse()
        next(line for line in response if line.startswith(b"data:"))
        times.append(time.perf_counter() - start)
        response.read()
    return median(times)


async def many_streams(gateway: Server, count: int, tokens: int) -> tuple[int, int]:
    """How many were right, and the most that were mid-stream at once."""
    body = json.dumps(BODY | {"max_tokens": tokens})
    request = f"POST /v1/completions HTTP/1.0\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    open_now = most = 0

    async def stream() -> bool:
        nonlocal open_now, most
        reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
        writer.write(request.encode())
        await reader.readuntil(b"id: 2-1\n")
        open_now += 1
        most = max(most, open_now)
        lines = (await reader.read()).splitlines()
        open_now -= 1
        writer.close()
        chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        return "".join(chunk["choices"][0]["text"] for chunk in chunks) == counted(7, tokens)

    return sum(await asyncio.gather(*(stream() for _ in range(count)))), most


def load(cluster: Cluster) -> None:
    redis = cluster.redis("--appendonly", "yes")
    gateway = cluster.gateway(redis.url, "--resume-window", 5)
    options = {"module": "tests.scripted", "env": {"PACE": "0.25"}}
    worker = cluster.worker(redis.url, "counter", "--max-sequences", 2000, **options)
    gateway.wait_for_workers("counter")

    def state(when: str) -> None:
        own = [psutil.Process(each.popen.pid) for each in (gateway, worker)]
        memory = [process.memory_info().rss >> 20 for process in own]
        print(
            f"{when}: gateway {memory[0]} MB and {own[0].num_fds()} files, worker {memory[1]} MB, "
            f"Redis {redis.client.info()['used_memory'] >> 20} MB and {redis.client.dbsize()} keys"
        )

    print(f"median time to first token at idle: {first_token(gateway) * 1e3:.2f} ms")
    for when in "idle", "after one wave", "after two", "after three":
        eventually(lambda: redis.client.dbsize() <= 4)
        time.sleep(2)
        state(when)
        if when != "after three":
            right, most = asyncio.run(many_streams(gateway, 2000, 40))
            print(f"{right} of 2000 streams were right; {most} were open at once")


def takeover(cluster: Cluster) -> None:
    redis = cluster.redis()
    gateway = cluster.gateway(redis.url, "--model", "counter")
    for blow in signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM:
        first, arrivals = cluster.worker(redis.url, "counter", module="tests.scripted"), []
        for _ in gateway.openai.completions.create(**BODY, max_tokens=400):
            arrivals.append(time.perf_counter())
            if len(arrivals) == 1:
                second = cluster.worker(redis.url, "counter", module="tests.scripted")
            if len(arrivals) == 300:
                first.signal(blow)
        first.stop()
        second.stop()
        print(f"pause after {blow.name}: {max(b - a for a, b in pairwise(arrivals)):.2f} s")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    for part in load, takeover:
        with temporary_cluster() as started:
            part(started)
