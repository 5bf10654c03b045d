import io

import numpy as np
import pytest
import torch
from PIL import Image

from latentgate_models.image.io import files


@pytest.mark.parametrize(("height", "width"), [(1, 1), (7, 300), (300, 7)])
def test_pillow_reads_our_png_exactly(height, width):
    levels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    data = files.write(torch.from_numpy(levels).permute(2, 0, 1) / 127.5 - 1, "png", 100, "é")
    Image.open(io.BytesIO(data)).verify()  # the checksums
    image = Image.open(io.BytesIO(data))
    assert (np.asarray(image).tolist(), image.text) == (levels.tolist(), {"latentgate": "é"})
