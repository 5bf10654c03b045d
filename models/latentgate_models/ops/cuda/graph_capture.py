"""CUDA graph capture and replay: launches that recur are captured once, and then cost one."""

import gc
from collections.abc import Callable, Hashable

import torch

Run = Callable[[], object]

WARMUP_RUNS = 2  # of a key before it is captured. The first compiles kernels and makes buffers.
KEYS = 512  # that are kept


def bucket(count: int) -> int:
    """`count`, rounded up to one of four sizes an octave: 1 to 8, 10, 12, 14, 16, 20, 24..."""
    step = 1 << max((count - 1).bit_length() - 3, 0)
    return -(-count // step) * step


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self._known: dict[Hashable, Run | int] = {}  # a replay, or the runs so far
        # Graphs run one at a time and leave nothing in their scratch memory, so they share it.
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._first: torch.cuda.CUDAGraph | None = None  # a pool ends with its last graph

    def run(self, key: Hashable, forward: Run) -> None:
        """For one `key`, `forward` must read and write the same tensors, and never wait."""
        known = self._known.pop(key, 0)
        if isinstance(known, int):
            forward()
            known = known + 1 if known + 1 < WARMUP_RUNS else self._capture(forward)
        else:
            known()
        self._known[key] = known
        if len(self._known) > KEYS:
            del self._known[next(iter(self._known))]

    def _capture(self, forward: Run) -> Run:
        """Capturing runs nothing. On a CPU, as in a graph, the first arguments are kept."""
        if self._pool is None:
            return forward
        graph, mode = torch.cuda.CUDAGraph(), torch.is_inference_mode_enabled()
        # Other threads go on using the GPU, which the default mode would take for an error.
        capturing = torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local")
        gc.disable()  # freeing an old graph would spoil this one
        try:
            # Starting makes generator state that all graphs write to, so not in inference mode.
            with torch.inference_mode(False), capturing, torch.inference_mode(mode):
                forward()
        finally:
            gc.enable()
        self._first = self._first or graph
        return graph.replay
