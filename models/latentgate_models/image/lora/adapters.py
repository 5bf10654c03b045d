"""The adapters that the operator named, and the switch between one request's and another's.

A network runs with the selected adapters' layers put in place of its own. With none selected it is
the network as it was loaded, so its kernels, compiled blocks and graphs serve as before.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from latentgate_models.contract import RequestError
from latentgate_models.contract.image import Lora
from latentgate_models.image.components import ENCODERS
from latentgate_models.image.lora.matching import Place, Term

Selection = tuple[Lora, ...]  # in the order of their names, and none at scale 0
Terms = dict[str, dict[str, Term]]  # by layer, then by adapter


@runtime_checkable
class Adaptable(Protocol):
    """A network that is no torch module, and adds the terms itself."""

    def adapt(self, terms: Terms) -> Callable[[Selection], None]: ...


class LoraLayer(nn.Module):
    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base
        self.terms: list[tuple[Term, Tensor]] = []  # each with its scale

    def __getattr__(self, name: str) -> Any:
        """Some blocks read a layer's `weight` or sizes."""
        return super().__getattr__(name) if name == "base" else getattr(self.base, name)

    def forward(self, x: Tensor) -> Tensor:
        base = self.base
        y = base(x)
        for (down, up), scale in self.terms:
            if down.ndim == 2:
                narrow = F.linear(x, down).flatten(0, -2) if x.ndim > 1 else F.linear(x[None], down)
                y = y.contiguous()
                y.view(-1, len(up)).addmm_(narrow * scale, up.T)
            else:
                narrow = F.conv2d(x, down, None, base.stride, base.padding, base.dilation)
                y += F.conv2d(narrow * scale, up[:, :, None, None])
        return y


class _Layers:
    """Swaps a torch module's layers. Scales are tensors, so compiled code serves every value."""

    def __init__(self, network: nn.Module, terms: Terms) -> None:
        self._scales: dict[str, Tensor] = {}
        self._slots = []
        for name, own in terms.items():
            parent, _, child = name.rpartition(".")
            layer = LoraLayer(network.get_submodule(name))
            self._slots.append((network.get_submodule(parent)._modules, child, layer, own))
            for adapter, term in own.items():
                self._scales.setdefault(adapter, term.up.new_ones((), dtype=torch.float32))

    def __call__(self, selection: Selection) -> None:
        for name, scale in self._scales.items():
            scale.fill_(next((each.scale for each in selection if each.name == name), 0))
        names = [each.name for each in selection]
        for siblings, child, layer, own in self._slots:
            layer.terms[:] = [(own[name], self._scales[name]) for name in names if name in own]
            siblings[child] = layer if layer.terms else layer.base


class Switch:
    """Of networks that only one thread runs at a time."""

    def __init__(self) -> None:
        self.selection: Selection = ()
        self.networks: list[Callable[[Selection], None]] = []

    def select(self, selection: Selection) -> None:
        if selection != self.selection:
            for select in self.networks:
                select(selection)
            self.selection = selection


class Adapters:
    def __init__(
        self, terms: Mapping[str, Mapping[Place, Term]] = {}, networks: Mapping[str, Any] = {}
    ) -> None:
        """`networks` are by component, as they will run."""
        self.names = tuple(terms)
        self.encoders, self.denoisers = Switch(), Switch()  # prompts have a thread of their own
        self._of_encoders = {
            name for name, own in terms.items() if any(c.startswith(ENCODERS) for c, _ in own)
        }
        by_component: dict[str, Terms] = defaultdict(lambda: defaultdict(dict))
        for adapter, own in terms.items():
            for (component, layer), term in own.items():
                by_component[component][layer][adapter] = term
        for component, layers in by_component.items():
            network = networks[component]
            switch = self.encoders if component.startswith(ENCODERS) else self.denoisers
            adaptable = isinstance(network, Adaptable)
            switch.networks.append(network.adapt(layers) if adaptable else _Layers(network, layers))

    def selection(self, model: str, asked: Sequence[Lora]) -> Selection:
        """An adapter named as the `model` has scale 1, unless the request gives it another."""
        for each in asked:
            if each.name not in self.names:
                known = f"Use one of {', '.join(self.names)}" if self.names else "Omit lora"
                raise RequestError(f"This model has no adapter {each.name!r}. {known}.", "lora")
        scales = {model: 1.0} if model in self.names else {}
        scales |= {each.name: each.scale for each in asked}
        return tuple(Lora(name, scale) for name, scale in sorted(scales.items()) if scale)

    def of_encoders(self, selection: Selection) -> Selection:
        """Those that change how a prompt is encoded."""
        return tuple(each for each in selection if each.name in self._of_encoders)
