"""A chat template with a tokenizer that has its markers, and a model that says what it is told."""

import json
import re
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from latentgate_models.contract import Job
from latentgate_models.contract.text import Chat, TextRequest
from latentgate_models.text.inputs.processor import InputProcessor
from latentgate_models.text.inputs.tokenizer import Vocabulary

USER = {"role": "user", "content": "Go on."}
# What checkpoints have as tokens of their own, and what they list as end tokens.
MARKER = re.compile(
    r"<[|｜][^<>\s]+>|<[a-z_]+\|>|</?(?:think|tool_call|arg_key|arg_value)>|\[/?[A-Z_]{4,}\]|｜DSML｜"
)
ENDS = (
    "</s> <|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|return|> <|call|> <turn|> <|tool_response> "
    "<｜end▁of▁sentence｜> <|observation|> <|user|> <|content_model_end_sampling|> </assistant> "
    "<|end_of_text|> <|END_OF_TURN_TOKEN|> <|end_of_msg|> <end_of_utterance>"
).split()


class Reply(NamedTuple):
    text: str
    reasoning: str
    calls: list


class Model:
    def __init__(self, folder, template, spelled=False, **config):
        """With `spelled`, only end tokens are special, and other markers take several tokens."""
        core = Tokenizer(models.BPE())
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=400, initial_alphabet=alphabet, max_token_length=4, show_progress=False
        )
        core.train_from_iterator(MARKER.sub("", template).split("%"), trainer)
        self.ends = [end for end in ENDS if end in template or end == "</s>"]
        core.add_special_tokens(self.ends + ([] if spelled else sorted(MARKER.findall(template))))
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="</s>", bos_token="</s>", **config
        )
        self.tokenizer.chat_template = template
        self.tokenizer.save_pretrained(folder)
        ends = self.tokenizer.convert_tokens_to_ids(self.ends)
        self.vocabulary = Vocabulary(folder, len(self.tokenizer), ends)
        self.inputs = InputProcessor(self.vocabulary, 1 << 16, {})

    def choice(self, messages=(USER,), tools=(), variables=None, **fields):
        chat = Chat(list(messages), list(tools), variables or {})
        return self.inputs.prepare(Job("", "", TextRequest([chat], **fields), 0), []).choices[0]

    def say(self, text, **options):
        """What the client gets, token by token; `None` if the masks forbid `text` or its end."""
        choice, deltas = self.choice(**options), []
        rest, pieces = text.encode() + b"</s>", self.vocabulary.pieces
        added = list(self.vocabulary.added.values())
        while not choice.finish:
            mask = choice.parser.allowed()
            starts = [t for t in added if rest.startswith(pieces[t])] or [
                self.vocabulary.guide.tokenize_bytes(rest[:n])[0] for n in (12, 4, 3, 2, 1)
            ]
            allowed = (t for t in starts if mask is None or mask[t >> 5] >> (t & 31) & 1)
            if (token := next(allowed, None)) is None:
                self.refused = rest.decode(errors="replace")
                return None
            deltas.append(choice.accept(token))
            rest = rest[len(pieces[token]) :]
        return _joined((d.text, d.reasoning, d.calls) for d in deltas)

    def parse(self, text, **options):
        """The same, from all of `text` at once."""
        return _joined([self.choice(**options).parser.feed(text.encode(), True, ended=True)])


def _joined(parts):
    texts, reasonings, lists = zip(*parts, strict=True)
    deltas = [delta for each in lists for delta in each]
    calls = [
        (first.name, json.loads("".join(d.arguments for d in deltas if d.index == first.index)))
        for first in deltas
        if first.name
    ]
    return Reply("".join(texts), "".join(reasonings), calls)
