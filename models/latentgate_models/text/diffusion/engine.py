"""The engine for text diffusion. Jobs share each pass of the network, and stream block by block."""

from collections.abc import Sequence
from typing import Any

import torch

from latentgate_models.contract import Event, Job, ModelInfo, RequestError
from latentgate_models.contract.text import Chat, TextRequest
from latentgate_models.round_robin import round_robin
from latentgate_models.text.diffusion.canvas import Canvas, Denoiser
from latentgate_models.text.inputs.processor import InputProcessor, PreparedRequest
from latentgate_models.text.outputs.choice import Choice
from latentgate_models.text.outputs.processor import OutputProcessor


class DiffusionEngine:
    def __init__(self, denoiser: Denoiser, inputs: InputProcessor, capacity: int) -> None:
        self.info = ModelInfo("text", capacity, inputs.context_length)
        self._denoiser, self._inputs = denoiser, inputs
        self._canvases: dict[Choice, Canvas] = {}
        self._outputs = OutputProcessor(self._open_block, self._canvases.__delitem__)

    def prepare(self, job: Job, log: Sequence[Event]) -> PreparedRequest:
        if isinstance(job.request, TextRequest):
            self._refuse_unsupported(job.request)
        return self._inputs.prepare(job, log)

    def add(self, prepared: PreparedRequest) -> None:
        self._outputs.add(prepared)

    def cancel(self, job_id: str) -> None:
        self._outputs.cancel(job_id)

    def room(self) -> int:
        return self.info.capacity - len(self._canvases)

    def backlogged(self) -> set[str]:
        running = {canvas.choice.job_id for canvas in self._batch()}
        return {each.sequence.tenant for each in self._canvases if each.job_id not in running}

    def step(self) -> list[tuple[str, Event]]:
        if canvases := self._batch():
            self._denoiser.step(canvases)
        for canvas in canvases:
            canvas.steps_taken += 1
            if canvas.settled:
                choice = canvas.choice
                # After a failover, the log may already hold the block's beginning.
                new = canvas.settled[len(choice.sequence.tokens) - len(canvas.before) :] or [-1]
                if all(self._outputs.accept(choice, token) for token in new):
                    self._open_block(choice, canvas.memory)
        return self._outputs.drain()

    def _batch(self) -> list[Canvas]:
        """Tenants take its places in turn, and within a tenant, jobs do."""
        by_job = round_robin(self._canvases, lambda choice: choice.job_id)
        choices = round_robin(by_job, lambda choice: choice.sequence.tenant)
        return [self._canvases[choice] for choice in choices[: self.info.capacity]]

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
            "structured_outputs": request.grammar,
            "prompt_logprobs": request.prompt_logprobs is not None,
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
