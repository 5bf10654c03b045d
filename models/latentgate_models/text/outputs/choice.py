"""One continuation of one prompt. Feeding its tokens to `accept` again rebuilds all its state."""

import codecs
import math
from dataclasses import dataclass, field

from latentgate_models.contract import RequestError
from latentgate_models.contract.text import (
    Delta,
    Echo,
    FinishReason,
    Logprob,
    RankedToken,
    TextRequest,
)
from latentgate_models.ops import Logprobs, SamplingRow
from latentgate_models.text.core.sequence import Sequence
from latentgate_models.text.inputs.tokenizer import Vocabulary
from latentgate_models.text.models.vision.prompt import PromptImages
from latentgate_models.text.outputs.grammar.constraint import Constraint
from latentgate_models.text.outputs.parser import OutputParser
from latentgate_models.text.outputs.stop_strings import StopStrings
from latentgate_models.text.sampling import Sampler

NEVER = -9999.0  # the logprob of an impossible token, since JSON has no infinity


@dataclass(eq=False)
class Choice:
    job_id: str
    index: int
    request: TextRequest
    adapter: str | None
    vocabulary: Vocabulary
    sequence: Sequence
    sampler: Sampler
    constraint: Constraint
    parser: OutputParser
    limit: int
    ends: frozenset[int]
    hidden: frozenset[int]  # tokens that add no text
    stops: StopStrings
    echo: Echo | None  # until it is sent
    suffix: list[int]
    generated: int = 0
    finish: FinishReason | None = None
    offset: int = 0  # characters before the next token
    images: PromptImages | None = None
    _characters: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )

    def sampling_row(self, row: int) -> SamplingRow:
        return self.sampler.row(row, self.parser.allowed())

    def accept(self, token: int | None, logprobs: Logprobs | None = None) -> Delta:
        if token is None:
            self.finish = "length"
            return Delta(self.index, None, finish=self.finish)
        self.generated += 1
        self.sequence.tokens.append(token)
        self.sampler.accept(token)
        if token not in self.ends:
            self.constraint.accept(token)
        ended = token in self.ends or self.constraint.complete
        last = ended or self.generated == self.limit
        piece = b"" if token in self.hidden else self.vocabulary.pieces[token]
        text, reasoning, calls = self.parser.feed(
            self.stops.placeholders.get(token, piece),
            last,
            self.generated >= self.request.min_tokens,
            ended,
        )
        if self.stops.placeholders:
            text, reasoning = map(self.stops.without_placeholders, (text, reasoning))
        if stop := self.parser.stop and self.stops.named(self.parser.stop):
            self.finish = "stop"
        elif ended:
            self.finish = "tool_calls" if self.parser.calls else "stop"
        elif last:
            self.finish = "length"
        logprob = None if self.request.logprobs is None else self.describe(token, logprobs, piece)
        return Delta(self.index, token, text, reasoning, calls, logprob, self.finish, stop)

    @property
    def prompt_alternatives(self) -> int:
        return max(self.request.logprobs or 0, self.request.prompt_logprobs or 0)

    def score_prompt(self, tokens: list[int], logprobs: list[Logprobs]) -> None:
        """Adds more of the prompt's tokens to the echo, in each form that was asked for."""
        assert self.echo
        if self.request.echo and self.request.logprobs is not None:
            if not self.echo.logprobs:
                self._begin_echo()
            self.echo.logprobs += map(self.describe, tokens, logprobs)
        if self.request.prompt_logprobs is not None:
            self.echo.ranked += map(self._rank, tokens, logprobs)

    def _rank(self, token: int, logprobs: Logprobs) -> list[RankedToken]:
        """The token itself, and then its alternatives."""
        top = logprobs.top[: self.request.prompt_logprobs]
        ranks = {other: rank for rank, (other, _) in enumerate(top, 1)}
        return [
            RankedToken(each, self.vocabulary.pieces[each], _finite(value), ranks.get(each))
            for each, value in dict([(token, logprobs.logprob), *top]).items()
        ]

    def _begin_echo(self) -> None:
        """The prompt's tokens may spell more than its text, such as a BOS, at its start."""
        assert self.echo
        spelled = b"".join(self.vocabulary.pieces[token] for token in self.sequence.tokens)
        self.offset = len(self.echo.text) - len(spelled.decode(errors="replace"))
        self.echo.logprobs.append(self.describe(self.sequence.tokens[0], None))

    def describe(
        self, token: int, logprobs: Logprobs | None, shown: bytes | None = None
    ) -> Logprob:
        """Call it for each reported token in turn: it counts the characters that are `shown`,
        by default all of the token's."""
        pieces, offset = self.vocabulary.pieces, max(self.offset, 0)
        self.offset += len(self._characters.decode(pieces[token] if shown is None else shown))
        if not logprobs:
            return Logprob(pieces[token], None, offset=offset)
        value = _finite(logprobs.logprob)
        top = [(pieces[other], _finite(each)) for other, each in logprobs.top]
        return Logprob(pieces[token], value, top[: self.request.logprobs], offset)


def _finite(logprob: float) -> float:
    if math.isnan(logprob):
        raise RequestError("The model's output is not a number.", status=422)
    return max(logprob, NEVER)
