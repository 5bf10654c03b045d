"""Requests with which one key could stop the others, as arguments of `http.post`."""

import io
import json
import secrets

from PIL import Image

from tests.processes import SMOL

CHAT, COMPLETIONS, IMAGES = "/v1/chat/completions", "/v1/completions", "/v1/images/generations"
PATTERNS = {"patternProperties": {f"^key{i}_": {"type": "integer"} for i in range(1000)}}
ALL_OF = {
    "allOf": [
        {"enum": [f"v{i}" for i in range(4000)]},
        *({"anyOf": [{"minLength": i % 2}, {"maxLength": 50 + i}]} for i in range(12)),
    ]
}
SLOW_REGEXES = {  # within every limit on size and count
    "properties": {f"p{i}": {"pattern": f"(?i){i}" + r"[\p{L}--x]" * 60} for i in range(30)}
}


def chat(content="Hi", **fields):
    messages = [{"role": "user", "content": content}]
    return {"url": CHAT, "json": {"model": SMOL, "messages": messages, "max_tokens": 1} | fields}


def image(**fields):
    return {"url": IMAGES, "json": {"model": "demo", "prompt": "a red sneaker"} | fields}


def completion(**fields):
    return {"url": COMPLETIONS, "content": json.dumps({"model": SMOL} | fields, separators=",:")}


def with_schema(schema, **fields):
    return chat(response_format={"type": "json_object", "schema": schema}, **fields)


def edit(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    form = {"model": "demo", "prompt": "a red sneaker", "size": "32x32", "num_inference_steps": 4}
    return {"url": "/v1/images/edits", "data": form, "files": {"image": file.getvalue()}}


def wide_chat(**fields):
    return chat(n=128, max_tokens=2000, ignore_eos=True, **fields)


def long_prompt(**fields):
    return chat(secrets.token_hex(4) + " word" * 5000, **fields)


def long_images(**fields):
    return image(n=16, num_inference_steps=1000, clip_guidance_scale=1, **fields)


def grey_png():
    return edit(Image.new("I;16", (7200, 7200), 30_000))


def photo():
    """48 megapixels, taken upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return edit(Image.radial_gradient("L").convert("RGB").resize((8000, 6000)), "JPEG", exif=exif)


def many_values(field, item, count=8_000_000):
    items = ((item + b",") * count)[:-1]
    body = b'{"model": "%s", "prompt": "Hi", "%s": [%s]}' % (SMOL.encode(), field, items)
    return {"url": COMPLETIONS, "content": body}
