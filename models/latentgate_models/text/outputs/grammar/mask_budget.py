"""Limits the time of one job's token masks, which every other job in the batch waits for."""

from latentgate_models.contract import RequestError

SECONDS_PER_TOKEN = 100e-9  # of the vocabulary, for each mask; about ten walks of its trie
MIN_SECONDS = 0.005
BURST = 0.5  # seconds


class MaskBudget:
    """A token bucket of CPU time, which a job's choices share."""

    def __init__(self, vocabulary_size: int) -> None:
        self._per_mask = max(SECONDS_PER_TOKEN * vocabulary_size, MIN_SECONDS)
        self._left = BURST

    def spend(self, seconds: float, field: str) -> None:
        """Call it once for each mask."""
        self._left = min(self._left + self._per_mask, BURST) - seconds
        if self._left < 0:
            raise RequestError(
                f"Enforcing the schema in `{field}` takes over the limit of "
                f"{1000 * self._per_mask:.0f} ms of CPU time for each token. Simplify it.",
                field,
                "too_complex",
            )
