"""Which jobs a worker takes, and how long it first leaves them to better-placed workers.

No process assigns jobs. Each worker asks only for those that have waited for its delay, so the
best-placed one asks first, and a job never depends on a worker that has stopped asking.
"""

import math
from collections.abc import Collection
from hashlib import sha256
from importlib.metadata import version

import msgspec

from latentgate.broker.transport import UNBATCHED, Claimant
from latentgate.broker.wire import Heartbeat
from latentgate_models.contract import Event, Job, ModelInfo

# Seconds that a worker leaves a job to others.
CACHE_MISS_DELAY = 0.15  # added if another worker holds more of the job's prefix
OVERLOADED_DELAY = 0.25  # if it has more than its fraction of the open jobs
FULL_DELAY = 0.3  # if it has no room
# For a prefix that it holds, a worker goes up to this multiple of its fraction, and one job more.
AFFINITY_LOAD_FACTOR = 1.5
POLL_INTERVAL, SHORT_POLL_INTERVAL = 0.25, 0.05


def fingerprint(model_info: ModelInfo) -> str:
    """A digest of what decides whether a worker can run a job."""
    abilities = msgspec.structs.replace(model_info, capacity=0)
    formats = msgspec.json.schema(Job), msgspec.json.schema(Event)
    return sha256(msgspec.json.encode([version("latentgate"), abilities, formats])).hexdigest()[:16]


class RoutingPolicy:
    def __init__(self, worker: str, model_info: ModelInfo) -> None:
        self.fingerprint = fingerprint(model_info)
        self.peers: set[str] = set()  # the fingerprints of the model's unlike workers
        self._worker, self._capacity = worker, model_info.capacity
        self._fraction = 1.0  # this worker's part of the model's whole capacity

    @property
    def alone(self) -> bool:
        return self._fraction == 1

    def observe(self, pool: list[Heartbeat], complete: bool) -> None:
        """Take in the model's workers. Just after an outage the list is not yet `complete`."""
        others = [each for each in pool if each.worker != self._worker]
        capacity = self._capacity + sum(each.model_info.capacity for each in others)
        self._fraction = self._capacity / capacity
        seen = {each.fingerprint for each in others} - {self.fingerprint}
        self.peers = seen if complete else self.peers | seen

    def claimant(
        self,
        held: int,
        open_jobs: int,
        has_room: bool,
        backlogged: Collection[str],
        busy: Collection[str],
    ) -> Claimant:
        skip = [*busy, *(UNBATCHED + tenant for tenant in busy), *(() if has_room else backlogged)]
        claimant = Claimant(self._worker, self.fingerprint, list(self.peers), skip)
        if self.alone:
            return claimant
        delay = hit_delay = FULL_DELAY
        if has_room:
            fair_load = math.ceil(open_jobs * self._fraction)
            delay = 0 if held < fair_load else OVERLOADED_DELAY
            hit_delay = 0 if held <= fair_load * AFFINITY_LOAD_FACTOR else OVERLOADED_DELAY
        miss_delay = delay + CACHE_MISS_DELAY
        return claimant._replace(delay=delay, hit_delay=hit_delay, miss_delay=miss_delay)

    def poll_interval(self, since_arrival: float) -> float:
        """Nothing announces that a delay has passed, so a worker polls while one may be passing."""
        passing = not self.alone and since_arrival < FULL_DELAY + CACHE_MISS_DELAY
        return SHORT_POLL_INTERVAL if passing else POLL_INTERVAL
