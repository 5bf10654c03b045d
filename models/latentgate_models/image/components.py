"""Loads the components of a diffusers-layout checkpoint. It reads only data, never code."""

import filecmp
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from latentgate_models.contract import LoadError
from latentgate_models.image.component_files import Report, check_component, read_component
from latentgate_models.image.linears import is_large, pack_on_gpu
from latentgate_models.loader import single_file
from latentgate_models.loader.lazy import LazyTensor, stored
from latentgate_models.loader.pipeline_files import (
    INDEX,
    choose_variant,
    t5_component,
    takes_sixteen_bits,
)
from latentgate_models.loader.quantization import refuse_quantized
from latentgate_models.loader.safetensors import IMAGE_IGNORED, unused_tensors
from latentgate_models.ops.formats import dequantize
from latentgate_models.ops.rounding import Precision

ENCODERS = "text_encoder"
DENOISERS = "unet", "transformer"
NETWORKS = *DENOISERS, "vae", ENCODERS  # prefixes of the components that run


class Components:
    def __init__(
        self,
        folder: Path,
        device: str = "cpu",
        adapted: bool = False,
        generation_config: Mapping[str, Any] = {},
        files: Mapping[str, Path] = {},
        precision: Precision = "auto",
    ) -> None:
        """`files` hold the weights of some components, in place of their folders."""
        self.folder, self._overrides = folder, generation_config
        self.adapted, self.precision = adapted, precision
        self.device = torch.device(device)
        self.native = self.device.type == "cpu"  # its networks run on the CPU kernels
        self.dtype = torch.float32 if self.device.type == "cpu" else torch.bfloat16
        self.index = self._json(folder / INDEX)
        self.networks: dict[str, torch.nn.Module] = {}  # all that were loaded, by name
        self.t5 = t5_component(self.index)
        for name in files:
            if not (name.startswith(NETWORKS) and self.has(name)):
                known = [
                    each for each in self.index if each.startswith(NETWORKS) and self.has(each)
                ]
                raise LoadError(f"this model has no component {name}, only {', '.join(known)}")
        opened = {path: single_file.SingleFile(path) for path in {*files.values()}}
        self._files = {name: opened[path] for name, path in files.items()}

    def check_files(self) -> None:
        for name, file in self._files.items():
            library, kind = self.index[name]
            libraries = {"diffusers": diffusers, "transformers": transformers}
            if found := getattr(libraries.get(library), kind, None):
                check_component(file, self._section(name), found, self.place(name))

    def refuse_unread(self) -> None:
        """Once all networks are loaded and packed."""
        for name, file in self._files.items():
            if name not in self.networks:
                raise LoadError(f"this model does not run {name}, so {file.path} would be unused")
            file.refuse_unread()

    def check_precision(self) -> None:
        for name in self.index:
            if name.startswith(NETWORKS) and self.has(name):
                self.refuse_quantized(name)

    def refuse_quantized(self, name: str) -> None:
        """FP8 is widened as it loads. Scales beside it are refused as unused tensors."""
        if name not in self._files:
            refuse_quantized(self.place(name))

    def text_encoders(self) -> list[torch.nn.Module]:
        """They load into host memory, and `offload` says where they go."""
        return [network for name, network in self.networks.items() if name.startswith(ENCODERS)]

    def has(self, name: str) -> bool:
        """The index holds the pipeline's other arguments too."""
        match self.index.get(name):
            case [str(), str()]:
                return True
        return False

    def same(self, name: str, other: str) -> bool:
        """Whether the component `other` has a copy of each file of the component `name`."""
        if {name, other} & self._files.keys():
            return False
        one, two = self.folder / name, self.folder / other
        names = [file.name for file in one.iterdir()]
        return filecmp.cmpfiles(one, two, names, shallow=False)[0] == names

    def scheduler(self) -> dict[str, Any]:
        config = self._json(self.place("scheduler") / "scheduler_config.json")
        for name in self._files.keys() & DENOISERS:
            config |= self._files[name].scheduler
        return config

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
        source = place = self.place(name)
        if file := self._files.get(name):
            source = file.path
            network, report = read_component(file, self._section(name), kind, place, self.dtype)
        else:
            network, report = self._from_folder(place, kind)
        if missing := sorted(report["missing_keys"]):
            raise LoadError(f"{source} lacks {len(missing)} weights, such as {missing[0]}")
        if extra := unused_tensors(report["unexpected_keys"], IMAGE_IGNORED):
            raise LoadError(
                f"{source} holds {len(extra)} tensors that {kind.__name__} does not use, "
                f"such as {extra[0]}"
            )
        self.networks[name] = network.eval().requires_grad_(False)
        on_gpu = self.device.type == "cuda" and name.startswith(DENOISERS)
        _widen(network, but_large=on_gpu or (self.native and name != "vae"))
        if on_gpu:
            pack_on_gpu(network, self.device, self.precision)
        return network if name.startswith(ENCODERS) else network.to(self.device)

    def _from_folder(self, place: Path, kind: Any) -> tuple[Any, Report]:
        names = [file.name for file in place.glob("*.safetensors")]
        if not names:
            raise LoadError(f"{place} has no .safetensors weights, and pickles are never loaded")
        options: dict[str, Any] = {"torch_dtype": self.dtype}
        if kind.__module__.startswith("transformers"):
            options = {"dtype": self.dtype, "use_kernels": False}  # they are code from the hub
        sixteen_bits = takes_sixteen_bits(self.device.type, self.precision)
        return kind.from_pretrained(
            place,
            variant=choose_variant(place, names, sixteen_bits)[0],
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
            **options,
        )

    def _section(self, name: str) -> str:
        if name in DENOISERS:
            return single_file.DENOISER
        return single_file.T5 if name == self.t5 else name

    def place(self, name: str) -> Path:
        """The earliest pipelines keep their one network beside the index."""
        return self.folder / name if (self.folder / name).is_dir() else self.folder

    @staticmethod
    def _json(file: Path) -> dict[str, Any]:
        return json.loads(file.read_bytes())


def _widen(network: torch.nn.Module, but_large: bool) -> None:
    """Unpacks the quantized weights that no kernel will take."""
    for layer in network.modules():
        for name, buffer in list(layer.named_buffers(recurse=False)):
            if isinstance(buffer, LazyTensor):
                setattr(layer, name, dequantize(stored(buffer)).to(buffer.dtype))
        for name, weight in list(layer.named_parameters(recurse=False)):
            if isinstance(weight, LazyTensor) and not (but_large and is_large(layer)):
                dense = dequantize(stored(weight)).to(weight.dtype)
                setattr(layer, name, torch.nn.Parameter(dense, requires_grad=False))
