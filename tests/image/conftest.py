from functools import cache
from typing import Any, NamedTuple

import pytest


class Saved(NamedTuple):
    folder: Any
    pipeline: Any
    engine: Any


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A family's small checkpoint by name, with its diffusers pipeline and our engine."""
    from latentgate_models.image.engine import load_image_engine
    from tests.image import checkpoints

    @cache
    def saved(name):
        folder = tmp_path_factory.mktemp(name)
        pipeline = checkpoints.save(name, folder)
        return Saved(folder, pipeline, load_image_engine(folder))

    return saved
