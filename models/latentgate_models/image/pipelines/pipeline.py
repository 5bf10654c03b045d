"""Loads any text-to-image pipeline of diffusers, from classes of diffusers and transformers."""

import copy
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj
from torch import Tensor

from latentgate_models.contract import LoadError
from latentgate_models.image.components import Components
from latentgate_models.image.sampling.noise import seeded
from latentgate_models.loader.pipeline_files import LEFT_OUT

SWITCHED_OFF = "requires_safety_checker", "add_watermarker"
VIDEO = {"num_frames", "video_length", "frames", "video", "control_video"}


class Step(NamedTuple):
    done: int
    total: int


def find_pipeline(components: Components) -> Any:
    """The pipeline's class, if the configs allow it to be served."""
    name = components.index.get("_class_name")
    kind = getattr(diffusers, name, None) if isinstance(name, str) else None
    if not (isinstance(kind, type) and issubclass(kind, diffusers.DiffusionPipeline)):
        raise LoadError(f"diffusers has no pipeline {name}, and a checkpoint's code is never run")
    arguments = dict(list(inspect.signature(kind.__call__).parameters.items())[1:])
    if (
        not {"generator", "output_type"} <= arguments.keys()
        or ("prompt" in arguments and "height" not in arguments)
        or VIDEO & arguments.keys()
    ):
        raise LoadError(f"{name} is not a text-to-image pipeline")
    for each in arguments.values():
        required = each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        if required and each.name != "prompt":
            raise LoadError(f"{name} needs {each.name}, which a request cannot give")
    for part, part_class in _part_classes(components, kind).items():
        if issubclass(part_class, torch.nn.Module):
            components.refuse_quantized(part)
    return kind


class Pipeline:
    def __init__(self, components: Components) -> None:
        self.kind = find_pipeline(components)
        self._gpu = components.device if components.device.type == "cuda" else -1
        self.parts: dict[str, Any] = {}  # what the class is built from
        classes = _part_classes(components, self.kind)
        for name, parameter in inspect.signature(self.kind).parameters.items():
            if name in classes:
                self.parts[name] = _load_part(components, name, classes[name])
            elif name in SWITCHED_OFF:
                self.parts[name] = False
            elif name in LEFT_OUT or components.index.get(name) == [None, None]:
                self.parts[name] = None
            elif name in components.index or parameter.default is parameter.empty:
                self.parts[name] = components.index.get(name)

    def tokenizer(self) -> Any:
        """A copy of the last one, which by diffusers' custom reads the most."""
        parts = [part for name, part in sorted(self.parts.items()) if name.startswith("tokenizer")]
        fast = [part for part in parts if getattr(part, "is_fast", False)]
        return copy.deepcopy(fast[-1]) if fast else None

    def draw(
        self, arguments: dict[str, Any], seed: int, pause: Callable[[Step | None], None]
    ) -> Tensor:
        """[3, height, width] in [-1, 1]. It pauses after each step; a prior's steps have no number.

        Schedulers and guiders hold one image's state, so each image has copies, in a new pipeline.
        """
        parts = dict(self.parts)
        for name, part in self.parts.items():
            if isinstance(part, diffusers.ConfigMixin) and not isinstance(part, torch.nn.Module):
                parts[name] = copy.deepcopy(part)
        pipeline = self.kind(**parts)
        pipeline.set_progress_bar_config(disable=True)
        for name in parts:  # as the pipeline holds them: it may have replaced one
            if isinstance(part := getattr(pipeline, name, None), diffusers.SchedulerMixin):
                _pause_after_steps(part, pause, numbered=name == "scheduler")
        with torch.no_grad(), torch.cuda.device(self._gpu):  # Triton launches on the thread's GPU
            images = pipeline(**arguments, generator=seeded(seed), output_type="np")[0]
        colours = torch.as_tensor(images[0]).float().permute(2, 0, 1)
        if len(colours) == 4:  # over white
            colours = 1 + (colours[:3] - 1) * colours[3]
        return (2 * colours - 1).expand(3, -1, -1)


def _pause_after_steps(
    scheduler: Any, pause: Callable[[Step | None], None], numbered: bool
) -> None:
    step, done = scheduler.step, 0

    @wraps(step)  # pipelines read its signature
    def paused(*arguments: Any, **options: Any) -> Any:
        nonlocal done
        result, done = step(*arguments, **options), done + 1
        pause(Step(done, max(len(scheduler.timesteps), done)) if numbered else None)
        return result

    scheduler.step = paused


def _part_classes(components: Components, kind: Any) -> dict[str, Any]:
    classes = {}
    for name in inspect.signature(kind).parameters:
        match components.index.get(name):
            case [str(library), str(class_name)] if name not in LEFT_OUT:
                classes[name] = _part_class(name, library, class_name)
    return classes


def _part_class(name: str, library: str, class_name: str) -> Any:
    if library not in ("diffusers", "transformers") and not hasattr(diffusers.pipelines, library):
        raise LoadError(f"{name} is a {class_name} of {library}, and such code is never run")
    found = simple_get_class_obj(library, class_name)
    configs = (
        diffusers.ConfigMixin,
        transformers.PreTrainedTokenizerBase,
        transformers.ProcessorMixin,
    )
    known = *configs, transformers.ImageProcessingMixin, transformers.PreTrainedModel
    if class_name != "AutoTokenizer" and not (isinstance(found, type) and issubclass(found, known)):
        raise LoadError(f"{name} is a {class_name}, which is no network, scheduler or processor")
    return found


def _load_part(components: Components, name: str, kind: Any) -> Any:
    if issubclass(kind, torch.nn.Module):
        return components.network(name, kind)
    if name == "scheduler":
        return kind.from_config(components.scheduler())
    no_code = {} if issubclass(kind, diffusers.ConfigMixin) else {"trust_remote_code": False}
    return kind.from_pretrained(components.place(name), local_files_only=True, **no_code)
