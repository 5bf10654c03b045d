"""Reads an uploaded file as a viewer would show it."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps

from latentgate_models.contract.image_limits import open_upload


def read_upload(data: bytes, param: str) -> Image.Image:
    """An upright sRGB image with alpha."""
    with open_upload(data, param) as image:
        return _as_shown(ImageOps.exif_transpose(image))


def _as_shown(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scaling
        levels = np.asarray(image)
        clear = levels == image.info.get("transparency", -1)
        image = Image.fromarray(np.dstack([(levels / 257).round(), ~clear * 255]).astype(np.uint8))
    shown = image.convert("RGBA")
    if profile:
        with suppress(OSError, ImageCms.PyCMSError):  # viewers pass over a broken profile too
            source = image.convert({"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB"))
            srgb = ImageCms.createProfile("sRGB")
            colours = ImageCms.profileToProfile(source, io.BytesIO(profile), srgb, outputMode="RGB")
            assert colours is not None
            shown = Image.merge("RGBA", (*colours.split(), shown.getchannel("A")))
    return shown
