"""The blocks of sliding-window layers. They have a pool of their own, so that a sequence can free
those that it has passed while its full-attention layers keep theirs."""

from latentgate_models.text.core.block_pool import BlockPool
from latentgate_models.text.core.sequence import Sequence


def most_window_blocks(window: int, step_tokens: int, block_size: int) -> int:
    """What one sequence holds at most, while no chunk takes more tokens to finish an image."""
    return -(-(max(window, block_size) + step_tokens) // block_size) + 1


class WindowBlocks:
    def __init__(self, pool: BlockPool, window: int, step_tokens: int) -> None:
        self.pool, self._step_tokens = pool, step_tokens
        # One more than a token sees, for a draft model, which reads the last token again. And at
        # least a block, since `Sequence.window_table` needs a full one.
        self._kept = max(window, pool.block_size)
        self._most = most_window_blocks(window, step_tokens, pool.block_size)

    def can_resume(self, sequence: Sequence, blocks: int) -> bool:
        """Whether the prefix cache has all that the token after that many blocks sees."""
        return None not in self._cached(sequence, blocks)

    def resume(self, sequence: Sequence, blocks: int) -> None:
        sequence.window_start = self._first(blocks * self.pool.block_size)
        sequence.window_blocks = [b for b in self._cached(sequence, blocks) if b is not None]
        for block in sequence.window_blocks:
            self.pool.retain(block)

    def lacking_at_peak(self, sequence: Sequence, more: int = 0) -> int:
        """Until all its known tokens are computed, and `more` after them."""
        size = self.pool.block_size
        blocks = -(-(sequence.length + more) // size) - sequence.window_start
        beyond = -(-max(map(len, sequence.bidirectional), default=0) // size)
        return min(blocks, self._most + beyond) - len(sequence.window_blocks)

    def lacking(self, sequence: Sequence) -> int:
        """For as many of its tokens as one step can compute."""
        end = sequence.chunk_end(self._step_tokens)
        return -(-end // self.pool.block_size) - sequence.window_end

    def allocate(self, sequence: Sequence) -> None:
        sequence.window_blocks += [self.pool.allocate() for _ in range(self.lacking(sequence))]

    def cache(self, sequence: Sequence, index: int) -> None:
        block = sequence.window_blocks[index - sequence.window_start]
        self.pool.cache(block, *sequence.block_key(index, self.pool.block_size))

    def free_passed(self, sequence: Sequence) -> None:
        passed = self._first(sequence.computed) - sequence.window_start
        self.pool.release(sequence.window_blocks[:passed][::-1])  # the earliest is evicted first
        del sequence.window_blocks[:passed]
        sequence.window_start += passed

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.window_blocks)
        sequence.window_blocks, sequence.window_start = [], 0

    def _first(self, computed: int) -> int:
        return max(computed - self._kept, 0) // self.pool.block_size

    def _cached(self, sequence: Sequence, blocks: int) -> list[int | None]:
        size = self.pool.block_size
        indices = range(self._first(blocks * size), blocks)
        return [self.pool.find(*sequence.block_key(index, size)) for index in indices]
