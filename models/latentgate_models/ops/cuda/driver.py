"""Tells a driver that is too old for torch, which itself only warns and finds no GPU."""

import ctypes

import torch

from latentgate_models.contract import LoadError


def check_driver() -> None:
    """A build for one major version of CUDA runs on all the drivers of that version."""
    try:
        driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    if torch.version.cuda and 0 < major < int(torch.version.cuda.partition(".")[0]):
        raise LoadError(
            f"the NVIDIA driver supports CUDA {major}.{minor}, but torch {torch.__version__} needs "
            f"{torch.version.cuda}: update the driver, install a torch built for CUDA {major}, or "
            "use --device cpu"
        )
