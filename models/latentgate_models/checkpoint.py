"""Finds a checkpoint's folder, downloading it if need be. Only data is fetched, never code."""

import re
from pathlib import Path

from huggingface_hub import errors, list_repo_files, snapshot_download, try_to_load_from_cache

from latentgate_models.contract import LoadError, first_line

DEMO = Path(__file__).parent / "demo"
DATA = (".json", ".txt", ".jinja", ".model", ".safetensors")
# Second copies of the weights: other precisions, and other runtimes' layouts.
COPIES = re.compile(r"\.(fp16|bf16|non_ema)[.-]|^(onnx|openvino|coreml|original)/|^consolidated")


def locate(model: str) -> Path:
    """Where `model` is on disk. It is `demo`, a path or a hub id."""
    if model == "demo":
        return DEMO
    if (path := Path(model).expanduser()).exists():
        return path
    try:
        return _download(model)
    except errors.HFValidationError:
        raise LoadError(f"{model} is no folder, and a hub id looks like OWNER/NAME") from None
    except errors.GatedRepoError:
        raise LoadError(
            f"{model} is gated: accept its terms on huggingface.co, then set HF_TOKEN"
        ) from None
    except Exception as error:
        for marker in "model_index.json", "config.json", "adapter_config.json":
            if isinstance(cached := try_to_load_from_cache(model, marker), str):
                return Path(cached).parent  # the hub is out of reach; an earlier download will do
        cause = first_line(error).removesuffix(": None.")
        message = f"{model} is no folder, and no model of that name downloaded ({cause})"
        raise LoadError(message) from None


def _download(model: str) -> Path:
    files = [f for f in list_repo_files(model) if f.endswith(DATA) and not COPIES.search(f)]
    if any("/" in f and f.endswith(".safetensors") for f in files) and "model_index.json" in files:
        # A pipeline's parts are in folders. Weights beside them are single-file exports.
        files = [f for f in files if "/" in f or not f.endswith(".safetensors")]
    return Path(snapshot_download(model, allow_patterns=files))
