"""Images inside a JSON body."""

import base64
import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from latentgate_models.contract import RequestError

HEADER = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
ADDRESS = re.compile(r"\s*[a-z]{1,16}:", re.IGNORECASE)


def _unwrapped(value: Any) -> Any:
    """OpenAI's `{"image_url": URL}`, or the `{"image_url": {"url": URL}}` of its chats."""
    if isinstance(value, dict) and value.get("file_id"):
        raise ValueError("there is no file store. Send the image as a data URL")
    for key in "image_url", "url":
        if isinstance(value, dict) and key in value:
            value = value[key]
    return value


DataUrl = Annotated[str, BeforeValidator(_unwrapped)]


def decode(url: str, param: str) -> bytes:
    """The bytes of a data URL, or of bare base64."""
    if not (header := HEADER.match(url)) and ADDRESS.match(url):
        message = f"{param} is never fetched. Send it as data:image/png;base64,... instead."
        raise RequestError(message, param)
    try:
        return base64.b64decode(url[header.end() if header else 0 :] + "==")
    except ValueError:
        raise RequestError(f"{param} is not valid base64.", param) from None
