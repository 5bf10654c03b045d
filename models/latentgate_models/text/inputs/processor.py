"""The input processor: validates and tokenizes a job and builds its choices, on another thread."""

from collections.abc import Collection, Iterator
from collections.abc import Sequence as Series
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import msgspec

from latentgate_models import budget
from latentgate_models.contract import (
    TEXT_ONLY,
    Done,
    Event,
    Job,
    RequestError,
    Started,
    images_refused,
)
from latentgate_models.contract.text import (
    Chat,
    Delta,
    Echo,
    Json,
    Prompt,
    TextRequest,
    Tokenized,
    TokenizeRequest,
)
from latentgate_models.text.core.sequence import Sequence
from latentgate_models.text.inputs.chat_template import ChatTemplate
from latentgate_models.text.inputs.image_parts import (
    TRACER,
    image_parts,
    traced_order,
    with_markers,
)
from latentgate_models.text.inputs.images import ChatImage, ImageInputs, not_shown
from latentgate_models.text.inputs.tokenizer import Vocabulary
from latentgate_models.text.outputs.choice import Choice
from latentgate_models.text.outputs.formats.reply import Position, ReplyFormat
from latentgate_models.text.outputs.grammar.constraint import Constraint, constrain
from latentgate_models.text.outputs.grammar.trial import Trial, check_cost
from latentgate_models.text.outputs.parser import OutputParser
from latentgate_models.text.outputs.stop_strings import StopStrings
from latentgate_models.text.sampling import Sampler

MAX_TOKENIZED_BYTES = 1 << 20  # of a text for /tokenize, where no context length limits it
MAX_BYTES_PER_TOKEN = 16  # of the context, for a longer prompt than that
TEMPLATE_TOKENS_PER_SECOND = 25_000  # of CPU time: a tenth of the usual speed


@dataclass
class PreparedRequest:
    job_id: str
    choices: list[Choice] = field(default_factory=list)
    ready: list[Event] = field(default_factory=list)  # events that need no model

    def done(self) -> Done:
        """A prompt counts once, however many choices continue it."""
        firsts = [choice for choice in self.choices if choice.index % choice.request.n == 0]
        prompts = [
            (len(c.sequence.tokens) - c.generated, c.sequence.cached_tokens or 0) for c in firsts
        ]
        return Done(
            input_tokens=sum(length for length, _ in prompts),
            output_tokens=sum(choice.generated for choice in self.choices),
            cached_tokens=sum(map(min, prompts)),
        )


class _TokenizedPrompt(NamedTuple):
    """A prompt that fits the context."""

    tokens: list[int]
    suffix: list[int]
    limit: int  # tokens that may be written
    tools: list[Json]
    reply: ReplyFormat = ReplyFormat()
    position: Position = "text"
    images: Series[ChatImage] = ()


