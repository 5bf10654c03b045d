"""Fills one of transformers' networks from any checkpoint, strictly."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.auto_factory import _get_model_class

from latentgate_models.contract import LoadError
from latentgate_models.loader import checkpoint
from latentgate_models.loader.lazy import stored
from latentgate_models.loader.quantization import read_quantization


def read_network(kind: Any, path: Path, **options: Any) -> Any:
    """`kind` is a model class or an auto class. Its quantized parameters are `LazyTensor`s.

    The caller hands those to packed layers, through `stored`, and then calls `widen_parameters`.
    """
    config = checkpoint.read_config(path)
    return fill_network(kind, path, config, _tensors(path, config), **options)


def fill_network(
    kind: Any, path: Path, config: Any, tensors: dict[str, Any], **options: Any
) -> Any:
    """As `read_network`, with a config and tensors that the caller has made of `path`'s."""
    # A config may name implementations that are code on the hub. `None` is transformers' own.
    config._attn_implementation = config._experts_implementation = None
    if hasattr(kind, "_model_mapping"):
        kind, config = _resolve(kind, config)
    with quiet():  # its table of faults becomes one line below
        if (path / "generation_config.json").exists():
            settings = getattr(kind, "generation_config_class", transformers.GenerationConfig)
            options = {"generation_config": settings.from_pretrained(path)} | options
        network, report = kind.from_pretrained(
            None,
            config=config,
            state_dict={name: t if t.quantized else stored(t) for name, t in tensors.items()},
            use_kernels=False,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    # transformers fills missing and mismatched weights at random.
    if missing := report["missing_keys"]:
        raise LoadError(f"{path} has no weights for {min(missing)}")
    if mismatched := report["mismatched_keys"]:
        raise checkpoint.mismatch(path, *min(mismatched))
    unused = [name for name in report["unexpected_keys"] if not _predicts_ahead(name, config)]
    checkpoint.refuse_unused(path, unused, tensors)
    return network


@contextmanager
def quiet() -> Iterator[None]:
    """transformers logs only errors within."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _resolve(auto: Any, config: Any) -> tuple[Any, Any]:
    """The class and config that an auto class picks. It cannot itself load without a folder."""
    if type(config) not in auto._model_mapping:
        raise ValueError(f"transformers has no {auto.__name__} for {config.model_type}")
    kind = _get_model_class(config, auto._model_mapping)
    only_text = kind.config_class is config.sub_configs.get("text_config")
    return kind, config.get_text_config() if only_text else config


def _predicts_ahead(name: str, config: Any) -> bool:
    """DeepSeek and GLM store their heads for multi-token prediction as further layers."""
    text, layer = config.get_text_config(), re.search(r"(^|\.)layers\.(\d+)\.", name)
    count = getattr(text, "num_nextn_predict_layers", 0) or getattr(text, "num_mtp_layers", 0)
    return bool(count and layer and 0 <= int(layer[2]) - text.num_hidden_layers < count)


def _tensors(path: Path, config: Any) -> dict[str, Any]:
    """A config may name another file for the weights, and its class further ones."""
    if named := getattr(config, "transformers_weights", None):
        if Path(named).name != named or not named.endswith(".safetensors"):
            raise LoadError(f"{path} has transformers_weights {named}, which is not supported")
        tensors = checkpoint.read_safetensors([path / named], read_quantization(path), mapped=True)
    else:
        tensors = checkpoint.read_tensors(path, mapped=True)
    for file in filter(Path.exists, (path / name for name in type(config).extra_files)):
        tensors |= checkpoint.read_tensors(file, mapped=True)
    return tensors
