"""Copies between host and device that do not wait for the work already queued.

Only page-locked memory allows that. Torch keeps such a buffer until its copy is done.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], list[int]]:
    """Queues the copy. The result waits for it, and for nothing queued after it."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()

    def wait() -> list[int]:
        done.synchronize()
        return copy.tolist()

    return wait
