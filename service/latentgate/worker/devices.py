"""Takes the devices that the settings name, and builds the back end for them."""

from typing import TYPE_CHECKING

from latentgate.settings import EngineSettings
from latentgate_models.cgroup import usable_cores
from latentgate_models.contract import LoadError

if TYPE_CHECKING:
    from latentgate_models.ops import Ops


def take_device(name: str) -> str:
    """Settles `auto`, and makes a GPU the current one."""
    import torch

    from latentgate_models.ops.cuda.driver import check_driver

    if name not in ("cpu", "mps"):
        check_driver()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "mps" and not torch.backends.mps.is_available():
        raise LoadError("--device is mps, but torch finds no Apple GPU: use --device cpu")
    if not name.startswith("cuda"):
        return name
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise LoadError(f"--device is {name}, but torch {torch.__version__} finds {count} GPUs")
    if torch.cuda.get_device_capability(index) < (8, 0):
        model_info = torch.cuda.get_device_name(index)
        raise LoadError(
            f"{model_info} has no bf16 arithmetic: use an Ampere or later, or --device cpu"
        )
    torch.cuda.set_device(index)
    return f"cuda:{index}"


def rank_devices(settings: EngineSettings) -> list[str]:
    """One for each rank of a tensor parallel worker."""
    first, ranks = take_device(settings.device), settings.tensor_parallel
    if first == "mps":
        raise LoadError("--tensor-parallel is for NVIDIA GPUs and CPUs: leave it out")
    if first == "cpu":
        return [first] * ranks
    import torch

    index, count = torch.cuda.current_device(), torch.cuda.device_count()
    if index + ranks > count:
        raise LoadError(f"--tensor-parallel {ranks} starts at {first}, but there are {count} GPUs")
    return [f"cuda:{index + rank}" for rank in range(ranks)]


def text_ops(settings: EngineSettings, memory_fraction: float) -> "Ops":
    from latentgate_models.ops.tensor_parallel import tensor_parallel

    ranks = settings.tensor_parallel
    backend = tensor_parallel if ranks > 1 else lambda kind: kind
    device = take_device(settings.device)
    fp8_cache = settings.kv_cache_dtype == "fp8"
    if device.startswith("cuda"):
        from latentgate_models.ops.cuda.self_check import CheckedCudaOps

        return backend(CheckedCudaOps)(
            device,
            memory_fraction=memory_fraction,
            quantize=settings.quantize,
            fp8_cache=fp8_cache,
            invariant_kernels=settings.batch_invariant,
        )
    if fp8_cache:
        raise LoadError("--kv-cache-dtype fp8 is for NVIDIA GPUs: leave it out")
    if device == "cpu":
        from latentgate_models.ops.cpu.backend import CpuOps

        threads = settings.threads or max(usable_cores() // ranks, 1)
        return backend(CpuOps)(threads, settings.quantize)
    if settings.quantize in ("int8", "int4", "fp8"):
        raise LoadError(f"--quantize {settings.quantize} is for CPUs and NVIDIA GPUs: leave it out")
    from latentgate_models.ops.reference import ReferenceOps

    return ReferenceOps(device)
