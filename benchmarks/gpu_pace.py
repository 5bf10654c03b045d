"""How much of a fast engine's throughput arrives through HTTP and Redis, with no GPU.

python -m benchmarks.gpu_pace
"""

from itertools import islice
from statistics import median

import psutil

from benchmarks.paced_engine import load_engine
from benchmarks.running import temporary_cluster, timed
from latentgate.bench import Target, Workload, prose
from latentgate_models.contract import Engine, Job
from latentgate_models.contract.text import Chat, TextRequest
from tests.processes import SMOL

WORKLOAD = Workload(at_once=256, requests=256, words=400, tokens=256)  # 512 tokens in
TOKENS, ROUNDS = WORKLOAD.requests * WORKLOAD.tokens, 3


def directly(engine: Engine, number: int) -> float:
    words = prose()
    for i in range(WORKLOAD.requests):
        prompt = " ".join([f"{number} {i}", *islice(words, WORKLOAD.words)])
        chat = Chat([{"role": "user", "content": prompt}])
        request = TextRequest([chat], max_tokens=WORKLOAD.tokens, ignore_eos=True)
        engine.add(engine.prepare(Job(f"{number}-{i}", SMOL, request, i, "", 0), []))

    def run() -> None:
        while engine.step() or engine.gauges()["sequences"]:
            pass

    return TOKENS / timed(run)[1]


def main() -> None:
    engine = load_engine(SMOL)
    direct = median(directly(engine, number) for number in range(ROUNDS))
    with temporary_cluster() as cluster:
        redis = cluster.redis()
        gateway = cluster.gateway(redis.url)
        worker = cluster.worker(redis.url, SMOL, module="benchmarks.paced_engine")
        gateway.wait_for_workers(SMOL)
        target, words = Target(gateway.url), prose()
        target.measure(WORKLOAD, words)
        pids = {"worker": worker, "Redis": redis, "gateway": gateway}
        roles = {role: psutil.Process(each.popen.pid) for role, each in pids.items()}
        roles["client"] = psutil.Process()
        before = {role: sum(process.cpu_times()[:2]) for role, process in roles.items()}
        served = median(target.measure(WORKLOAD, words) for _ in range(ROUNDS))
        print(f"engine {direct:.0f} tokens/s; through HTTP {served:.0f}, {served / direct:.0%}")
        print(f"CPU seconds of a round, which takes the engine {TOKENS / direct:.2f} s:")
        for role, process in roles.items():
            print(f"  {role} {(sum(process.cpu_times()[:2]) - before[role]) / ROUNDS:.2f}")


if __name__ == "__main__":
    main()
