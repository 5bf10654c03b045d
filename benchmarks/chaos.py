"""1,000 mixed jobs through seven kinds of fault: `python -m benchmarks.chaos [ROUNDS]`."""

import sys
from base64 import b64decode

from benchmarks.running import temporary_cluster
from tests.chaos import ChaosTest
from tests.image.drawing import distance, pixels

JOBS = 1000

if __name__ == "__main__":
    with temporary_cluster() as cluster:
        chaos = ChaosTest(cluster, images=True)
        baseline = chaos.run(JOBS)
        faulted = chaos.run(JOBS, rounds=int(sys.argv[1]) if sys.argv[1:] else 2)
        changed = [(a, b) for a, b in zip(baseline, faulted, strict=True) if a != b]
        texts = sum(not before["image"] for before, _ in changed)
        drawn = [[pixels(b64decode(each["image"])) for each in p] for p in changed if p[0]["image"]]
        worst = max((distance(*pair) for pair in drawn), default=0)
        print(f"{len(faulted)} jobs finished; {texts} texts differ from their undisturbed run")
        print(f"{len(drawn)} pictures differ, by at most {worst} in 255")
        print(dict(chaos.seen), f"and {chaos.failovers()} failovers")
    sys.exit(bool(texts or worst > 1))
