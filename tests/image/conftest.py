from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import pytest
import torch

from latentgate_models.image import linears
from latentgate_models.image.load import load_image_engine
from tests.image import checkpoints


class Saved(NamedTuple):
    folder: Any
    pipeline: Any
    engine: Any


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A family's small checkpoint, by name or builder, with its pipeline and our engine."""

    @cache
    def saved(name):
        folder = tmp_path_factory.mktemp(getattr(name, "__name__", name))
        pipeline = checkpoints.save(name, folder)
        with patch.object(linears, "LARGE", 1):  # as the layers of a real checkpoint would be
            return Saved(folder, pipeline, load_image_engine(folder))

    return saved


@pytest.fixture(scope="module", autouse=True)
def torch_threads():
    """Loading a tiny SD3 leaves torch one thread, which would slow the tests that follow."""
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)
