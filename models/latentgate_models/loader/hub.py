"""Finds a checkpoint's folder, downloading it if need be. Only data is fetched, never code."""

import glob
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    list_repo_files,
    model_info,
    snapshot_download,
)
from huggingface_hub.file_download import repo_folder_name

from latentgate_models.contract import LoadError, first_line
from latentgate_models.loader.safetensors import WEIGHTS

logger = logging.getLogger(__name__)

DEMO = Path(__file__).parents[1] / "demo"
DATA = (".json", ".txt", ".jinja", ".model", WEIGHTS)
# Second copies of the weights: other precisions, and other runtimes' layouts.
COPIES = re.compile(r"\.(fp16|bf16|non_ema)[.-]|^(onnx|openvino|coreml|original)/|^consolidated")

Check = Callable[[Path], object]


def locate(model: str, check: Check = lambda _: None) -> Path:
    """Where `model` is on disk. It is `demo`, a path, `OWNER/NAME` or `OWNER/NAME@REVISION`.

    Before any weights are downloaded, `check` sees the other files, and may raise `LoadError`.
    """
    if model == "demo":
        return DEMO
    if (path := Path(model).expanduser()).exists():
        return path
    repo, _, revision = model.partition("@")
    revision = revision or "main"
    try:
        return _download(repo, revision, check)
    except LoadError:
        raise
    except errors.HFValidationError:
        raise LoadError(f"{model} is no folder, and a hub id looks like OWNER/NAME") from None
    except errors.GatedRepoError:
        raise LoadError(
            f"{repo} is gated: accept its terms on huggingface.co, then set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise LoadError(f"{repo} has no branch, tag or commit {revision}") from None
    except Exception as error:
        cause = first_line(error).removesuffix(": None.")
        if not (folder := _last_snapshot(repo, revision)):
            message = f"{model} is no folder, and it did not download ({cause})"
        elif missing := _missing(repo, folder):
            message = f"{model} did not download ({cause}), and the cached copy lacks {missing[0]}"
        else:
            logger.warning("using the cached commit %s of %s: %s", folder.name, repo, cause)
            return folder
        raise LoadError(message) from None


def commit_of(folder: Path) -> str | None:
    """The commit that a folder of the hub's cache holds."""
    return folder.name if folder.parent.name == "snapshots" else None


def forbid_hub_kernels() -> None:
    """Call it before transformers or diffusers is imported.

    They download and run code through the `kernels` package wherever it is installed, and
    `USE_HUB_KERNELS` stops only some of that. So the package is made unimportable too.
    """
    os.environ["USE_HUB_KERNELS"] = "NO"
    sys.modules["kernels"] = None  # type: ignore[assignment]


def _download(repo: str, revision: str, check: Check) -> Path:
    # Asked for a branch, the hub client would move its ref before the files have arrived.
    commit = str(model_info(repo, revision=revision).sha)
    files = _wanted(list_repo_files(repo, revision=commit))

    def fetch(names: Iterable[str]) -> Path:
        patterns = [glob.escape(name) for name in names]
        return Path(snapshot_download(repo, revision=commit, allow_patterns=patterns))

    folder = fetch(name for name in files if not name.endswith(WEIGHTS))
    if not all((folder / name).exists() for name in files):
        check(folder)
        fetch(files)
    if _last_snapshot(repo, revision) != folder:
        ref = _cache(repo) / "refs" / revision
        ref.parent.mkdir(parents=True, exist_ok=True)
        new = ref.with_name(f"{ref.name}.{os.urandom(4).hex()}.tmp")
        new.write_text(commit)
        new.replace(ref)
    return folder


def _wanted(names: Iterable[str]) -> list[str]:
    files = [name for name in names if name.endswith(DATA) and not COPIES.search(name)]
    if any("/" in f and f.endswith(WEIGHTS) for f in files) and "model_index.json" in files:
        # A pipeline's parts are in folders. Weights beside them are single-file exports.
        return [f for f in files if "/" in f or not f.endswith(WEIGHTS)]
    return files


def _cache(repo: str) -> Path:
    root = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return root / repo_folder_name(repo_id=repo, repo_type="model")


def _last_snapshot(repo: str, revision: str) -> Path | None:
    ref = _cache(repo) / "refs" / revision
    folder = _cache(repo) / "snapshots" / (ref.read_text() if ref.is_file() else revision)
    return folder if folder.is_dir() else None


def _missing(repo: str, folder: Path) -> list[str]:
    """Each of our downloads begins by storing its list of files, so one without is another's."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        listed = (file.path for file in get_cached_repo_tree(repo, revision=folder.name))
        return [name for name in _wanted(listed) if not (folder / name).exists()]
    return []
