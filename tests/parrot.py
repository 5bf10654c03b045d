"""The real text engine around a network that says what it is told to.

A prompt holds `say(...)` of the wanted tokens, and ends in CUE. The network reads it back from its
blocks, as a real one reads its keys.
"""

import json
import re

import torch
from transformers import AutoTokenizer

from latentgate_models.ops.reference import ReferenceOps
from latentgate_models.text.core.block_pool import BlockPool
from latentgate_models.text.core.scheduler import Scheduler
from latentgate_models.text.engine import TextEngine
from latentgate_models.text.inputs.processor import InputProcessor
from latentgate_models.text.inputs.tokenizer import Vocabulary
from latentgate_models.text.runner.model_runner import ModelRunner
from latentgate_models.text.speculation import NgramProposer
from tests.processes import SMOL

CUE = "<reponame>"  # one of SmolLM2's special tokens
CONTEXT = 2048
TURNS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}CALLS{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: PROMPT{% endif %}"
)
LISTING = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALL = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}'
ARGUMENTS = CALL.replace("KEY", "arguments")


def each_call(call, before="", between="", after=""):
    return (
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}"
        f"{{{{ {between!r} * (not loop.first) }}}}{call}{{% endfor %}}{after}{{% endif %}}"
    )


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


# name -> (added tokens, how the template prints calls if it lists tools, what follows the cue)
LAYOUTS = {
    "qwen": (
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
        each_call(f"<tool_call>\n{ARGUMENTS}\n</tool_call>", between="\n"),
        "{# <think> #}",
    ),
    "llama": (
        ["<|python_tag|>"],
        each_call(refusing("loop.length > 1") + CALL.replace("KEY", "parameters")),
        "",
    ),
    "mistral": (
        ["[TOOL_CALLS]"],
        each_call(refusing("c.id | length != 9") + ARGUMENTS, "[TOOL_CALLS] [", ", ", "]"),
        "",
    ),
    "mistral-bare": (
        ["[TOOL_CALLS]", "[ARGS]"],
        each_call("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"),
        "",
    ),
    "granite": (["<|tool_call|>"], "", ""),
    "plain": ([], None, ""),
    "thinker": (["<think>", "</think>"], None, "<think>"),
    "spelling-thinker": ([], None, "<think>"),
}


def save_tokenizer(folder, layout):
    added, calls, ending = LAYOUTS[layout]
    tokenizer = AutoTokenizer.from_pretrained(SMOL, add_bos_token=True)
    tokenizer.add_tokens(added, special_tokens=layout != "qwen")
    turns = TURNS.replace("PROMPT", CUE + ending).replace("}}CALLS", "}}" + (calls or ""))
    tokenizer.chat_template = "{{ bos_token }}" + LISTING * (calls is not None) + turns
    tokenizer.save_pretrained(folder)
    return tokenizer


def say(tokenizer, *pieces, then=None):
    """Each piece is tokenized alone. After them it says `then` for ever, or else ends."""
    tokens = [t for piece in pieces for t in tokenizer.encode(piece, add_special_tokens=False)]
    last = tokenizer.encode(then, add_special_tokens=False) if then else [tokenizer.eos_token_id]
    return f"say{json.dumps(tokens + last, separators=(',', ':'))}"


class Parrot:
    def __init__(self, vocabulary, size):
        self.vocabulary, self.size, self.slots = vocabulary, size, {}

    def forward(self, spans, copies):
        for source, target in copies:
            self.slots |= {(target, i): self.slots[source, i] for i in range(self.size)}
        for span in spans:
            for position, token in enumerate(span.tokens, span.start):
                self.slots[self.slot(span, position)] = token
        wanted = []
        for span in spans:
            end = span.start + len(span.tokens)
            tokens = [self.slots[self.slot(span, position)] for position in range(end)]
            wanted += [self.next(tokens[: end - i]) for i in reversed(range(span.outputs))]
        logits = torch.zeros(len(wanted), self.vocabulary.size)
        logits[:, min(self.vocabulary.ends)] = 30  # where it cannot have its way, it would end
        logits[range(len(wanted)), wanted] = 60
        return logits

    def slot(self, span, position):
        return span.block_table[position // self.size], position % self.size

    def next(self, tokens):
        cue = self.vocabulary.added[CUE]
        text = b"".join(self.vocabulary.pieces[token] for token in tokens)
        scripts = re.findall(rb"say(\[[\d,]+\])", text)
        if not scripts or cue not in tokens:
            return min(self.vocabulary.ends)
        script = json.loads(scripts[-1])
        return script[min(tokens[::-1].index(cue), len(script) - 1)]


def parrot_engine(folder):
    ops = ReferenceOps()
    vocabulary = Vocabulary(folder, len(AutoTokenizer.from_pretrained(folder)), [])
    scheduler = Scheduler(BlockPool(512, ops.block_size), max_sequences=16, step_tokens=256)
    inputs = InputProcessor(vocabulary, CONTEXT, {"temperature": 0})
    return TextEngine(
        ModelRunner(Parrot(vocabulary, ops.block_size), ops), inputs, scheduler, NgramProposer()
    )
