"""Takes packed integers and exponents apart."""

import numpy as np
import torch
from torch import Tensor


def unpack(packed: Tensor, bits: int, run: int = 1) -> Tensor:
    """A uint8 for each field of `bits` along the last axis, lowest bits first.

    Each `run` of bytes gives its lowest fields, then its next ones, and so on.
    """
    data = packed.contiguous().view(torch.uint8).numpy()
    runs = [(data >> shift).view(f"V{run}") for shift in range(0, 8, bits)]  # copied a run at once
    fields = np.stack(runs, -1).view(np.uint8)
    fields &= 2**bits - 1
    return torch.from_numpy(fields).flatten(-2)


def unsigned(signed: Tensor) -> Tensor:
    """int8 + 128, as uint8."""
    return signed.view(torch.uint8) ^ 128


def powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0, the scales of the MX formats. bfloat16 holds each exactly."""
    return exponents.contiguous().view(torch.float8_e8m0fnu).bfloat16()
