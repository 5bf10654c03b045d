"""Builds the text engine for a checkpoint's folder, on the fastest forward path that fits it."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers

from latentgate_models.contract import TEXT_ONLY, Engine, Job, LoadError
from latentgate_models.contract.text import Json, TextRequest
from latentgate_models.loader.checkpoint import (
    loading,
    read_config,
    read_generation_config,
    require_weights,
)
from latentgate_models.ops import AsyncOps, DraftOps, Ops
from latentgate_models.text.core.cache_spec import CacheSize, CacheSpec
from latentgate_models.text.core.long_rope import LongRope
from latentgate_models.text.core.scheduler import Scheduler
from latentgate_models.text.engine import TextEngine
from latentgate_models.text.inputs.generation_config import (
    DIFFUSION_GEMMA,
    merge_defaults,
    not_applied,
)
from latentgate_models.text.inputs.images import ImageInputs
from latentgate_models.text.inputs.processor import InputProcessor
from latentgate_models.text.inputs.tokenizer import Vocabulary
from latentgate_models.text.limits import Limits
from latentgate_models.text.models.base import Model
from latentgate_models.text.models.decoder import Decoder
from latentgate_models.text.models.decoder_config import NotNativeError, read_decoder_config
from latentgate_models.text.models.decoder_weights import read_weights
from latentgate_models.text.models.lora import Adapter
from latentgate_models.text.runner.cuda_graphs import capture_graphs
from latentgate_models.text.runner.model_runner import ModelRunner
from latentgate_models.text.runner.overlap import OverlapRunner
from latentgate_models.text.self_draft import self_draft
from latentgate_models.text.speculation import (
    DraftModelProposer,
    MtpProposer,
    NgramProposer,
    Proposer,
)

UNSTATED_CONTEXT = 8192  # for models, such as recurrent ones, whose config names no limit
DIFFUSION_BATCH = 8  # every sequence brings a whole block of rows, so few fill the cores


def load_text_engine(
    folder: Path,
    ops: Ops,
    limits: Limits,
    loras: Mapping[str, Path] = {},
    speculate: bool = True,
    draft: Path | Literal["mtp"] | None = None,
    generation_config: Mapping[str, Any] = {},
    chat_template: str | None = None,
) -> Engine[Any]:
    """`draft` is a draft model, or the checkpoint's own head for multi-token prediction."""
    torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
    with loading(folder):
        checkpoint = _Checkpoint(folder, generation_config, chat_template)
        loader = _Loader(checkpoint, ops, limits, speculate, mtp=draft == "mtp")
        small = _Checkpoint(draft, None) if isinstance(draft, Path) else None
        for each in filter(None, [checkpoint, small]):
            _check_weight_files(each.folder, loras.values())
        if not loader.checkpoint.diffuses:
            engine = loader.autoregressive(loras, small)
        elif loras or draft:
            raise LoadError("--lora and --draft-model are not supported for diffusion models")
        else:
            engine = loader.diffusion()
    _warm_up(engine)
    return engine


def check_text_configs(folder: Path, generation_config: Mapping[str, Any] | None = None) -> None:
    """Refuse whatever can be refused without the weights."""
    with loading(folder):
        _Checkpoint(folder, generation_config)


def _check_weight_files(folder: Path, adapters: Collection[Path]) -> None:
    require_weights(folder)
    if (folder / "adapter_config.json").exists() and not any(map(folder.samefile, adapters)):
        raise LoadError(
            f"{folder} has an adapter_config.json beside its weights, which may have it merged "
            "already: name the same folder in --lora too, and each is served under its own name"
        )


class _Checkpoint:
    def __init__(
        self, folder: Path, overrides: Mapping[str, Any] | None, chat_template: str | None = None
    ) -> None:
        """A draft model's `overrides` are `None`: its generation config plays no part."""
        self.folder = folder
        self.config = read_config(folder)
        text, kind = self.config.get_text_config(), self.config.model_type
        self.diffuses = kind == "diffusion_gemma" or _is_masked(self.config)
        if self.config.is_encoder_decoder and not self.diffuses:
            raise LoadError(f"{folder} holds an encoder-decoder model, which is not supported")
        self.defaults: Json = {}
        if overrides is not None:
            self.defaults = merge_defaults(read_generation_config(folder), overrides, kind)
        if self.diffuses and self.defaults.get("repetition_penalty", 1) != 1:
            raise not_applied("repetition_penalty")
        self.trained = _trained_context(text)
        ends = [getattr(text, "eos_token_id", None), self.defaults.get("eos_token_id")]
        listed = [token for end in ends for token in (end if isinstance(end, list) else [end])]
        if not hasattr(text, "vocab_size"):
            raise LoadError(f"{folder} holds a {kind}, which is no text model")
        self.vocabulary = Vocabulary(folder, text.vocab_size, listed, chat_template)


