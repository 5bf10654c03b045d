"""Between pictures and tensors."""

import io
import zlib

import numpy as np
import torch
from PIL import Image, ImageOps, PngImagePlugin
from torch import Tensor

from latentgate_models.contract import RequestError
from latentgate_models.contract.image import Format
from latentgate_models.image.sizes import Size, spell

SETTINGS_KEY = "latentgate"
FAST_PNG = {"compress_type": zlib.Z_RLE}  # a photograph is about as small, in a fifth of the time


def to_pixels(image: Image.Image, size: Size) -> Tensor:
    """[3, height, width] in [-1, 1]: over white, scaled to cover `size`, and cropped to it."""
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    fitted = ImageOps.fit(flat, size, Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(fitted)).permute(2, 0, 1) / 127.5 - 1


def to_repaint(mask: Image.Image, image: Image.Image, size: Size) -> Tensor:
    """[1, height, width]: 1 where the mask is transparent, and 0 where it is opaque."""
    if mask.size != image.size:
        raise RequestError(
            f"mask is {spell(mask.size)} but image is {spell(image.size)}. Make them one size.",
            "mask",
        )
    alpha = np.array(ImageOps.fit(mask.getchannel("A"), size, Image.Resampling.BOX))
    if alpha.min() == 255:
        raise RequestError(
            "mask has no transparent pixels. Erase the area to repaint; its colour does not count.",
            "mask",
        )
    return 1 - torch.from_numpy(alpha)[None] / 255


def write(pixels: Tensor, kind: Format, quality: int, settings: str | None = None) -> bytes:
    """A file of `pixels`, [3, height, width] in [-1, 1]. Only a PNG carries `settings`."""
    levels = (pixels * 127.5 + 127.5).round().clamp(0, 255).to("cpu", torch.uint8)
    image, file = Image.fromarray(levels.permute(1, 2, 0).numpy()), io.BytesIO()
    if kind == "png":
        notes = PngImagePlugin.PngInfo()
        if settings is not None:
            notes.add_itxt(SETTINGS_KEY, settings)
        image.save(file, kind, pnginfo=notes, **FAST_PNG)
    else:
        image.save(file, kind, quality=quality)
    return file.getvalue()
