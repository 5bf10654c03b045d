"""A chat job's events as a message, and as its stream events."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import pydantic_core

from latentgate.gateway.api.text.blocks import Block, Blocks, Change
from latentgate.gateway.errors import anthropic_error
from latentgate.gateway.formatter import Frame, FrameStream, ResponseFormatter
from latentgate_models.contract import Done, Event, Failed, Job, Started
from latentgate_models.contract.text import Json

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTAS = {  # each kind of block's type of delta, and its field
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
SIGNATURE = "unsigned"  # clients send back only the thinking that has one


class MessageFormatter(ResponseFormatter, tag="anthropic"):
    stateful = True

    def full_body(self, job: Job, log: Sequence[Event]) -> Json:
        blocks, done = Blocks.of(job, log), log[-1]
        assert isinstance(done, Done)
        content = list(map(_content, blocks.blocks))
        return _message(job) | _stop(blocks) | {"content": content, "usage": _usage(done)}

    def stream(self, job: Job) -> FrameStream:
        blocks = Blocks(job)

        def events(event: Event) -> Iterator[Json]:
            if isinstance(event, Started):
                yield {"type": "message_start", "message": _message(job)}
            for change in blocks.feed(event):
                yield from _block_events(change)
            if isinstance(event, Done):
                yield {"type": "message_delta", "delta": _stop(blocks), "usage": _usage(event)}
                yield {"type": "message_stop"}
            elif isinstance(event, Failed):
                yield anthropic_error(event)

        return lambda event: (Frame(each, each["type"]) for each in events(event))


def _message(job: Job) -> Json:
    return {
        "id": job.id,
        "type": "message",
        "role": "assistant",
        "model": job.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(Done()),  # the real one comes at the end
    }


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = {}
    with suppress(ValueError):  # `max_tokens` may have cut them anywhere
        arguments = pydantic_core.from_json(block.text, allow_partial=True)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _block_events(change: Change) -> Iterator[Json]:
    what, block = change
    event, (kind, field) = (
        {"type": f"content_block_{what}", "index": block.index},
        DELTAS[block.kind],
    )
    if what == "start":
        yield event | {"content_block": _content(block)}
    elif what == "delta":
        yield event | {"delta": {"type": kind, field: block.pieces[-1]}}
    else:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": SIGNATURE}
            yield event | {"type": "content_block_delta", "delta": signature}
        yield event


def _stop(blocks: Blocks) -> Json:
    last = blocks.last
    reason = "stop_sequence" if last.stop else STOP_REASONS[last.finish or "stop"]
    return {"stop_reason": reason, "stop_sequence": last.stop}


def _usage(done: Done) -> Json:
    """Here `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": done.input_tokens - done.cached_tokens,
        "cache_read_input_tokens": done.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": done.output_tokens,
    }
