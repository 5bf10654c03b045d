"""Reads an uploaded file as a viewer would show it."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps

from latentgate_models import budget
from latentgate_models.contract.image_limits import open_upload

MAX_SECONDS = 10  # of CPU time; the largest photo takes a third of it
READ_BYTES = 1024  # between checks of the time: a JPEG's scan of every pixel can be a dozen bytes
STRIP_PIXELS = 1 << 20  # converted at once, so that only the file's pixels and the result are whole


def read_upload(data: bytes, param: str, name: str = "") -> Image.Image:
    """An upright sRGB image with alpha."""
    with (
        budget.cpu_limit(MAX_SECONDS, f"Decoding {name or param}", param),
        open_upload(data, param, name) as image,
    ):
        image.decodermaxblock = READ_BYTES  # type: ignore[attr-defined]
        ImageOps.exif_transpose(image, in_place=True)
        shown, to_srgb = Image.new("RGBA", image.size), _colour_transform(image)
        rows = max(STRIP_PIXELS // image.width, 1)
        for top in range(0, image.height, rows):
            strip = image.crop((0, top, image.width, min(top + rows, image.height)))
            shown.paste(_as_shown(strip, to_srgb), (0, top))
        return shown


def over_white(image: Image.Image) -> Image.Image:
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image)  # in place: each copy of a photo is 200 MB
    return flat


def _colour_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    if profile := image.info.get("icc_profile"):
        grey = image.mode.startswith(("L", "I"))
        mode = "CMYK" if image.mode == "CMYK" else "L" if grey else "RGB"
        with suppress(OSError, ImageCms.PyCMSError):  # viewers pass over a broken profile too
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    return None


def _as_shown(image: Image.Image, to_srgb: ImageCms.ImageCmsTransform | None) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scaling
        levels = np.asarray(image, np.int32)
        opaque = levels != image.info.get("transparency", -1)
        bands = ((levels + 128) // 257).astype(np.uint8), opaque * np.uint8(255)
        image = Image.merge("LA", [Image.fromarray(band) for band in bands])
    shown = image.convert("RGBA")
    if to_srgb:
        colours = to_srgb.apply(image.convert(to_srgb.input_mode))
        shown = Image.merge("RGBA", (*colours.split(), shown.getchannel("A")))
    return shown
