"""A reply as a series of blocks of reasoning, text and tool calls, as typed APIs stream it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from latentgate.gateway.api.text.formatting import call_id
from latentgate_models.contract import Done, Event, Job
from latentgate_models.contract.text import Delta

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""  # of a call
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Change = tuple[Literal["start", "delta", "stop"], Block]  # a delta is the block's last piece


class Blocks:
    """Follows the log of a job with one choice."""

    def __init__(self, job: Job) -> None:
        self.blocks: list[Block] = []
        self.last = Delta(0, None)
        self.reasoning_tokens = 0
        self._job, self._blank = job, ""

    @classmethod
    def of(cls, job: Job, log: Sequence[Event]) -> Self:
        blocks = cls(job)
        for event in log:
            for _ in blocks.feed(event):
                pass
        return blocks

    def feed(self, event: Event) -> Iterator[Change]:
        if isinstance(event, Done):
            if self._blank or not self.blocks:
                yield from self._write("text", self._blank)
            yield "stop", self.blocks[-1]
        elif isinstance(event, Delta):
            self.last = event
            if event.reasoning:
                self.reasoning_tokens += 1
                yield from self._write("reasoning", event.reasoning)
            # Blank space before a call is layout, and no block of its own.
            text, self._blank = self._blank + event.text, ""
            if text.strip() or (text and self.blocks and self.blocks[-1].kind == "text"):
                yield from self._write("text", text)
            elif not event.calls:
                self._blank = text
            for call in event.calls:
                if call.name is not None:
                    own = call_id(self._job, event.choice, call.index)
                    yield from self._start(Block("call", len(self.blocks), call.name, own))
                yield from self._write("call", call.arguments)

    def _write(self, kind: Kind, text: str) -> Iterator[Change]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._start(Block(kind, len(self.blocks)))
        if text:
            self.blocks[-1].pieces.append(text)
            yield "delta", self.blocks[-1]

    def _start(self, block: Block) -> Iterator[Change]:
        if self.blocks:
            yield "stop", self.blocks[-1]
        self.blocks.append(block)
        yield "start", block
