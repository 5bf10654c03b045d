"""CUDA graph capture and replay: launches that recur are captured once, and then cost one."""

import gc
import threading
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

Run = Callable[[], object]

WARMUP_RUNS = 2  # of a key before it is captured. The first compiles kernels and makes buffers.
KEYS = 512  # that are kept
WAITED = "synchronizing CUDA operation"  # in torch's warning


def bucket(count: int) -> int:
    """`count`, rounded up to one of four sizes an octave: 1 to 8, 10, 12, 14, 16, 20, 24..."""
    step = 1 << max((count - 1).bit_length() - 3, 0)
    return -(-count // step) * step


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        # A replay, the runs so far, or `None` for a pass that cannot be captured.
        self._known: dict[Hashable, Run | int | None] = {}
        self._results: dict[Hashable, Tensor] = {}  # of traces
        self._outputs: dict[Hashable, Tensor] = {}  # the memory of those, by shape and type
        # Graphs run one at a time and leave nothing in their scratch memory, so they share it.
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._first: torch.cuda.CUDAGraph | None = None  # a pool ends with its last graph

    def run(self, key: Hashable, forward: Run, may_wait: bool = False) -> None:
        """For one `key`, `forward` must read and write the same tensors.

        If it `may_wait` for the device, it is watched, and captured only if it does not.
        """
        known = self._known.pop(key, 0)
        if not isinstance(known, int):
            (known or forward)()
        elif known + 1 < WARMUP_RUNS:
            forward()
            known += 1
        elif may_wait and self._pool is not None:
            known = None if _waits(forward) else self._capture(forward)
        else:
            forward()
            known = self._capture(forward)
        self._known[key] = known
        if len(self._known) > KEYS:
            del self._known[oldest := next(iter(self._known))]
            self._results.pop(oldest, None)

    def trace(self, key: Hashable, forward: Callable[[], Tensor], most_rows: int) -> Tensor:
        """As `run`, for another library's code. Results share memory, as logits are large."""

        def keep() -> None:
            result = forward()
            if (kind := (result.shape[1:], result.dtype)) not in self._outputs:
                self._outputs[kind] = result.new_empty(most_rows, *result.shape[1:])
            self._results[key] = self._outputs[kind][: len(result)].copy_(result)

        self.run(key, keep, may_wait=True)
        return self._results[key]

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


def _waits(forward: Run) -> bool:
    """Runs it. Reading a value waits for the device, and so does a plain copy from the host.

    torch warns of every thread's waits, such as an image encoder's, but only this one's count.
    """
    caught: list[tuple[int, str]] = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda text, *_: caught.append((threading.get_ident(), str(text)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            forward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any(thread == threading.get_ident() and WAITED in text for thread, text in caught)
