"""Reads an uploaded file as a viewer would show it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps

from latentgate_models.contract import RequestError

FORMATS = ("PNG", "JPEG", "WEBP")
MAX_UPLOAD_PIXELS = 52_000_000  # a phone camera's


def check_upload(data: bytes, param: str) -> None:
    """Finds what is wrong with a file's header and checksums, without decoding it."""
    with _opened(data, param) as image:
        image.verify()


def read_upload(data: bytes, param: str) -> Image.Image:
    """An upright sRGB image with alpha."""
    with _opened(data, param) as image:
        return _as_shown(ImageOps.exif_transpose(image))


@contextmanager
def _opened(data: bytes, param: str) -> Iterator[Image.Image]:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_UPLOAD_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError:
        message = f"{param} has more than {MAX_UPLOAD_PIXELS} pixels. Scale it down."
        raise RequestError(message, param, status=413) from None
    except Exception:  # each of Pillow's decoders fails in its own way
        message = f"{param} is damaged, or is not an image. Send a whole PNG, JPEG or WebP file."
        raise RequestError(message, param) from None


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