class InputProcessor:
    def __init__(
        self,
        vocabulary: Vocabulary,
        context_length: int,
        defaults: Json,
        adapters: Collection[str] = (),
        add_special_tokens: bool = True,
        images: ImageInputs | str = TEXT_ONLY,
    ) -> None:
        """`defaults` is its generation config. A string says why it reads no images."""
        self._images = None if isinstance(images, str) else images
        self.image_refusal = images if isinstance(images, str) else ""
        self.context_length, self.adapters = context_length, tuple(adapters)
        self._vocabulary, self._defaults = vocabulary, defaults
        self._template, self._special = ChatTemplate(vocabulary), add_special_tokens
        # Tokenizing cannot be interrupted, and takes a hundred times the text's memory.
        self._max_bytes = max(context_length * MAX_BYTES_PER_TOKEN, MAX_TOKENIZED_BYTES)
        self._template_seconds = 1.5 + context_length / TEMPLATE_TOKENS_PER_SECOND

    def prepare(self, job: Job, log: Series[Event]) -> PreparedRequest:
        if isinstance(job.request, TokenizeRequest):
            answered = any(isinstance(event, Tokenized) for event in log)
            return PreparedRequest(
                job.id, ready=[] if answered else [self._tokenize(job, job.request)]
            )
        if not isinstance(request := job.request, TextRequest):
            raise RequestError(f"{job.model!r} is a text model.", "model")
        self._vocabulary.check(request.sampling.logit_bias, "logit_bias")
        self._vocabulary.check(request.stop_token_ids, "stop_token_ids")
        choices = list(self._choices(job, request, self._first_context(log)))
        prepared = PreparedRequest(job.id, choices)
        for event in log:
            if isinstance(event, Delta):
                if choices[event.choice].accept(event.token).finish and not event.finish:
                    raise _outgrown(self.context_length)
            elif isinstance(event, Echo):
                choices[event.choice].echo = choices[event.choice].sequence.logprobs_from = None
        for choice in choices:
            if choice.sequence.logprobs_from is None:
                if choice.echo:
                    prepared.ready.append(choice.echo)
                if not choice.limit and not choice.finish:
                    prepared.ready.append(choice.accept(None))
        return prepared

    def _first_context(self, log: Series[Event]) -> int:
        """The context length of the worker that began the job."""
        begun = log[0].context_length if log and isinstance(log[0], Started) else None
        return begun or self.context_length

    def _tokenize(self, job: Job, request: TokenizeRequest) -> Tokenized:
        if (size := _size(request.prompt)) > MAX_TOKENIZED_BYTES:
            message = f"The input has {size} bytes, over the limit of {MAX_TOKENIZED_BYTES}."
            raise RequestError(message, "prompt")
        tokens, _ = self._encode(job, request.prompt, request.add_special_tokens, "tokens")
        return Tokenized(tokens, self._vocabulary.decode(tokens), self.context_length)

    def _encode(
        self, job: Job, prompt: Prompt, special: bool, name: str
    ) -> tuple[list[int], list[ChatImage]]:
        images: list[ChatImage] = []
        if isinstance(prompt, Chat) and prompt.images:
            tokens, images = self._encode_with_images(job, prompt, name)
        elif isinstance(prompt, Chat):
            with budget.cpu_limit(self._template_seconds, "Applying the chat template", name):
                tokens = self._template.encode(prompt, job.created, self._max_bytes)
        else:
            tokens = self._vocabulary.encode(prompt, special) if isinstance(prompt, str) else prompt
        self._vocabulary.check(tokens, name)
        return tokens, images

    def _encode_with_images(
        self, job: Job, chat: Chat, name: str
    ) -> tuple[list[int], list[ChatImage]]:
        if not self._images:
            raise images_refused(self.image_refusal)
        with budget.cpu_limit(2 * self._template_seconds, "Applying the chat template", name):
            text = self._template.render(with_markers(chat), job.created, self._max_bytes)
            traced = self._template.render(with_markers(chat, TRACER), job.created, self._max_bytes)
        parts, images = image_parts(chat), list[ChatImage]()
        if sorted(order := traced_order(traced)) != list(range(len(parts))):
            raise not_shown()
        salt = job.tenant, getattr(job.request, "cache_salt", "")
        for part in map(parts.__getitem__, order):
            images.append(self._images.process(part, chat.images[part["image"]], salt))
            # Checked as they come, since pixels take far more memory than files.
            if (count := sum(image.processed.count for image in images)) > self.context_length:
                problem = f"the images take {count} or more. Send fewer, or smaller ones"
                raise self._too_long(problem, name)
        return self._template.tokenize(self._images.expand(text, images)), images

    def _too_long(self, problem: str, name: str) -> RequestError:
        limit = f"This model's maximum context length is {self.context_length} tokens"
        return RequestError(f"{limit}, but {problem}.", name, "context_length_exceeded")

    def _fit(
        self, job: Job, prompt: Prompt, request: TextRequest, first_context: int
    ) -> _TokenizedPrompt:
        context, name = self.context_length, "messages" if isinstance(prompt, Chat) else "prompt"
        too_long = partial(self._too_long, name=name)
        # Tokenizing megabytes takes seconds, so what cannot fit is refused by its size.
        keep = request.truncate_prompt_tokens
        size = _size(prompt) + _size(request.suffix)
        if not keep and size > max(context * self._vocabulary.longest_piece, 1 << 16):
            raise too_long(f"the prompt's {size} bytes cannot fit. Shorten it")
        if size > self._max_bytes:
            raise too_long(f"the prompt's {size} bytes are over the limit of {self._max_bytes}")
        special = self._special and request.add_special_tokens
        tokens, images = self._encode(job, prompt, special, name)
        suffix = self._encode(job, request.suffix, False, "suffix")[0] if request.suffix else []
        if keep:
            reply_room = 1 if request.max_tokens is None else request.max_tokens
            room = first_context - len(suffix) - reply_room  # the same cut after a failover
            whole, tokens = len(tokens), tokens[-(keep if keep > 0 else max(room, 1)) :]
            if images and len(tokens) < whole:
                message = f"A prompt with images is never truncated, and this has {whole} tokens."
                raise RequestError(message, "truncate_prompt_tokens")
        given, wanted = len(tokens) + len(suffix), request.max_tokens
        if not given:
            raise RequestError("The prompt is empty: give it at least one token.", name)
        if given + (wanted != 0) > context:
            raise too_long(f"the prompt has {given} tokens. Shorten it")
        if given + (wanted or 0) > context:
            raise too_long(
                f"the prompt has {given} tokens and `max_tokens` is {wanted}. "
                f"Shorten it, or set `max_tokens` to {context - given} or less"
            )
        usual = max(self._defaults.get("max_new_tokens") or first_context, request.min_tokens)
        limit = min(usual, first_context - given) if wanted is None else wanted
        if given + limit > context:
            raise _outgrown(context)
        if not isinstance(prompt, Chat):
            return _TokenizedPrompt(tokens, suffix, limit, [])
        reply, position = (
            self._template.reply,
            self._template.position(with_markers(prompt), tokens),
        )
        return _TokenizedPrompt(tokens, suffix, limit, prompt.tools, reply, position, images)

    def _choices(self, job: Job, request: TextRequest, first_context: int) -> Iterator[Choice]:
        constraint = None  # only plain prompts come in numbers, so one grammar serves them all
        for number, prompt in enumerate(request.prompts):
            if isinstance(prompt, Chat) and request.tool_choice.mode == "none":
                prompt = msgspec.structs.replace(prompt, tools=[])
            tokenized = self._fit(job, prompt, request, first_context)
            if not constraint:
                parameters = [tool["function"].get("parameters", {}) for tool in tokenized.tools]
                copies = len(request.prompts) * request.n
                check_cost(Trial(request.json_schema, parameters, copies, request.grammar))
                constraint = constrain(
                    self._vocabulary, request, tokenized.tools, tokenized.reply, tokenized.position
                )
            yield from self._continuations(job, request, number, tokenized, constraint)

    def _continuations(
        self,
        job: Job,
        request: TextRequest,
        number: int,
        tokenized: _TokenizedPrompt,
        constraint: Constraint,
    ) -> Iterator[Choice]:
        vocabulary, prompt = self._vocabulary, request.prompts[number]
        tokens, suffix, limit, _, reply, position, shown_images = tokenized
        images, keys = None, list[int]()
        if self._images and shown_images:  # the slowest part, so all refusals come before it
            images, keys = self._images.encode(tokens, shown_images)
        ends = frozenset(request.stop_token_ids) | (
            set() if request.ignore_eos else vocabulary.ends
        )
        markup = reply.markup(with_calls=bool(constraint.tools))
        shown = {token for text, token in vocabulary.added.items() if text in markup}
        hidden = (vocabulary.special | vocabulary.ends) - shown | ends
        stops = StopStrings(request.stop, vocabulary.added, hidden - ends)
        adapter = job.model if job.model in self.adapters else None
        echo = ""
        if request.echo:
            echo = prompt if isinstance(prompt, str) else vocabulary.decode(tokens)
        scored = request.prompt_logprobs is not None or (
            request.echo and request.logprobs is not None
        )
        echoes = request.echo or scored or request.return_token_ids
        drop_space = vocabulary.adds_space and position != "text"

        for index in range(number * request.n, (number + 1) * request.n):
            budget.check_cancelled()
            own = constraint.fork()
            yield Choice(
                job.id,
                index,
                request,
                adapter,
                vocabulary,
                Sequence(
                    tokens.copy(),
                    repr((job.tenant, adapter, request.cache_salt)),
                    0 if scored else None,
                    job.tenant,
                    job.id,
                    prompt_keys=keys,
                    bidirectional=images.runs if images and images.bidirectional else (),
                ),
                Sampler(
                    request.sampling,
                    self._defaults,
                    (job.seed, index),
                    tokens,
                    ends,
                    request.min_tokens,
                ),
                own,
                OutputParser(reply, position, own, stops.strings, drop_space),
                limit,
                ends,
                hidden,
                stops,
                Echo(index, echo, tokens=tokens * request.return_token_ids) if echoes else None,
                suffix,
                offset=len(echo),
                images=images,
            )


def _outgrown(context: int) -> RequestError:
    message = (
        "The job began on a worker with a longer context than those that are left, "
        f"which have {context} tokens. Send it again."
    )
    return RequestError(message, code="context_length_exceeded", status=503)


def _size(prompt: Prompt) -> int:
    """Of its text."""
    prompt = msgspec.structs.replace(prompt, images={}) if isinstance(prompt, Chat) else prompt
    return len(prompt.encode() if isinstance(prompt, str) else msgspec.json.encode(prompt))
