"""Loads the parts of a diffusers-layout checkpoint. It reads safetensors and JSON, nothing else."""

import filecmp
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from latentgate_models.contract import LoadError


class Parts:
    def __init__(self, folder: Path, device: str, adapted: bool = False) -> None:
        self.folder = folder
        self.device = torch.device(device)
        self.native = self.device.type == "cpu" and not adapted  # adapters hook into torch modules
        self.dtype = torch.float32 if self.device.type == "cpu" else torch.bfloat16
        self.index = self._json(folder / "model_index.json")
        self.networks: dict[str, torch.nn.Module] = {}  # all that were loaded, by name

    def has(self, name: str) -> bool:
        return self.index.get(name, [None])[0] is not None

    def same(self, name: str, other: str) -> bool:
        """Whether the part `other` has a copy of each file of the part `name`."""
        one, two = self.folder / name, self.folder / other
        names = [file.name for file in one.iterdir()]
        return filecmp.cmpfiles(one, two, names, shallow=False)[0] == names

    def scheduler(self) -> dict[str, Any]:
        return self._json(self._place("scheduler") / "scheduler_config.json")

    def generation_config(self) -> dict[str, Any]:
        file = self.folder / "generation_config.json"
        return self._json(file) if file.exists() else {}

    def tokenizer(self, name: str) -> Any:
        return transformers.AutoTokenizer.from_pretrained(
            self.folder / name, trust_remote_code=False, local_files_only=True
        )

    def network(self, name: str, kind: Any) -> Any:
        """The part `name`, as an instance of the diffusers or transformers class `kind`."""
        place = self._place(name)
        if not any(place.glob("*.safetensors")):
            raise LoadError(f"{place} has no .safetensors weights, and pickles are never loaded")
        precision = "dtype" if kind.__module__.startswith("transformers") else "torch_dtype"
        network, report = kind.from_pretrained(
            place,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
            **{precision: self.dtype},
        )
        if missing := sorted(report["missing_keys"]):
            raise LoadError(f"{place} lacks {len(missing)} weights, such as {missing[0]}")
        self.networks[name] = network.to(self.device).eval().requires_grad_(False)
        return network

    def _place(self, name: str) -> Path:
        """The earliest pipelines keep their one network beside the index."""
        return self.folder / name if (self.folder / name).is_dir() else self.folder

    @staticmethod
    def _json(file: Path) -> dict[str, Any]:
        return json.loads(file.read_bytes())
