"""GGUF file names, which hold the quantization's tag and a split file's part."""

import re
from collections.abc import Iterable
from pathlib import Path

from latentgate_models.contract import LoadError

GGUF = ".gguf"
PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
NO_MODEL = re.compile(r"mmproj|(^|[-._/])imatrix\.gguf$", re.IGNORECASE)  # they come beside one


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == GGUF and not path.is_dir()


def part_names(name: str) -> list[str]:
    """All parts of the model that `name` is any one of."""
    if not (part := PART.search(name)):
        return [name]
    return [PART.sub(f"-{i + 1:05}-of-{part[2]}", name) for i in range(int(part[2]))] or [name]


def choose(source: str, names: Iterable[str], tag: str) -> list[str]:
    """The files of the one model whose name ends in `tag`, such as Q4_K_M. It may be empty."""
    files = [name for name in names if name.endswith(GGUF) and not NO_MODEL.search(name)]
    # Where a model is there both whole and split, the whole comes last, and wins.
    by_length = sorted(files, key=len, reverse=True)
    models = {PART.sub("", name).removesuffix(GGUF): name for name in by_length}
    wanted = re.escape(PART.sub("", tag).removesuffix(GGUF))
    whole = [stem for stem in models if re.fullmatch(wanted, stem)]
    ending = re.compile(rf"(^|[-._/]){wanted}$" if tag else "", re.IGNORECASE)
    found = whole or list(filter(ending.search, models))
    if len(found) == 1:
        return part_names(models[found[0]])
    if not models:
        raise LoadError(f"{source} has no GGUF model")
    problem = "several GGUF models" if found else f"no GGUF model that ends in {tag}"
    listed = ", ".join(sorted(stem + GGUF for stem in found or models))
    raise LoadError(f"{source} has {problem}: name one of {listed}, or its end, after a colon")
