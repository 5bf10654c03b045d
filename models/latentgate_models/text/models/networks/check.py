"""Picks the fastest way to run a config's network that agrees with transformers' own.

Nothing in a model's class says whether its layers mix tokens outside attention, or count positions
themselves. So each way is tried on a small twin, with sequences batched and cut into chunks.
"""

import json
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig

from latentgate_models import ops
from latentgate_models.contract import LoadError, first_line
from latentgate_models.loader.network import quiet
from latentgate_models.ops import Ops, Span, StateSlots
from latentgate_models.ops.reference import ReferenceOps
from latentgate_models.text import models
from latentgate_models.text.core.cache_spec import CacheSize
from latentgate_models.text.models.layers.attention import NotPagedError
from latentgate_models.text.models.layers.replace import text_modules
from latentgate_models.text.models.lora import Adapter
from latentgate_models.text.models.networks.base import Network
from latentgate_models.text.models.networks.paged import PagedNetwork
from latentgate_models.text.models.networks.per_sequence import Feed, PerSequenceNetwork
from latentgate_models.text.models.networks.twin import build_twin, randomize, twin_configs

logger = logging.getLogger(__name__)

# Fastest first.
PATHS: dict[str, Callable[[Any, Ops, Mapping[str, Adapter]], Network]] = {
    "paged": PagedNetwork,
    "per-sequence": partial(PerSequenceNetwork, recurrent_kernels=True),
    "per-sequence, without recurrent kernels": PerSequenceNetwork,
    "per-sequence, with whole prompts": partial(PerSequenceNetwork, feed=Feed.TOKENS),
    "per-sequence, with no cache": partial(PerSequenceNetwork, feed=Feed.NOTHING),
}
UNCHECKED = "per-sequence, with no cache"  # it is transformers' plain forward pass
MOST_PARAMETERS = 400e6  # of a twin
# Each step's tokens of three sequences, two of which go well past a twin's windows.
STEPS = (21, 5, 0), (23, 1, 19), (1, 6, 18), (9, 1, 1), (1, 1, 1)
TOLERANCE = 2e-4  # of a row of logits, relative
LOOSEST = 1e-2  # for a twin that magnifies rounding errors
SEEDS = 0, 1  # rounding can tip a router's near tie, but hardly with two sets of weights


class Verdict(NamedTuple):
    path: str | None  # a key of PATHS
    reason: str  # why no faster one


def choose_path(config: PreTrainedConfig) -> Verdict:
    verdict = Verdict(*remembered("the batched paths", config, partial(check, config)))
    if verdict.path is None:
        raise LoadError(f"this {config.model_type} is no causal language model: {verdict.reason}")
    return verdict


def remembered(
    subject: str, config: PreTrainedConfig, run: Callable[[], tuple[Any, Any]], *more: str
) -> tuple[Any, Any]:
    """A check's verdict, kept for this config, these libraries, this code and `more`."""
    versions = transformers.__version__, torch.__version__
    identity = subject, config.to_json_string(use_diff=False), *versions, *more
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "latentgate"
    file = home / "checks" / f"{sha256(repr((identity, _source())).encode()).hexdigest()}.json"
    with suppress(OSError, ValueError, TypeError):
        first, second = json.loads(file.read_bytes())
        return first, second
    logger.info("checking %s against transformers, once for this config", subject)
    verdict = run()
    with suppress(OSError):  # then the next start checks again
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(verdict))
    return verdict


@torch.no_grad()
def check(config: PreTrainedConfig) -> Verdict:
    with quiet(), torch.random.fork_rng([]):
        try:
            twin = Twin(config)
        except Exception as error:  # a family may refuse a config in any way
            return Verdict(UNCHECKED, f"no small twin of it could be built ({first_line(error)})")
        reasons: list[str] = []
        for path in PATHS:
            if not (reason := twin.disagreement(path)):
                return Verdict(path, reasons[0] if reasons else "")
            reasons.append(reason)
    return Verdict(None, reasons[-1])


class Twin:
    def __init__(self, config: PreTrainedConfig) -> None:
        generator, lengths = torch.Generator().manual_seed(0), map(sum, zip(*STEPS, strict=True))
        # No token comes twice, or its keys would tie where a layer keeps only the best.
        self._sequences = [8 + torch.randperm(192, generator=generator)[:n] for n in lengths]
        self._expected = cache(lambda seed: self.own_logits(randomize(self._build(), seed)))
        failure = ValueError("it stays too large")
        for fields in twin_configs(config):
            self._build = partial(build_twin, type(config), fields)
            try:
                size = sum(each.numel() for each in text_modules(self._build()).parameters())
                if size <= MOST_PARAMETERS and self._expected(SEEDS[0]):
                    return
            except Exception as error:
                failure = ValueError(first_line(error))
        raise failure

    def own_logits(self, twin: Any) -> list[Tensor]:
        return [twin(input_ids=s[None], use_cache=False).logits[0] for s in self._sequences]

    def disagreement(self, path: str) -> str | None:
        for seed in SEEDS:
            try:
                network = PATHS[path](randomize(self._build(), seed), ReferenceOps(), {})
                errors = self._errors(self.batched_logits(network), seed)
            except NotPagedError as error:
                return str(error)
            except Exception as error:
                logger.debug("the path %r failed", path, exc_info=True)
                return f"it raised {type(error).__name__}: {first_line(error)}"
            worst = errors.max()
            if worst < TOLERANCE or (worst < LOOSEST and worst < 10 * self._noise(seed)):
                return None
            if errors.median() > 10 * TOLERANCE:
                break
        return f"its logits differed from transformers' by {worst:.2%}"

    def _errors(self, logits: Tensor, seed: int) -> Tensor:
        expected = torch.cat(self._expected(seed))
        return (logits - expected).norm(dim=1) / expected.norm(dim=1)

    def _noise(self, seed: int) -> Tensor:
        """How far transformers' own logits move with the last bits of the embeddings."""
        twin = randomize(self._build(), seed)
        table = twin.get_input_embeddings().weight
        table *= 1 + 2**-22 * torch.arange(table.numel()).sin().view_as(table)
        return self._errors(torch.cat(self.own_logits(twin)), seed).max()

    def batched_logits(self, network: Network) -> Tensor:
        """Of every token, sequence after sequence."""
        count, blocks = len(self._sequences), max(map(len, self._sequences)) // 16 + 1
        network.allocate(CacheSize(count * blocks, states=count))
        logits: list[list[Tensor]] = [[] for _ in self._sequences]
        for step in STEPS:
            spans = {}
            for i, (sequence, size) in enumerate(zip(self._sequences, step, strict=True)):
                if size:
                    start = sum(map(len, logits[i]))
                    table, chunk = range(i, count * blocks, count), range(start, start + size)
                    spans[i] = checked_span(network, sequence.tolist(), chunk, table, i)
            rows = network.forward(list(spans.values()), []).clone()
            for i, own in zip(spans, rows.split([size for size in step if size]), strict=True):
                logits[i].append(own)
        return torch.cat([part for own in logits for part in own])


def checked_span(
    network: Network, tokens: list[int], chunk: range, table: range, slot: int
) -> Span:
    """A chunk of a sequence, with logits for all of it."""
    return Span(
        tokens[chunk.start : chunk.stop],
        chunk.start,
        list(table),
        outputs=len(chunk),
        state=StateSlots(slot if chunk.start else -1, ((len(chunk), slot),)),
        long_rope=len(tokens) > (network.short_context or len(tokens)),
    )


@cache
def _source() -> str:
    folders = (Path(package.__file__ or "").parent for package in (models, ops))
    files = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
