"""The engine for text diffusion. Jobs share each pass of the network, and stream block by block."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from latentgate_models.contract import Card, Event, Job, RequestError
from latentgate_models.contract.text import Chat, TextRequest
from latentgate_models.text.choice import Choice
from latentgate_models.text.diffusion.canvas import Canvas, Denoiser
from latentgate_models.text.preparer import Generation, Preparer
from latentgate_models.text.roster import Roster


class DiffusionEngine:
    def __init__(self, denoiser: Denoiser, preparer: Preparer, capacity: int) -> None:
        self.card = Card("text", capacity, preparer.context_length)
        self._denoiser, self._preparer = denoiser, preparer
        self._canvases: dict[Choice, Canvas] = {}
        self._roster = Roster(self._open_block, self._canvases.__delitem__)

    def prepare(self, job: Job, log: Sequence[Event]) -> Generation:
        if isinstance(job.request, TextRequest):
            self._refuse_unsupported(job.request)
        return self._preparer.prepare(job, log)

    def add(self, generation: Generation) -> None:
        self._roster.add(generation)

    def cancel(self, job_id: str) -> None:
        self._roster.cancel(job_id)

    def room(self) -> int:
        return self.card.capacity - len(self._canvases)

    def step(self) -> list[tuple[str, Event]]:
        if canvases := list(islice(self._canvases.values(), self.card.capacity)):
            self._denoiser.step(canvases)
        for canvas in canvases:
            canvas.steps_taken += 1
            if canvas.settled:
                choice = canvas.choice
                # After a failover, the log may already hold the block's beginning.
                new = canvas.settled[len(choice.sequence.tokens) - len(canvas.before) :] or [-1]
                if all(self._roster.accept(choice, token) for token in new):
                    self._open_block(choice, canvas.memory)
        return self._roster.drain()

    def _open_block(self, choice: Choice, memory: Any = None) -> None:
        number, logged = divmod(choice.generated, self._denoiser.block)
        before = choice.sequence.tokens[: len(choice.sequence.tokens) - logged]
        noise = torch.Generator().manual_seed(choice.sampler.bits(number))
        left = choice.limit - choice.generated + logged
        self._canvases[choice] = Canvas(choice, before, left, noise, memory)

    def _refuse_unsupported(self, request: TextRequest) -> None:
        """These are defined for tokens that are chosen from left to right."""
        sampling = request.sampling
        tools = any(isinstance(prompt, Chat) and prompt.tools for prompt in request.prompts)
        asked = {
            "response_format": request.json_schema is not None,
            "tools": tools and request.tool_choice.mode != "none",
            "logprobs": request.logprobs is not None,
            "min_tokens": request.min_tokens,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repetition_penalty": sampling.repetition_penalty not in (None, 1),
            "suffix": request.suffix and not self._denoiser.fills,
        }
        for name in filter(asked.get, asked):
            raise RequestError(f"This diffusion model does not take `{name}`: leave it out.", name)
