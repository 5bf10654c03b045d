"""Recognises a want of memory and a GPU's faults, which each library reports in its own way."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from latentgate_models.contract import LoadError

# The system's ENOMEM, torch's allocator on a CPU, and torch's on a GPU.
NO_MEMORY = re.compile(r"cannot allocate memory|can't allocate memory|out of memory", re.IGNORECASE)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(NO_MEMORY.search(str(error)))


def is_device_fault(error: Exception) -> bool:
    """Only a new process clears one. cuBLAS's come as plain `RuntimeError`s."""
    from_cuda = isinstance(error, RuntimeError) and str(error).startswith("CUDA error")
    return from_cuda or type(error).__name__ == "AcceleratorError"


@contextmanager
def short_of_memory(model: str) -> Iterator[None]:
    """Around the loading of `model`, turns a want of memory into a `LoadError`."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise LoadError(
            f"there is too little memory for {model}: free some, choose a smaller model "
            "or, for text, lower --kv-cache-mb or use --quantize int8"
        ) from None
