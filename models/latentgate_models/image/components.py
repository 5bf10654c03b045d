"""Loads the components of a diffusers-layout checkpoint. It reads only safetensors and JSON."""

import filecmp
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from latentgate_models.contract import LoadError
from latentgate_models.loader.quantization import refuse_quantized
from latentgate_models.loader.safetensors import IMAGE_IGNORED, unused_tensors

ENCODERS = "text_encoder"
NETWORKS = "unet", "transformer", "vae", ENCODERS  # prefixes of the components that run


class Components:
    def __init__(
        self,
        folder: Path,
        device: str = "cpu",
        adapted: bool = False,
        generation_config: Mapping[str, Any] = {},
    ) -> None:
        self.folder, self._overrides = folder, generation_config
        self.device = torch.device(device)
        self.native = self.device.type == "cpu" and not adapted  # adapters hook into torch modules
        self.dtype = torch.float32 if self.device.type == "cpu" else torch.bfloat16
        self.index = self._json(folder / "model_index.json")
        self.networks: dict[str, torch.nn.Module] = {}  # all that were loaded, by name

    def check_precision(self) -> None:
        for name in self.index:
            if name.startswith(NETWORKS) and self.has(name):
                self.refuse_quantized(name)

    def refuse_quantized(self, name: str) -> None:
        """FP8 is widened as it loads. Scales beside it are refused as unused tensors."""
        refuse_quantized(self.place(name))

    def text_encoders(self) -> list[torch.nn.Module]:
        """They load into host memory, and `offload` says where they go."""
        return [network for name, network in self.networks.items() if name.startswith(ENCODERS)]

    def has(self, name: str) -> bool:
        return self.index.get(name, [None])[0] is not None

    def same(self, name: str, other: str) -> bool:
        """Whether the component `other` has a copy of each file of the component `name`."""
        one, two = self.folder / name, self.folder / other
        names = [file.name for file in one.iterdir()]
        return filecmp.cmpfiles(one, two, names, shallow=False)[0] == names

    def scheduler(self) -> dict[str, Any]:
        return self._json(self.place("scheduler") / "scheduler_config.json")

    def generation_config(self) -> dict[str, Any]:
        file = self.folder / "generation_config.json"
        merged = {**(self._json(file) if file.exists() else {}), **self._overrides}
        return {key: value for key, value in merged.items() if value is not None}

    def config(self, name: str) -> dict[str, Any]:
        return self._json(self.place(name) / "config.json")

    def tokenizer(self, name: str) -> Any:
        return transformers.AutoTokenizer.from_pretrained(
            self.folder / name, trust_remote_code=False, local_files_only=True
        )

    def network(self, name: str, kind: Any) -> Any:
        """The component `name`, as an instance of the diffusers or transformers class `kind`."""
        place = self.place(name)
        if not any(place.glob("*.safetensors")):
            raise LoadError(f"{place} has no .safetensors weights, and pickles are never loaded")
        options: dict[str, Any] = {"torch_dtype": self.dtype}
        if kind.__module__.startswith("transformers"):
            options = {"dtype": self.dtype, "use_kernels": False}  # they are code from the hub
        network, report = kind.from_pretrained(
            place,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
            **options,
        )
        if missing := sorted(report["missing_keys"]):
            raise LoadError(f"{place} lacks {len(missing)} weights, such as {missing[0]}")
        if extra := unused_tensors(report["unexpected_keys"], IMAGE_IGNORED):
            raise LoadError(
                f"{place} holds {len(extra)} tensors that {kind.__name__} does not use, "
                f"such as {extra[0]}"
            )
        self.networks[name] = network.eval().requires_grad_(False)
        return network if name.startswith(ENCODERS) else network.to(self.device)

    def place(self, name: str) -> Path:
        """The earliest pipelines keep their one network beside the index."""
        return self.folder / name if (self.folder / name).is_dir() else self.folder

    @staticmethod
    def _json(file: Path) -> dict[str, Any]:
        return json.loads(file.read_bytes())
