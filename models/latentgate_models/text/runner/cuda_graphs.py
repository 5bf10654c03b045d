"""Captures a model's CUDA graphs at start-up, so that no request waits for one.

`ops/cuda/graph_capture.py` records and replays them.
"""

import numpy as np

from latentgate_models.ops import AsyncOps, SamplingRow, Span
from latentgate_models.text.core.cache_spec import CacheSize
from latentgate_models.text.models.base import Model
from latentgate_models.text.models.kv_cache import dry_span


def capture_graphs(
    model: Model, ops: AsyncOps, step_tokens: int, context: int, size: CacheSize
) -> None:
    for spans in ops.capture_batches(step_tokens, context):
        model.forward([dry_span(span, size) for span in spans], [])
    logits = model.forward([dry_span(Span([0], 0, [0], 1), size)], [])
    anything = np.full(-(-logits.shape[1] // 32), -1, np.int32)
    for allowed in None, anything:  # masked and penalized logits have a kernel of their own
        ops.sample(logits, [SamplingRow(0, 0.5, 1.0, allowed=allowed)])
