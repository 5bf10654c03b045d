"""Whether the transport answers, and for how long it has."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from latentgate.broker.transport import UnavailableError

logger = logging.getLogger(__name__)

HEARTBEAT_INTERVAL = 1.0  # seconds between a process's signs of life
LEASE_TTL = 5.0  # seconds of silence after which it counts as dead


class Health:
    def __init__(self) -> None:
        self.up = True
        self._grace_ends_at = 0.0

    @property
    def past_grace_period(self) -> bool:
        """An outage makes everyone look dead, so judge no one until all have had time to return."""
        return self.up and monotonic() >= self._grace_ends_at

    @contextmanager
    def probe(self) -> Iterator[None]:
        """Run transport operations; an outage ends the block quietly and is logged once."""
        try:
            yield
        except UnavailableError as error:
            if self.up:
                logger.warning("%s", error)
            self.up = False
        else:
            if not self.up:
                logger.info("the broker is back")
                self._grace_ends_at = monotonic() + LEASE_TTL / 2
            self.up = True
