"""Builds the text engine for a checkpoint's folder."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig

from latentgate_models.contract import Engine, Job, LoadError
from latentgate_models.contract.text import Json, TextRequest
from latentgate_models.ops import Ops
from latentgate_models.text.architecture import NotNativeError, read_architecture
from latentgate_models.text.decoder import Decoder
from latentgate_models.text.engine import TextEngine
from latentgate_models.text.lora import Adapter
from latentgate_models.text.model import Limits, page_bytes
from latentgate_models.text.pages import Pages
from latentgate_models.text.preparer import Preparer
from latentgate_models.text.scheduler import Scheduler
from latentgate_models.text.speculation import Lookup
from latentgate_models.text.vocabulary import Vocabulary
from latentgate_models.text.weights import read_weights

logger = logging.getLogger(__name__)


def load_text_engine(
    folder: Path,
    ops: Ops,
    limits: Limits,
    loras: Mapping[str, Path] = {},
    speculate: bool = True,
    draft: Path | None = None,
) -> Engine[Any]:
    limits = limits.on(ops)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        shape = read_architecture(config)
        adapters = {name: Adapter(path) for name, path in loras.items()}
        page = page_bytes(ops, len(shape.windows), shape.kv_heads, shape.head_dim)
        pages = Pages(limits.cache_bytes // page, ops.page_size)
        context = _context_length(config.max_position_embeddings, pages, limits)
        weights = read_weights(folder, shape, ops, adapters)
        model = Decoder(ops, shape, weights, pages.count, context, limits.step_tokens)
        defaults = _generation_config(folder)
        ends = [*_listed(config.eos_token_id), *_listed(defaults.get("eos_token_id"))]
        vocabulary = Vocabulary(folder, shape.vocabulary, ends)
    except NotNativeError as error:
        raise LoadError(f"{folder} is not supported: the decoder does not know {error}") from None
    except (OSError, ValueError, SafetensorError) as error:
        raise LoadError(f"{folder} did not load: {str(error).splitlines()[0]}") from None
    scheduler = Scheduler(pages, limits.max_sequences, limits.step_tokens)
    preparer = Preparer(vocabulary, context, defaults, loras)
    engine = TextEngine(model, ops, preparer, scheduler, Lookup() if speculate else None)
    _warm_up(engine)
    return engine


def _generation_config(folder: Path) -> Json:
    path = folder / "generation_config.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else tokens or []


def _context_length(trained: int, pages: Pages, limits: Limits) -> int:
    cached = pages.count * pages.size
    wanted = limits.context_length or min(trained, max(cached, 1))
    if wanted > trained:
        raise LoadError(f"--context-length is over the model's own, {trained}")
    if wanted > cached:
        raise LoadError(
            f"the KV cache holds {cached} tokens, fewer than the context: raise --kv-cache-mb"
        )
    if wanted < trained and not limits.context_length:
        logger.warning(
            "the context is %d tokens, not %d; raise --kv-cache-mb for more", wanted, trained
        )
    return wanted


def _warm_up(engine: Engine[Any]) -> None:
    """Compile every kernel now, and not under the first request."""
    for model in ("", *engine.card.adapters):
        job = Job("warm-up", model, TextRequest([[0]], max_tokens=1, logprobs=1), seed=0)
        engine.add(engine.prepare(job, []))
        engine.step()
