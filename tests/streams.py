"""Server-sent events, read as a resuming client would."""

import json


def frames(response):
    """(id, data) of each event. `data` is parsed, except for `[DONE]`."""
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "data" in fields:
            data = fields["data"]
            yield fields["id"], data if data == "[DONE]" else json.loads(data)
            fields = {}


def text_of(chunks):
    return "".join(choice.text for chunk in chunks for choice in chunk.choices)
