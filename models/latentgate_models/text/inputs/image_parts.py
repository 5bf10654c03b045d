"""While messages are adapted to a template, their content is text, with a marker for each image."""

import re
import secrets

from msgspec import structs

from latentgate_models.contract.text import Chat, Json

# No client can spell them. The first becomes a part again; the second stays in the rendered text.
PART, TRACER = secrets.token_hex(16), secrets.token_hex(16)


def image_parts(chat: Chat) -> list[Json]:
    lists = (message["content"] for message in chat.messages)
    return [p for parts in lists if isinstance(parts, list) for p in parts if p["type"] == "image"]


def with_markers(chat: Chat, marker: str = PART) -> Chat:
    """A marker holds its image's index in `image_parts`."""
    indices = iter(range(len(image_parts(chat))))

    def as_text(content: str | list[Json]) -> str:
        if isinstance(content, str):
            return content
        return "".join(p["text"] if "text" in p else f"{marker}{next(indices)};" for p in content)

    messages = [message | {"content": as_text(message["content"])} for message in chat.messages]
    return structs.replace(chat, messages=messages, images={})


def traced_order(text: str) -> list[int]:
    """Templates may reorder messages, as Gemma 4's does with the results of calls."""
    return [int(index) for index in re.findall(rf"{TRACER}(\d+);", text)]


def with_parts(message: Json) -> Json:
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    if PART not in text:
        return message
    pieces = re.split(rf"({PART}\d+;)", text)
    parts = [
        {"type": "image"} if piece.startswith(PART) else {"type": "text", "text": piece}
        for piece in pieces
        if piece
    ]
    return message | {"content": parts}
