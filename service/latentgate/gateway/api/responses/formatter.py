"""A chat job's events as a response object, and as its typed stream events."""

from collections.abc import Iterator, Sequence
from itertools import count

from latentgate.broker.gateway_client import CANCELLED
from latentgate.gateway.api.text.blocks import Block, Blocks, Change
from latentgate.gateway.formatter import Frame, FrameStream, ResponseFormatter
from latentgate_models.contract import Done, Event, Failed, Job, Last
from latentgate_models.contract.text import Json

ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
# What each kind of block is called in its events, and the field that holds all of its text.
EVENTS = {
    "reasoning": ("reasoning_text", "text"),
    "text": ("output_text", "text"),
    "call": ("function_call_arguments", "arguments"),
}


class ResponsesFormatter(ResponseFormatter, tag="responses"):
    stateful = True

    echo: Json = {}  # the request's fields that a response repeats
    messages: list[Json] = []  # the conversation before the output, if it is stored
    starting_after: int = -1  # a stream leaves out the sequence numbers up to this one

    def full_body(self, job: Job, log: Sequence[Event]) -> Json:
        """`log` may end anywhere."""
        return self._response(job, Blocks.of(job, log), log[-1] if log else None)

    def stream(self, job: Job) -> FrameStream:
        blocks, numbers = Blocks(job), count()
        opened = False

        def events(event: Event) -> Iterator[tuple[str, Json]]:
            nonlocal opened
            if not opened:
                opened, response = True, self._response(job, blocks, None)
                yield "created", {"response": response}
                yield "in_progress", {"response": response | {"status": "in_progress"}}
            for change in blocks.feed(event):
                yield from _item_events(job, change, _status(blocks, change[1], event))
            if isinstance(event, Last):
                response = self._response(job, blocks, event)
                yield response["status"].replace("cancelled", "failed"), {"response": response}

        def frames(event: Event) -> Iterator[Frame]:
            for name, fields in events(event):
                if (number := next(numbers)) > self.starting_after:
                    kind = f"response.{name}"
                    yield Frame({"type": kind, "sequence_number": number, **fields}, kind)

        return frames

    def _response(self, job: Job, blocks: Blocks, last: Event | None) -> Json:
        status, details, error, usage = "in_progress" if last else "queued", None, None, None
        if isinstance(last, Failed):
            status = "cancelled" if last.code == CANCELLED.code else "failed"
            code = "invalid_prompt" if last.status == 400 else "server_error"
            error = {"code": code, "message": last.message}
        elif isinstance(last, Done):
            status, usage = "completed", _usage(last, blocks)
            if blocks.last.finish == "length":
                status, details = "incomplete", {"reason": "max_output_tokens"}
        return self.echo | {
            "id": job.id.replace("-", "_"),
            "object": "response",
            "created_at": job.created,
            "model": job.model,
            "status": status,
            "error": error,
            "incomplete_details": details,
            "output": [_item(job, each, _status(blocks, each, last)) for each in blocks.blocks],
            "usage": usage,
        }


def _status(blocks: Blocks, block: Block, event: Event | None) -> str:
    """Of an item, at the time of `event`."""
    if block is not blocks.blocks[-1]:
        return "completed"
    if isinstance(event, Last):
        cut = isinstance(event, Failed) or blocks.last.finish == "length"
        return "incomplete" if cut else "completed"
    return "in_progress"


def _item(job: Job, block: Block, status: str) -> Json:
    item = {"id": _item_id(job, block), "status": status}
    if block.kind == "call":
        call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
        return item | {"type": "function_call", **call}
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
    return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _item_id(job: Job, block: Block) -> str:
    """It names its response, so that an `item_reference` can be followed."""
    return f"{ITEM_PREFIXES[block.kind]}_{job.id.partition('-')[2]}_{block.index}"


def _part(block: Block) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": EVENTS[block.kind][0], "text": block.text, **more}


def _item_events(job: Job, change: Change, status: str) -> Iterator[tuple[str, Json]]:
    what, block = change
    (name, whole), has_part = EVENTS[block.kind], block.kind != "call"
    place: Json = {"output_index": block.index}
    inside = place | {"item_id": _item_id(job, block)} | ({"content_index": 0} if has_part else {})
    text: Json = inside | ({"logprobs": []} if block.kind == "text" else {})
    if what == "delta":
        yield f"{name}.delta", text | {"delta": block.pieces[-1]}
    elif what == "start":
        empty: Json = {"content": []} if has_part else {}
        yield "output_item.added", place | {"item": _item(job, block, "in_progress") | empty}
        if has_part:
            yield "content_part.added", inside | {"part": _part(block)}
    else:
        yield (
            f"{name}.done",
            text | {whole: block.text} | ({} if has_part else {"name": block.name}),
        )
        if has_part:
            yield "content_part.done", inside | {"part": _part(block)}
        item = _item(job, block, status.replace("in_progress", "completed"))
        yield "output_item.done", place | {"item": item}


def _usage(done: Done, blocks: Blocks) -> Json:
    return {
        "input_tokens": done.input_tokens,
        "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": done.output_tokens,
        "output_tokens_details": {"reasoning_tokens": blocks.reasoning_tokens},
        "total_tokens": done.input_tokens + done.output_tokens,
    }
