"""The gateway and Redis under a scripted engine: `python -m benchmarks.service [PART]...`."""

import asyncio
import json
import random
import resource
import signal
import time
from asyncio import StreamReader, StreamWriter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from itertools import pairwise
from statistics import median

import psutil

from benchmarks.running import peak_mb, run_parts, timed
from latentgate.broker.redis import PREFIX
from tests.processes import Cluster, Process, Server, eventually
from tests.scripted import counted

BODY = {"model": "counter", "prompt": "go", "seed": 7, "stream": True}
CHAT, ASK = "/v1/chat/completions", {"messages": [{"role": "user", "content": "go"}]}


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


async def post(gateway: Server, path: str, body: object) -> tuple[StreamReader, StreamWriter]:
    """A bare client, since a real one would take more of the cores than the gateway does."""
    text = json.dumps(body)
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(f"POST {path} HTTP/1.0\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode())
    return reader, writer


async def many_streams(gateway: Server, count: int, tokens: int) -> tuple[int, int]:
    """How many were right, and the most that were mid-stream at once."""
    open_now = most = 0

    async def stream() -> bool:
        nonlocal open_now, most
        reader, writer = await post(gateway, "/v1/completions", BODY | {"max_tokens": tokens})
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


async def chats(gateway: Server, at_once: int, lengths: list[int]) -> None:
    body, left = BODY | ASK, iter(lengths)

    async def in_turn() -> None:
        for tokens in left:
            reader, writer = await post(gateway, CHAT, body | {"max_tokens": tokens})
            assert (await reader.read()).count(b"data: {") == 1 + tokens
            writer.close()

    await asyncio.gather(*(in_turn() for _ in range(at_once)))


def busy(process: Process) -> float:
    return sum(psutil.Process(process.popen.pid).cpu_times()[:2])


def carry(cluster: Cluster) -> None:
    """What a token and a request cost each process. One core carries the inverse of that."""
    redis = cluster.redis("--appendonly", "yes")
    gateway = cluster.gateway(redis.url)
    lengths = random.Random(0).choices(range(64, 449), k=1280)  # so that jobs come and go
    for name, pace, at_once, own in (
        ("16 streams at a CPU's pace", 0.02, 16, [length // 4 for length in lengths[:32]]),
        ("256 streams at a GPU's pace", 0.004, 256, lengths[:768]),
        ("256 streams, flat out", 0, 256, lengths),
        ("one-token requests, 64 at once", 0, 64, [1] * 2500),
    ):
        options = {"module": "tests.scripted", "env": {"PACE": str(pace)}}
        worker = cluster.worker(redis.url, "counter", "--max-sequences", 256, **options)
        gateway.wait_for_workers("counter")
        asyncio.run(chats(gateway, 1, [1]))
        roles = {"worker": worker, "Redis": redis, "gateway": gateway}
        spent = {role: -busy(process) for role, process in roles.items()}
        _, seconds = timed(asyncio.run, chats(gateway, at_once, own))
        count = sum(own)
        costs = (f"{role} {(spent[role] + busy(p)) / count * 1e6:.1f}" for role, p in roles.items())
        print(f"{name}: {count / seconds:.0f} a second; CPU µs for each: {', '.join(costs)}")
        worker.stop()


def replies(cluster: Cluster) -> None:
    """Long logs: what a whole reply and a poll take, and how long they hold up other callers."""
    redis = cluster.redis()
    gateway = cluster.gateway(redis.url)
    worker = cluster.worker(redis.url, "counter", module="tests.scripted", env={"PACE": "0"})
    gateway.wait_for_workers("counter")
    for tokens, top in (100, 0), (20_000, 0), (2000, 20), (20_000, 20):
        body = ASK | {"max_tokens": tokens, "logprobs": top > 0, "top_logprobs": top}
        job = gateway.http.post(CHAT, json=body | {"background": True}).headers["location"]
        gateway.http.get(f"{job}/events")
        waits = []
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(timed, gateway.http.get, job)
            while not (waits and reply.done()):
                waits.append(timed(gateway.http.get, "/health")[1])
                time.sleep(0.005)
        response, seconds = reply.result()
        print(
            f"{tokens} tokens, {top} top logprobs: {len(response.content) / 1e6:.2f} MB in "
            f"{seconds * 1e3:.0f} ms; others wait up to {max(waits) * 1e3:.0f} ms; "
            f"the gateway's peak is {peak_mb(gateway.popen.pid)} MB"
        )
    endless = ASK | {"max_tokens": 10**7, "background": True}
    job = gateway.http.post(CHAT, json=endless).headers["location"]
    eventually(lambda: redis.client.xlen(f"{PREFIX}log:{job.rpartition('/')[2]}") > 20_000)
    worker.stop()
    poll = median(timed(gateway.http.get, job)[1] for _ in range(21))
    print(f"a poll of an unfinished job with over 20,000 tokens: {poll * 1e3:.1f} ms")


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
    run_parts(load, carry, replies, takeover)
