"""Mixture-of-experts routing. In between, `matmul.linear` reads only the experts in use."""

from latentgate_models.ops.cpu.vector import (
    LANES,
    Array,
    exponentiate,
    fma,
    largest,
    load,
    scale,
    splat,
    store,
)


def topk_softmax(
    row: int, _: int, logits: Array, normalize: int, chosen: Array, topk_weights: Array
) -> None:
    """Fills both [rows, experts for each], best first. Overwrites `logits`."""
    mass = logits[row]
    whole, taken = exponentiate(mass, largest(mass), 1, mass), 0.0
    for rank in range(chosen.shape[1]):
        best = 0
        for expert in range(len(mass)):
            if mass[expert] > mass[best]:
                best = expert
        chosen[row, rank], topk_weights[row, rank] = best, mass[best]
        taken += mass[best]
        mass[best] = -1
    scale(topk_weights[row], 1 / (taken if normalize else whole), topk_weights[row])


def sort_by_expert(
    _: int, __: int, chosen: Array, cursors: Array, groups: Array, sources: Array
) -> None:
    """Sorts the (row, rank) pairs by expert, in one task.

    `sources` gets each place's row, and `chosen` each pair's place. Unused groups are left empty.
    """
    for expert in range(len(cursors)):
        cursors[expert] = 0
    for row in range(len(chosen)):
        for expert in chosen[row]:
            cursors[expert] += 1
    used = place = 0
    for expert, count in enumerate(cursors):
        cursors[expert] = place
        if count:
            groups[used, 0], groups[used, 1], groups[used, 2] = expert, place, place + count
            used, place = used + 1, place + count
    for unused in range(used, len(groups)):
        groups[unused, 0] = groups[unused, 1] = groups[unused, 2] = 0
    for row in range(len(chosen)):
        for rank, expert in enumerate(chosen[row]):
            chosen[row, rank], sources[cursors[expert]] = cursors[expert], row
            cursors[expert] += 1


def weighted_sum(
    row: int, _: int, results: Array, places: Array, topk_weights: Array, out: Array
) -> None:
    for i in range(0, out.shape[1], LANES):
        mixed = splat(0)
        for rank, place in enumerate(places[row]):
            mixed = fma(load(results[place], i, 0), topk_weights[row, rank], mixed)
        store(out[row], i, load(out[row], i, 0) + mixed)
