"""Chooses a linear layer's kernel, by its format and rows."""

import torch
from torch import Tensor

from latentgate_models.ops.cuda.matmul import tiled
from latentgate_models.ops.cuda.matmul.few_rows import FEW_ROWS, few_rows
from latentgate_models.ops.cuda.matmul.fp8 import round_rows
from latentgate_models.ops.cuda.matmul.packing import Part

MANY_ROWS = 128  # past these, an FP8 matmul is bound by its arithmetic


def linear(
    x: Tensor, part: Part, out: Tensor, bias: Tensor | None, add: bool, invariant: bool
) -> None:
    if invariant:
        tiled.matmul(x, part, out, bias, add)
    elif len(x) <= FEW_ROWS:
        few_rows(x, part, out, bias, add)
    elif not part.layout.bits:
        _cublas(x, part.tensors.codes, out, bias, add)
    elif len(x) > MANY_ROWS and x.is_cuda and _has_column_scales(part):
        _scaled_mm(x, part, out, bias, add)
    else:
        tiled.matmul(x, part, out, bias, add)


def _cublas(x: Tensor, matrix: Tensor, out: Tensor, bias: Tensor | None, add: bool) -> None:
    if add:  # it adds as it writes
        (out if bias is None else out.add_(bias)).addmm_(x, matrix.T)
    elif bias is None:
        torch.mm(x, matrix.T, out=out)
    else:
        torch.addmm(bias, x, matrix.T, out=out)


def _has_column_scales(part: Part) -> bool:
    """Whether it is FP8 as torch takes it."""
    layout = part.layout
    return part.fp8_rows and layout.block == layout.padded and layout.width % 16 == 0


def _scaled_mm(x: Tensor, part: Part, out: Tensor, bias: Tensor | None, add: bool) -> None:
    (codes, row_scales), scales = round_rows(part.ordered(x, None)), part.tensors.scales
    assert scales is not None
    result = out if out.is_contiguous() and not add else out.new_empty(out.shape)
    torch._scaled_mm(
        *(codes, part.tensors.codes.view(codes.dtype).T, row_scales[:, None]),
        *(scales.float().view(1, -1), None if bias is None else bias.clone()),  # now aligned
        out_dtype=out.dtype,
        use_fast_accum=True,
        out=result,
    )
    if result is not out:
        (out.add_ if add else out.copy_)(result)
