"""1,000 mixed jobs through 24 faults: `python -m benchmarks.chaos`."""

import sys

from benchmarks.running import temporary_cluster
from tests.chaos import Storm

JOBS, FAULTS = 1000, 24

if __name__ == "__main__":
    with temporary_cluster() as cluster:
        storm = Storm(cluster, images=True)
        calm = storm.run(JOBS)
        stormy = storm.run(JOBS, FAULTS)
        different = sum(before != after for before, after in zip(calm, stormy, strict=True))
        print(f"{len(stormy)} jobs finished; {different} differ from their undisturbed run")
        print(dict(storm.seen), f"and {storm.takeovers()} takeovers")
    sys.exit(bool(different))
