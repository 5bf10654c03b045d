"""Between pictures and tensors."""

import io
import math
import struct

import numpy as np
import torch
from isal import isal_zlib
from PIL import Image, ImageOps, PngImagePlugin
from torch import Tensor

from latentgate_models.contract import RequestError
from latentgate_models.contract.image import Format, Size, format_size

SETTINGS_KEY = "latentgate"
JPEG_NOISE = 16  # levels by which a mask may miss black, white or grey


def cover(image: Image.Image, size: Size) -> Image.Image:
    """Scaled to cover `size`, and cropped to it."""
    return ImageOps.fit(image, size, Image.Resampling.LANCZOS)


def to_pixels(image: Image.Image) -> Tensor:
    """[3, height, width] in [-1, 1]."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1


def to_repaint(mask: Image.Image, shape: Size, size: Size) -> Tensor:
    """[1, height, width] at `size`: 1 where the mask is transparent or, if it is nowhere, white."""
    if not math.isclose(mask.width / mask.height, shape[0] / shape[1], rel_tol=0.02):
        raise RequestError(
            f"mask is {format_size(mask.size)} but image is {format_size(shape)}. "
            "Give them one shape.",
            "mask",
        )
    bands = [np.array(ImageOps.fit(mask.getchannel(c), size, Image.Resampling.BOX)) for c in "RGBA"]
    if bands[3].min() < 255:
        return 1 - torch.from_numpy(bands[3])[None] / 255
    grey = torch.from_numpy(bands[1])[None].float()
    if np.ptp(bands[:3], axis=0).max() > JPEG_NOISE or grey.max() <= JPEG_NOISE:
        raise RequestError(
            "mask marks nothing. Erase the area to repaint, or paint it white on black.", "mask"
        )
    return (grey / 255).where(grey > JPEG_NOISE, 0).where(grey < 255 - JPEG_NOISE, 1)


def write(pixels: Tensor, kind: Format, quality: int, settings: str | None = None) -> bytes:
    """A file of `pixels`, [3, height, width] in [-1, 1]. Only a PNG carries `settings`."""
    levels = (pixels * 127.5 + 127.5).round().clamp(0, 255).to(torch.uint8)
    array, file = levels.permute(1, 2, 0).contiguous().cpu().numpy(), io.BytesIO()
    if kind == "png":
        _write_png(array, file, settings)
    else:
        Image.fromarray(array).save(file, kind, quality=quality)
    return file.getvalue()


def _write_png(array: np.ndarray, file: io.BytesIO, settings: str | None) -> None:
    """Pillow's is a tenth smaller, but takes a sixth as long as a GPU takes to draw the image."""
    height, width, _ = array.shape
    rises = np.diff(array.reshape(height, -1), axis=0, prepend=np.uint8(0))
    rows = np.pad(rises, ((0, 0), (1, 0)), constant_values=2)  # filter 2: less the row above
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"IHDR", struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0))  # 8-bit RGB
    if settings is not None:
        chunks.add_itxt(SETTINGS_KEY, settings)
    chunks.add(b"IDAT", isal_zlib.compress(rows, 1))
    chunks.add(b"IEND", b"")
    file.write(b"\x89PNG\r\n\x1a\n")
    for name, data, _ in chunks.chunks:
        PngImagePlugin.putchunk(file, name, data)