class _Weights(NamedTuple):
    """A model that is in memory, and has no cache yet."""

    cache_specs: list[CacheSpec]
    with_cache: Callable[[CacheSize, int], Model]  # given the context length too
    short_context: int | None = None  # LongRoPE's
    images: ImageInputs | str = TEXT_ONLY  # or why it reads none
    unsplit_tokens: int = 0  # by which a step may go past its budget, to finish an image


@dataclass
class _Loader:
    checkpoint: _Checkpoint
    ops: Ops
    limits: Limits
    speculate: bool
    mtp: bool

    def autoregressive(self, loras: Mapping[str, Path], draft: _Checkpoint | None) -> Engine[Any]:
        checkpoint, ops, limits = self.checkpoint, self.ops, self.limits
        checkpoints = [checkpoint, *filter(None, [draft])]
        rows = limits.step_tokens * len(checkpoints)  # a draft re-reads a token of each chunk
        if draft and not checkpoint.vocabulary.agrees_with(draft.vocabulary):
            raise LoadError("the draft model has other tokens than the model that it drafts for")
        weights = self._read(loras, draft, rows)
        # Logits take gigabytes on a GPU, so their room is held while its free memory is measured.
        columns = sum(each.config.get_text_config().vocab_size for each in checkpoints)
        logits = torch.empty(rows, columns, dtype=ops.dtype, device=ops.device)
        specs = [spec for each in weights for spec in each.cache_specs]
        beyond = -(-weights[0].unsplit_tokens // ops.block_size) * ops.block_size
        longest = replace(limits, step_tokens=limits.step_tokens + beyond)
        cache_size, context = longest.cache(ops, checkpoint.trained, specs)
        del logits
        if draft and cache_size.opaque:
            raise LoadError("--draft-model needs a model whose layers all run on the paged cache")
        model, *small = (each.with_cache(cache_size, context) for each in weights)
        size = min(each.vocabulary.size for each in checkpoints)
        runner, proposer = ModelRunner(model, ops), None
        if self.speculate and not cache_size.opaque:
            proposer = self._proposer(runner, small, size, cache_size)
        short = weights[0].short_context
        if isinstance(ops, AsyncOps) and not cache_size.opaque:
            for each in [model] if self.mtp else [model, *small]:
                capture_graphs(each, ops, limits.step_tokens, context, cache_size)
            if not (short or (small and self.speculate)):  # both need each token before its step
                runner = OverlapRunner(model, ops)
        scheduler = Scheduler.for_cache(
            cache_size, ops.block_size, limits.max_sequences, limits.step_tokens
        )
        images = weights[0].images
        if small and isinstance(images, ImageInputs) and images.bidirectional:
            images = "its draft model has no room for a whole image in one step"
        inputs = InputProcessor(
            checkpoint.vocabulary, context, checkpoint.defaults, loras, images=images
        )
        return TextEngine(runner, inputs, scheduler, proposer, LongRope(short) if short else None)

    def _proposer(
        self, runner: ModelRunner, small: list[Any], vocabulary: int, size: CacheSize
    ) -> Proposer:
        if not small:
            own = self_draft(runner, self.ops, size) if isinstance(self.ops, DraftOps) else None
            return own or NgramProposer()
        drafting = ModelRunner(small[0], self.ops, vocabulary)
        if self.mtp:
            return MtpProposer(drafting, vocabulary, small[0].select)
        return DraftModelProposer(drafting, vocabulary)

    def _read(
        self, loras: Mapping[str, Path], draft: _Checkpoint | None, rows: int
    ) -> list[_Weights]:
        """The model, then its draft model."""
        if self.mtp:
            return self._from_transformers(loras)
        try:
            small = [self._native(draft, {}, rows)] if draft else []
        except NotNativeError as error:
            message = f"a --draft-model must fit the native decoder, which lacks {error}"
            raise LoadError(message) from None
        with suppress(NotNativeError):
            return [self._native(self.checkpoint, loras, rows), *small]
        return [*self._from_transformers(loras), *small]

    def _native(self, checkpoint: _Checkpoint, loras: Mapping[str, Path], rows: int) -> _Weights:
        config = read_decoder_config(checkpoint.config)
        weights = read_weights(checkpoint.folder, config, self.ops, _adapters(loras))
        build = partial(Decoder, self.ops, config, weights, step_tokens=rows)
        return _Weights(config.cache_specs, build)

    def _from_transformers(self, loras: Mapping[str, Path]) -> list[_Weights]:
        # Importing transformers' networks takes seconds, which the native decoder is spared.
        from latentgate_models.text.models.networks.load import load_batched
        from latentgate_models.text.models.networks.mtp import MtpHead

        folder, config = self.checkpoint.folder, self.checkpoint.config
        network, reader = load_batched(folder, config, self.ops, _adapters(loras))
        images = reader if isinstance(reader, str) else ImageInputs(reader)
        unsplit = 0 if isinstance(reader, str) else reader.unsplit_tokens
        heads = [MtpHead(folder, network, self.ops, self.limits.step_tokens)] if self.mtp else []
        return [
            _Weights(
                each.cache_specs, partial(_allocate, each), each.short_context, images, unsplit
            )
            for each in (network, *heads)
        ]

    def diffusion(self) -> Engine[Any]:
        from latentgate_models.text.diffusion.engine import DiffusionEngine
        from latentgate_models.text.diffusion.gemma import GemmaDenoiser
        from latentgate_models.text.diffusion.masked import MaskedDenoiser
        from latentgate_models.text.models.transformers_loader import load_network

        folder, vocabulary, ops = self.checkpoint.folder, self.checkpoint.vocabulary, self.ops
        defaults = self.checkpoint.defaults
        capacity = min(self.limits.max_sequences, DIFFUSION_BATCH)
        if _is_masked(self.checkpoint.config):
            masked = MaskedDenoiser(
                load_network(transformers.AutoModelForMaskedLM, folder, ops), ops, vocabulary
            )
            context = self.limits.context(masked.context)
            # The denoiser puts the special tokens around the whole canvas itself.
            defaults = {"temperature": 0} | defaults
            inputs = InputProcessor(vocabulary, context, defaults, add_special_tokens=False)
            return DiffusionEngine(masked, inputs, capacity)
        network = load_network(
            transformers.DiffusionGemmaForBlockDiffusion, folder, ops, attn_implementation="sdpa"
        )
        network.generation_config.update(**{key: defaults.get(key) for key in DIFFUSION_GEMMA})
        inputs = InputProcessor(vocabulary, self.limits.context(self.checkpoint.trained), defaults)
        return DiffusionEngine(GemmaDenoiser(network, ops), inputs, capacity)


def _allocate(network: Any, size: CacheSize, context: int) -> Any:
    return network.allocate(size)


def _adapters(loras: Mapping[str, Path]) -> dict[str, Adapter]:
    return {name: Adapter(path) for name, path in loras.items()}


def _trained_context(text: Any) -> int:
    """A config may leave `max_position_embeddings` at the length that YaRN's factor extends."""
    names = "max_position_embeddings", "max_seq_len"  # MPT has only the second
    stated = max(next(filter(None, (getattr(text, name, 0) for name in names)), 0), 0)
    rope = getattr(text, "rope_parameters", None) or {}
    for each in rope, *rope.values():  # each kind of layer may have its own
        if isinstance(each, dict) and each.get("rope_type") == "yarn" and each.get("factor"):
            stated = max(stated, int(each["factor"] * each["original_max_position_embeddings"]))
    return stated or UNSTATED_CONTEXT


def _is_masked(config: Any) -> bool:
    return any(name.endswith("ForMaskedLM") for name in config.architectures or [])


def _warm_up(engine: Engine[Any]) -> None:
    """Compile every kernel now, and not under the first request."""
    autoregressive = isinstance(engine, TextEngine)
    options: Json = {"logprobs": 1} if autoregressive else {"num_inference_steps": 1}
    for model in ("", *engine.info.adapters):
        job = Job("warm-up", model, TextRequest([[0]], max_tokens=1, **options), seed=0)
        engine.add(engine.prepare(job, []))
        engine.step()
