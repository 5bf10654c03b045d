"""Stands in for CUDA graphs under Triton's interpreter.

Like a graph, a replay repeats torch's operations and the kernels on the tensors that they first
had, and runs none of the pass's Python. So it goes wrong if an input has moved.
"""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from latentgate_models.ops.cuda.graph_capture import CudaGraphs

WAITS = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.waits, self.replays = [], [], 0

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        result = (call := partial(func, *args, **kwargs or {}))()
        by_mask = func is not torch.ops.aten.index.Tensor or any(
            index.dtype == torch.bool for index in args[1] if index is not None
        )
        if (by_mask and any(tag in func.tags for tag in WAITS)) or "lift_fresh" in str(func):
            self.waits.append(func)
        if func._schema.is_mutable:
            self.calls += [] if torch.Tag.inplace_view in func.tags else [call]
        elif not func.is_view:
            self.calls.append(partial(_again, call, result))
        return result


def _again(call, result):
    for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
        if isinstance(old, torch.Tensor):
            old.copy_(new)


def record_graphs(monkeypatch):
    """Returns the recordings so far, by key. A key's second pass is recorded."""
    from triton.runtime.interpreter import GridExecutor

    graphs, seen, recording, launch = {}, set(), [], GridExecutor.__call__

    def run(_, key, forward, may_wait=False):
        if key in graphs and not graphs[key].waits:
            graphs[key].replays += 1
            for call in graphs[key].calls:
                call()
        elif key in seen and key not in graphs:
            recording.append(graphs.setdefault(key, Recording()))
            with graphs[key]:
                forward()
            assert may_wait or not recording[0].waits
            recording.clear()
        else:
            seen.add(key)
            forward()

    def recorded_launch(*args, **options):
        for graph in recording:
            graph.calls.append(partial(launch, *args, **options))
        with _disable_current_modes():
            launch(*args, **options)

    monkeypatch.setattr(CudaGraphs, "run", run)
    monkeypatch.setattr(GridExecutor, "__call__", recorded_launch)
    return graphs
