"""Reads what a sentence-transformers checkpoint states around its network."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from latentgate_models.contract import LoadError
from latentgate_models.contract.text import Json

MODES = {  # by their older keys, in the order in which their vectors are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
TASKS = "feature-extraction", "sequence-classification", "text-generation"
# The keys that are applied, or that only repeat what the modules' order says.
KEYS = {
    "Transformer": "max_seq_length do_lower_case transformer_task modality_config "
    "module_output_name unpad_inputs processing_kwargs",
    "Pooling": "pooling_mode include_prompt embedding_dimension word_embedding_dimension "
    + " ".join(MODES),
    "Dense": "in_features out_features bias activation_function module_input_name "
    "module_output_name",
    "Normalize": "module_input_name module_output_name",
    "LogitScore": "true_token_id false_token_id module_input_name",
    "Dropout": "dropout",
}


@dataclass(frozen=True)
class Module:
    kind: str
    folder: Path
    options: Json


@dataclass(frozen=True)
class PoolingConfig:
    kind: Literal["embedding", "rerank"]
    transformer: Module
    modules: list[Module]  # those after the transformer
    task: str  # one of TASKS
    prompts: dict[str, str]
    default_prompt: str
    activation: str | None  # of a score: the path of a torch module
    dimensions: int | None  # to which vectors are cut by default


def is_pooling(folder: Path) -> bool:
    return (folder / "modules.json").exists() or _is_classifier(_read(folder / "config.json"))


def read_pooling_config(folder: Path) -> PoolingConfig:
    listed = _read(folder / "modules.json") or [{"type": "Transformer", "path": ""}]
    transformer, *modules = (_module(folder, entry) for entry in listed)
    if (transformer.folder / "adapter_config.json").exists():
        raise LoadError(
            f"{folder} has an adapter_config.json, which an embedding or reranking model does not "
            "take: merge the adapter, and remove that file"
        )
    own = _read(folder / "config_sentence_transformers.json")
    network = _read(transformer.folder / "config.json")
    task = transformer.options.get("transformer_task") or TASKS[_is_classifier(network)]
    kinds = [module.kind for module in modules]
    needed = {TASKS[0]: ["Pooling"], TASKS[1]: [], TASKS[2]: ["LogitScore"]}.get(task, [task])
    rest = set(kinds[len(needed) :]) - {"Dense", "Normalize", "Dropout"}
    if transformer.kind != "Transformer" or kinds[: len(needed)] != needed or rest:
        order = ", ".join([transformer.kind, *kinds])
        raise LoadError(f"{folder} has the modules {order} for {task}, which is not supported")
    if unknown := transformer.options.get("processing_kwargs", {}).keys() - {"chat_template"}:
        raise LoadError(
            f"{folder} has processing_kwargs for {min(unknown)}, which is not supported"
        )
    scores = task != TASKS[0] or own.get("model_type") == "CrossEncoder"
    activation = (
        own.get("activation_fn")
        or network.get("sentence_transformers", {}).get("activation_fn")
        or network.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    prompts = {name: text or "" for name, text in own.get("prompts", {}).items()}
    return PoolingConfig(
        "rerank" if scores else "embedding",
        transformer,
        modules,
        task,
        prompts,
        prompts.get(own.get("default_prompt_name"), ""),
        activation if scores else None,
        own.get("truncate_dim"),
    )


def pooling_modes(options: Json) -> list[str]:
    stated = options.get("pooling_mode") or [MODES[key] for key in MODES if options.get(key)]
    modes = [stated] if isinstance(stated, str) else stated or ["mean"]
    if unknown := set(modes) - set(MODES.values()):
        raise LoadError(f"the pooling mode {min(unknown)} is not supported")
    return modes


def _module(root: Path, entry: Json) -> Module:
    package, _, kind = entry["type"].rpartition(".")
    if kind not in KEYS or package.partition(".")[0] not in ("", "sentence_transformers"):
        raise LoadError(f"{root} has the module {entry['type']}, which is not supported")
    folder = root / entry["path"]
    names = folder.glob("sentence_*_config.json" if kind == "Transformer" else "config.json")
    options: Json = next(map(_read, names), {})
    if unknown := {key for key, value in options.items() if value} - set(KEYS[kind].split()):
        raise LoadError(f"{root} sets {min(unknown)} in its {kind} module, which is not supported")
    return Module(kind, folder, options)


def _is_classifier(config: Json) -> bool:
    return any(a.endswith("ForSequenceClassification") for a in config.get("architectures") or [])


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise LoadError(f"{path} did not load, as it is no valid JSON: {error}") from None
