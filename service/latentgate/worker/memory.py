"""Recognises a want of memory, which each library reports in its own way."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from latentgate_models.contract import LoadError

# The system's ENOMEM, torch's allocator on a CPU, and torch's on a GPU.
NO_MEMORY = re.compile(r"cannot allocate memory|can't allocate memory|out of memory", re.IGNORECASE)


@contextmanager
def short_of_memory(model: str) -> Iterator[None]:
    """Around the loading of `model`, turns a want of memory into a `LoadError`."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, MemoryError) or NO_MEMORY.search(str(error))):
            raise
        raise LoadError(
            f"there is too little memory for {model}: free some, choose a smaller model "
            "or, for text, lower --kv-cache-mb or, on a CPU, use --quantize int8"
        ) from None
