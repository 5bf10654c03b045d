"""Which running sequence gives way when sequence slots or KV cache blocks run out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from latentgate_models.text.core.sequence import Sequence

Usage = Callable[[list[Sequence]], int]  # how much of one resource some sequences hold


def blocks_held(sequences: list[Sequence]) -> int:
    return len(set().union(*(sequence.block_table for sequence in sequences)))


def window_blocks_held(sequences: list[Sequence]) -> int:
    return len(set().union(*(sequence.window_blocks for sequence in sequences)))


def by_tenant(sequences: Iterable[Sequence]) -> dict[str, list[Sequence]]:
    groups = defaultdict(list)
    for sequence in sequences:
        groups[sequence.tenant].append(sequence)
    return groups


def victim_for_growth(running: list[Sequence]) -> Sequence:
    """The youngest of the tenant that holds the most blocks."""
    groups = list(by_tenant(running).values())
    return (max(groups, key=blocks_held) if groups[1:] else running)[-1]


def victim_for_admission(
    sequence: Sequence, running: list[Sequence], usage: Usage, needed: int, share: int
) -> Sequence | None:
    """A tenant that stays within its fair `share` takes from one that is over it. Failing that, a
    job that has not started takes from a wider job of its own tenant.

    Neither victim can then take the same back.
    """
    groups = by_tenant(running)
    own = groups.pop(sequence.tenant, [])
    if groups and usage(own) + needed <= share:
        heaviest = max(groups.values(), key=usage)
        if usage(heaviest) > share:
            return _youngest_of_widest_job(heaviest)
    jobs = {each.job for each in own}
    if sequence.job not in jobs and len(own) > len(jobs) and needed <= usage(own) // 2:
        return _youngest_of_widest_job(own)
    return None


def _youngest_of_widest_job(sequences: list[Sequence]) -> Sequence:
    widths = Counter(sequence.job for sequence in sequences)
    return max(reversed(sequences), key=lambda sequence: widths[sequence.job])
