"""Takes packed integers and exponents apart."""

import torch
from torch import Tensor


def unpack(packed: Tensor, bits: int, run: int = 1) -> Tensor:
    """A uint8 for each field of `bits` along the last axis, lowest bits first.

    Each `run` of bytes gives its lowest fields, then its next ones, and so on.
    """
    data = packed.contiguous().view(torch.uint8)
    fields = [(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack([field.unflatten(-1, (-1, run)) for field in fields], -2).flatten(-3)


def unsigned(signed: Tensor) -> Tensor:
    """int8 + 128, as uint8."""
    return signed.view(torch.uint8) ^ 128


def powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0, the scales of the MX formats. bfloat16 holds each exactly."""
    return exponents.contiguous().view(torch.float8_e8m0fnu).bfloat16()
