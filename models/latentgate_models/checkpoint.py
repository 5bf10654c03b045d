"""Finds a checkpoint's folder, downloading it if need be. Only data is fetched, never code."""

import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, list_repo_files, snapshot_download

from latentgate_models.contract import LoadError

DEMO = Path(__file__).parent / "demo"
DATA = (".json", ".txt", ".jinja", ".model", ".safetensors")
# Second copies of the weights: other precisions, and other runtimes' layouts.
COPIES = re.compile(r"\.(fp16|bf16|non_ema)[.-]|^(onnx|openvino|coreml|original)/|^consolidated")


def locate(model: str) -> Path:
    """The folder of `model`, which is `demo`, a folder or a hub id."""
    if model == "demo":
        return DEMO
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    try:
        return _download(model)
    except errors.GatedRepoError:
        raise LoadError(
            f"{model} is gated: accept its terms on huggingface.co, then set HF_TOKEN"
        ) from None
    except Exception as error:
        with suppress(Exception):  # the hub is out of reach, but an earlier download will do
            return Path(snapshot_download(model, local_files_only=True))
        cause = str(error).strip().partition("\n")[0]
        raise LoadError(f"{model} is not a folder and did not download: {cause}") from None


def _download(model: str) -> Path:
    files = [f for f in list_repo_files(model) if f.endswith(DATA) and not COPIES.search(f)]
    if any("/" in f and f.endswith(".safetensors") for f in files) and "model_index.json" in files:
        # A pipeline's parts are in folders. Weights beside them are single-file exports.
        files = [f for f in files if "/" in f or not f.endswith(".safetensors")]
    return Path(snapshot_download(model, allow_patterns=files))
