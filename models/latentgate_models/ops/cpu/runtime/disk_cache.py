"""Keeps compiled kernels on disk. A damaged entry is rebuilt, and an unwritable folder bypassed."""

import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numba
from numba.core import caching

logger = logging.getLogger(__name__)

_HERE = Path(__file__).parent
_SOURCES = b"".join(
    (_HERE / f"{name}.py").read_bytes() for name in ("compiler", "thread_pool", "../vector")
)


class _CheckedFiles(caching.IndexDataCacheFile):
    """Numba's own raises on a truncated file, and would run machine code with a flipped bit."""

    def save(self, key: object, data: object) -> None:
        with suppress(OSError):  # such as a full disk
            payload = self._dump(data)
            super().save(key, (sha256(payload).digest(), payload))

    def load(self, key: object) -> Any:
        with suppress(Exception):  # unpickling fails in many ways
            digest, payload = super().load(key)
            if sha256(payload).digest() == digest:
                return pickle.loads(payload)
        return None

    def _load_index(self) -> dict[object, str]:
        with suppress(Exception):
            return super()._load_index()
        return {}


@contextmanager
def cached_on_disk() -> Iterator[bool]:
    """Gives the `cache` argument for functions that Numba wraps within."""
    before, folder = (numba.config.CACHE_DIR, caching.IndexDataCacheFile), _folder()
    numba.config.CACHE_DIR, caching.IndexDataCacheFile = folder, _CheckedFiles
    try:
        yield bool(folder)
    finally:
        numba.config.CACHE_DIR, caching.IndexDataCacheFile = before


@cache
def _folder() -> str:
    """Numba checks only a function's own file, so what all compiled code uses names the folder.

    A kernel's own sources are in its name, so a change to one compiles no other again.
    """
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "latentgate"
        folder = Path(numba.config.CACHE_DIR or home) / sha256(_SOURCES).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # the latter for a user with no home
        logger.warning("kernels compile at every start, since their cache is unwritable: %s", error)
        return ""
    return str(folder)
