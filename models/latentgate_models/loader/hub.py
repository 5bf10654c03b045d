"""Finds a checkpoint, downloading it if need be. Only data is fetched, never code."""

import glob
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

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
from latentgate_models.loader.gguf.names import GGUF, choose
from latentgate_models.loader.pipeline_files import INDEX, needed_files
from latentgate_models.loader.safetensors import WEIGHTS

logger = logging.getLogger(__name__)

DEMO = Path(__file__).parents[1] / "demo"
DATA = (".json", ".txt", ".jinja", ".model", WEIGHTS)
# Second copies of the weights: other runtimes' layouts, a trainer's saves, and other precisions.
OTHER_FOLDERS = re.compile(r"^(onnx|openvino|coreml|original|checkpoint-\d+|last-checkpoint)/")
COPIES = re.compile(rf"\.(fp16|bf16|non_ema)[.-]|^consolidated|{OTHER_FOLDERS.pattern}")
ADDRESS = re.compile(r"(?P<repo>[^@:]*)(@(?P<before>[^:]*))?(:(?P<tag>[^@]*))?(@(?P<after>.*))?")

Check = Callable[[Path], object]
Select = Callable[[Path, list[str]], list[str]]


def locate(model: str, check: Check = lambda _: None, select: Select = needed_files) -> Path:
    """Where `model` is on disk. It is `demo`, a path or `OWNER/NAME[:TAG][@REVISION]`.

    The tag, which may also follow a folder, picks a GGUF file by the end of its name, or a
    safetensors file by all of it. Of a pipeline's files, `select` picks those to download.
    Before any weights are downloaded, `check` sees the other files, and may raise `LoadError`.
    A GGUF file has no other files.
    """
    if model == "demo":
        return DEMO
    if (path := Path(model).expanduser()).exists():
        return _within(path, "") if path.is_dir() else path
    place, _, tag = model.rpartition(":")
    if place and (path := Path(place).expanduser()).is_dir():
        return _within(path, tag)
    if not (address := ADDRESS.fullmatch(model)) or address["repo"].endswith((GGUF, WEIGHTS)):
        raise LoadError(
            f"{model} is no file, and a hub's file is named like "
            "OWNER/NAME:Q4_K_M or OWNER/NAME:FILE.safetensors"
        )
    repo, tag = address["repo"], address["tag"] or ""
    revision = address["before"] or address["after"] or "main"
    try:
        return _download(repo, revision, tag, check, select)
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
        if not (folder := _last_snapshot(repo, revision, tag) or _last_snapshot(repo, revision)):
            message = f"{model} is no folder, and it did not download ({cause})"
        elif missing := _missing(repo, folder, tag, select):
            message = f"{model} did not download ({cause}), and the cached copy lacks {missing[0]}"
        else:
            logger.warning("using the cached commit %s of %s: %s", folder.name, repo, cause)
            return _within(folder, tag)
        raise LoadError(message) from None


def commit_of(path: Path) -> str | None:
    """The commit that a folder or file of the hub's cache is from."""
    folders = path.parents if path.is_file() else [path]
    return next((folder.name for folder in folders if folder.parent.name == "snapshots"), None)


def forbid_hub_kernels() -> None:
    """Call it before transformers or diffusers is imported.

    They download and run code through the `kernels` package wherever it is installed, and
    `USE_HUB_KERNELS` stops only some of that. So the package is made unimportable too.
    """
    os.environ["USE_HUB_KERNELS"] = "NO"
    sys.modules["kernels"] = None  # type: ignore[assignment]


def _download(repo: str, revision: str, tag: str, check: Check, select: Select) -> Path:
    # Asked for a branch, the hub client would move its ref before the files have arrived.
    commit = str(model_info(repo, revision=revision).sha)
    files = _wanted(repo, list_repo_files(repo, revision=commit), tag)

    def fetch(names: Iterable[str]) -> Path:
        patterns = [glob.escape(name) for name in names]
        return Path(snapshot_download(repo, revision=commit, allow_patterns=patterns))

    folder = fetch(name for name in files if tag or not name.endswith(WEIGHTS))
    files = select(folder, files) if INDEX in files else files
    if not all((folder / name).exists() for name in files):
        check(folder)
        fetch(files)
    if _last_snapshot(repo, revision, tag) != folder:
        ref = _ref(repo, revision, tag)
        ref.parent.mkdir(parents=True, exist_ok=True)
        new = ref.with_name(f"{ref.name}.{os.urandom(4).hex()}.tmp")
        new.write_text(commit)
        new.replace(ref)
    return folder / files[0] if tag or _only_gguf(files) else folder


def _within(folder: Path, tag: str) -> Path:
    """The folder itself, unless the model is one of its files."""
    files = [*folder.glob("*"), *folder.glob("*/*"), *folder.glob(glob.escape(tag) or "*")]
    names = [file.relative_to(folder).as_posix() for file in files]
    return folder / _tagged(str(folder), names, tag)[0] if tag or _only_gguf(names) else folder


def _only_gguf(names: list[str]) -> bool:
    return {Path(name).suffix for name in names} & {GGUF, WEIGHTS} == {GGUF}


def _wanted(repo: str, names: list[str], tag: str) -> list[str]:
    if tag or _only_gguf(names):
        return _tagged(repo, names, tag)
    copies = OTHER_FOLDERS if INDEX in names else COPIES  # a pipeline's variants are chosen later
    return [name for name in names if name.endswith(DATA) and not copies.search(name)]


def _tagged(source: str, names: list[str], tag: str) -> list[str]:
    if not tag.endswith(WEIGHTS):
        return choose(source, names, tag)
    if tag not in names:
        listed = ", ".join(sorted(name for name in names if name.endswith(WEIGHTS))[:20])
        raise LoadError(f"{source} has no {tag}, but {listed or 'no safetensors file at all'}")
    return [tag]


def _cache(repo: str) -> Path:
    root = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return root / repo_folder_name(repo_id=repo, repo_type="model")


def _ref(repo: str, revision: str, tag: str) -> Path:
    """Each tag has its own, since a newer commit may have been downloaded for another alone."""
    return _cache(repo) / "refs" / (f"{revision}--{quote(tag.upper(), '')}" if tag else revision)


def _last_snapshot(repo: str, revision: str, tag: str = "") -> Path | None:
    ref = _ref(repo, revision, tag)
    folder = _cache(repo) / "snapshots" / (ref.read_text() if ref.is_file() else revision)
    return folder if folder.is_dir() else None


def _missing(repo: str, folder: Path, tag: str, select: Select) -> list[str]:
    """Each of our downloads begins by storing its list of files, so one without is another's."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        listed = [file.path for file in get_cached_repo_tree(repo, revision=folder.name)]
        files = _wanted(repo, listed, tag)
        if INDEX in files and (folder / INDEX).exists():
            files = select(folder, files)
        return [name for name in files if not (folder / name).exists()]
    return []
