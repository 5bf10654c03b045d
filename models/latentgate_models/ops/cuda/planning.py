"""Turns spans into the integers that kernels read: one array, and so one copy a step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentgate_models.ops import Batch, Span
from latentgate_models.ops.cuda.graph_capture import bucket
from latentgate_models.ops.cuda.transfer import staged, upload
from latentgate_models.ops.recurrent import StatePlan, plan_states

BLOCK_SIZE = 64  # tokens in a KV cache block; also the keys in one tile of attention
SHORT = 16  # a span up to this long attends token by token, a longer one in query tiles
Q_TILE = 64  # tokens
GRAPH_ROWS = 512  # past this, launches hide behind the arithmetic, and padding would only cost
CAPACITY = 1 << 22  # integers at the address that graphs read
IDLE = 0, 0, 0, 0  # a tile with no tokens, or a span with no saves


class Plan(NamedTuple):
    slots: Tensor  # [rows], each row's place in the cache, or -1 for padding
    decode_tiles: Tensor  # [tiles, (first row, tokens, first position, offset in `block_tables`)]
    prefill_tiles: Tensor  # the same
    block_tables: Tensor  # the spans' block tables, end to end


def padded_rows(rows: int) -> int:
    """A matmul of few rows takes no longer for a few more, so small buckets are far apart."""
    return 1 << (rows - 1).bit_length() if rows <= 32 else bucket(rows)


def capture_batches(most_rows: int, context: int) -> Iterator[list[Span]]:
    """A batch of each shape. They write to block 0."""
    counts = {padded_rows(rows): rows for rows in range(1, min(most_rows, GRAPH_ROWS) + 1)}
    token, long = Span([0], 0, [0], 1), Span([0] * (SHORT + 1), 0, [0], 1)
    for rows in [most_rows, *reversed(counts.values())]:  # later graphs reuse the first's memory
        yield [token] * rows
        if min(rows, context) > SHORT:
            yield [long] + [token] * (rows - SHORT - 1)


class Planner:
    def __init__(self, device: torch.device) -> None:
        self._memory = torch.empty(CAPACITY, dtype=torch.int32, device=device)

    def batch(self, spans: Sequence[Span]) -> Batch:
        positions: list[int] = []
        slots: list[int] = []
        outputs: list[int] = []
        decode_tiles: list[int] = []
        prefill_tiles: list[int] = []
        block_tables: list[int] = []
        for tokens, start, block_table, wanted, *_ in spans:
            first, count = len(positions), len(tokens)
            tiles, size = (decode_tiles, 1) if count <= SHORT else (prefill_tiles, Q_TILE)
            for i in range(0, count, size):
                tiles += first + i, min(size, count - i), start + i, len(block_tables)
            positions += range(start, start + count)
            slots += [
                block_table[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE
                for p in range(start, start + count)
            ]
            outputs += range(first + count - wanted, first + count)
            block_tables += block_table
        real_rows, real_outputs = len(positions), len(outputs)
        state_spans, saves = plan_states(span.state for span in spans)
        shape = None
        if real_rows <= GRAPH_ROWS and len(block_tables) <= CAPACITY // 2:
            # Every length below follows from the shape, and so does every address.
            rows, windowed = padded_rows(real_rows), any(span.window_table for span in spans)
            invariant = any(span.invariant for span in spans)
            shape = rows, bool(prefill_tiles), windowed, bool(saves), invariant
            if saves:
                state_spans += IDLE * (rows - len(spans))
                saves += [0] * (2 * rows - len(saves))
            positions += [0] * (rows - real_rows)
            slots += [-1] * (rows - real_rows)
            outputs += [0] * (rows - real_outputs)
            decode_tiles += IDLE * (rows - len(decode_tiles) // 4)
            prefill_tiles += IDLE * (
                rows // SHORT - len(prefill_tiles) // 4 if prefill_tiles else 0
            )
        at, taken, spans_sent, saves_sent, *plan = self._send(
            [
                positions,
                outputs,
                state_spans,
                saves,
                slots,
                decode_tiles,
                prefill_tiles,
                block_tables,
            ],
            in_place=shape is not None,
        )
        windowed_spans = [span.windowed() for span in spans if span.window_table]
        whole = Batch(
            len(at),
            at,
            taken,
            Plan(*plan),
            shape,
            window_plan=self._window_planner.batch(windowed_spans).plan if windowed_spans else None,
            states=StatePlan(spans_sent.view(-1, 4), saves_sent.view(-1, 2)) if saves else None,
        )
        return replace(
            whole,
            rows=real_rows,
            positions=at[:real_rows],
            outputs=taken[:real_outputs],
            shape=None,
            padded=whole,
        )

    @cached_property
    def _window_planner(self) -> "Planner":
        return Planner(self._memory.device)

    def _send(self, parts: list[list[int]], in_place: bool) -> list[Tensor]:
        # Each part starts on 16 bytes, since Triton compiles anew for another alignment.
        gaps = [[0] * (-len(part) % 4) for part in parts]
        aligned = list(chain(*zip(parts, gaps, strict=True)))
        array, device = np.fromiter(chain(*aligned), np.int32), self._memory.device
        if in_place:
            sent = self._memory[: len(array)].copy_(staged(array, device), non_blocking=True)
        else:
            sent = upload(array, device)
        return list(sent.split_with_sizes([len(part) for part in aligned])[::2])
