"""Finds the quantized weights among a checkpoint's safetensors, and converts each to `Quantized`.

Shapes are checked at once. The bytes are read only when the weight is.
"""

import logging
import math
import re
from collections.abc import Collection

import torch
from torch import Tensor

from latentgate_models.loader.bits import powers_of_two, unpack, unsigned
from latentgate_models.loader.lazy import LazyTensor, say_widened
from latentgate_models.loader.quantization import PACKED_BITS, Quantization
from latentgate_models.ops.formats import Code, Matrix, Quantized

logger = logging.getLogger(__name__)

FP8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
EXPONENTS = torch.uint8, torch.float8_e8m0fnu
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight columns, in the word that holds them
# How the exporter would have rounded activations and the KV cache. The kernels have their own way.
ACTIVATION_SCALE = re.compile(
    r"""[._](input|output)_(global_scale|scale|scale_ub|zero_point)$ | [._]activation_scale$
    | \.scale_input$ | (attn|attention|_proj)\.(q|k|v|kv|prob)_(scale|zero_point)$""",
    re.VERBOSE,
)


def convert_layouts(tensors: dict[str, LazyTensor], how: Quantization) -> dict[str, LazyTensor]:
    """Each quantized weight takes the place of its codes, scales and zero points."""
    left, weights = dict(tensors), {}
    for name in tensors:
        if name in left and (found := _find(name, left, how)):
            weights[found[0]] = found[1]
    if twice := weights.keys() & left.keys():
        raise ValueError(f"{min(twice)} is stored both quantized and plain")
    if weights and (static := list(filter(ACTIVATION_SCALE.search, left))):
        logger.info(
            "%s and its like are not needed: activations are scaled as they come", static[0]
        )
        for name in static:
            del left[name]
    return left | weights


def _find(
    name: str, left: dict[str, LazyTensor], how: Quantization
) -> tuple[str, LazyTensor] | None:
    """If `name` holds codes, takes its group out of `left`, and names the weight."""
    dtype, parts = left[name].dtype, _Parts(name, left, how)
    if name.endswith(".qweight") and how.method in ("awq", "gptq"):
        module = name.removesuffix("qweight")
        return f"{module}weight", (_awq if how.method == "awq" else _gptq)(parts, module)
    if name.endswith(".weight_packed") and how.method == "compressed-tensors":
        weight = name.removesuffix("_packed")
        return weight, (_fp4 if dtype == torch.uint8 else _packed_integers)(parts, weight)
    if name.endswith("_blocks") and dtype == torch.uint8 and how.method == "mxfp4":
        weight = name.removesuffix("_blocks")
        return weight, _gpt_oss(parts, weight)
    if dtype == torch.uint8 and f"{name}_scale_2" in left:
        return name, _fp4(parts, name)
    if left[name].ndim in (2, 3) and "scale" not in name.rpartition(".")[2]:
        integers = how.method == "compressed-tensors" and name.endswith("weight")
        if dtype in FP8 or (dtype == torch.int8 and integers):
            return name, _bytes(parts)
    if name.endswith("weight") and not dtype.is_floating_point:
        raise ValueError(f"{name} is {dtype}, in no layout that the config states")
    return None


class _Parts:
    """The tensors of one weight."""

    def __init__(self, name: str, left: dict[str, LazyTensor], how: Quantization) -> None:
        self.name, self.how, self._left = name, how, left

    def optional(self, *names: str) -> LazyTensor | None:
        return next((self._left.pop(name) for name in names if name in self._left), None)

    def take(self, *names: str) -> LazyTensor:
        if (tensor := self.optional(*names)) is None:
            raise ValueError(f"{self.name} is quantized, but {names[0]} is missing")
        return tensor

    def require(self, fits: bool) -> None:
        if not fits:
            raise ValueError(f"{self.name} does not fit its scales or zero points")

    def block(self, length: int, count: int, stated: Collection[int]) -> int:
        """The size of each of `count` blocks. Only a config can tell of a shorter last one."""
        sizes = {min(size, length) for size in stated if math.ceil(length / size) == count}
        self.require(len(sizes) == 1 or (not sizes and count > 0 and length % count == 0))
        return sizes.pop() if sizes else length // count

    def depth_block(self, depth: int, count: int) -> int:
        return self.block(depth, count, self.how.block_depths)


def _read(tensor: LazyTensor) -> Tensor:
    return tensor.read()  # type: ignore[return-value]


def _scales(tensor: LazyTensor) -> Tensor:
    scales = _read(tensor)
    if scales.dtype in EXPONENTS:
        return powers_of_two(scales)
    return scales.half() if scales.dtype in FP8 else scales


def _zero_points(points: Tensor, bits: int) -> Tensor | int:
    """Symmetric weights have the same one everywhere, which the kernels need not read."""
    middle = 2 ** (bits - 1)
    return middle if (points == middle).all() else points.contiguous()


def _code(bits: int) -> Code:
    return "int4" if bits <= 4 else "int8"


def _bytes(parts: _Parts) -> LazyTensor:
    """FP8 or int8, with a scale for the tensor, for each column, or for each block."""
    name, codes = parts.name, parts.take(parts.name)
    *experts, columns, depth = codes.shape
    # Despite its name, `scale_inv` multiplies too.
    names = f"{name}_scale", f"{name}_scale_inv", f"{name.removesuffix('weight')}scale_weight"
    scales = parts.take(*names) if parts.how.method else parts.optional(*names)
    if scales is None:  # the weights were merely cast
        scales = LazyTensor([], lambda: torch.tensor(1.0))
    zeros = parts.optional(f"{name}_zero_point") if codes.dtype == torch.int8 else None
    grid = list(scales.shape)
    if scales.numel() == 1:
        grid = [1] * codes.ndim
    elif scales.ndim == 4 and not experts and grid[1::2] == [1, 1]:  # ModelOpt's blocks
        grid = grid[::2]
    elif grid in (experts, [*experts, columns]):
        grid += [1] * (codes.ndim - len(grid))
    parts.require(len(grid) == codes.ndim and grid[:-2] in (experts, [1] * len(experts)))
    parts.require(zeros is None or (zeros.shape, zeros.dtype) == (scales.shape, torch.int8))
    height = parts.block(columns, grid[-2], parts.how.block_columns)
    block = parts.depth_block(depth, grid[-1])

    def by_column(values: Tensor) -> Tensor:
        rows = values.reshape(grid)[..., torch.arange(columns) // height, :]
        return rows.expand(*experts, -1, -1).contiguous()

    def read() -> Matrix:
        stored, by_block = _read(codes), by_column(_scales(scales))
        if stored.dtype == torch.int8:
            points = 128 if zeros is None else by_column(unsigned(_read(zeros)))
            return Quantized("int8", unsigned(stored), block, by_block, points)
        if stored.dtype == torch.float8_e4m3fn:
            return Quantized("fp8", stored.view(torch.uint8), block, by_block)
        say_widened(f"the weights in {stored.dtype}")
        return stored.float() * by_block.float().repeat_interleave(block, -1)[..., :depth]

    return LazyTensor(codes.shape, read)


def _packed_integers(parts: _Parts, name: str) -> LazyTensor:
    """compressed-tensors' words of consecutive depths. Zero points are packed along columns."""
    words, scales = parts.take(parts.name), parts.take(f"{name}_scale")
    zeros, groups = parts.optional(f"{name}_zero_point"), parts.optional(f"{name}_g_idx")
    shape = _read(parts.take(f"{name}_shape")).tolist()
    *columns, depth = shape
    fitting = [n for n in PACKED_BITS if words.shape == (*columns, math.ceil(depth * n / 32))]
    parts.require(len(fitting) == 1 and words.dtype == torch.int32)
    parts.require(scales.numel() == 1 or list(scales.shape[:-1]) == columns)
    bits, count = fitting[0], scales.shape[-1] if scales.ndim else 1
    block = parts.depth_block(depth, count)
    packed_zeros = (*columns[:-1], math.ceil(columns[-1] * bits / 32), count)
    parts.require(zeros is None or (zeros.shape, zeros.dtype) == (packed_zeros, torch.int32))

    def read() -> Matrix:
        points: Tensor | int = 2 ** (bits - 1)
        if zeros is not None:
            points = unpack(_read(zeros).mT, bits)[..., : columns[-1]].mT.contiguous()
        codes, order = _by_group(parts, unpack(_read(words), bits)[..., :depth], groups, block)
        by_block = _scales(scales).expand(*columns, count).contiguous()
        return Quantized(_code(bits), codes, block, by_block, points, order=order)

    return LazyTensor(shape, read)


def _by_group(
    parts: _Parts, codes: Tensor, groups: LazyTensor | None, block: int
) -> tuple[Tensor, Tensor | None]:
    """Activation order scatters each group over the depth. Sorted, each is a block again."""
    if groups is None:
        return codes, None
    group_of, in_blocks = _read(groups).long(), torch.arange(codes.shape[-1]) // block
    if torch.equal(group_of, in_blocks):
        return codes, None
    ascending, order = group_of.sort(stable=True)
    parts.require(torch.equal(ascending, in_blocks))
    return codes[..., order], order


def _awq(parts: _Parts, module: str) -> LazyTensor:
    """[depth, columns / 8] words, and zero points alike."""
    words, zeros, scales = (parts.take(module + end) for end in ("qweight", "qzeros", "scales"))
    parts.require(words.ndim == scales.ndim == 2 and words.dtype == zeros.dtype == torch.int32)
    depth, (count, columns) = len(words), scales.shape
    parts.require(words.shape[1] * 8 == columns and zeros.shape == (count, columns // 8))
    block = parts.depth_block(depth, count)

    def by_column(packed: LazyTensor) -> Tensor:
        fields = unpack(_read(packed), 4).T.unflatten(0, (-1, 8))
        return fields[:, AWQ_PLACES].flatten(0, 1).contiguous()

    def read() -> Matrix:
        by_block = _scales(scales).T.contiguous()
        return Quantized("int4", by_column(words), block, by_block, by_column(zeros))

    return LazyTensor([columns, depth], read)


def _gptq(parts: _Parts, module: str) -> LazyTensor:
    """Words of consecutive depths for each column. Zero points are packed along columns."""
    words, zeros, scales = (parts.take(module + end) for end in ("qweight", "qzeros", "scales"))
    groups = parts.optional(f"{module}g_idx")
    parts.require(words.ndim == scales.ndim == 2 and words.dtype == zeros.dtype == torch.int32)
    count, columns = scales.shape
    fitting = [n for n in PACKED_BITS if zeros.shape == (count, columns * n / 32)]  # layers differ
    parts.require(bool(fitting) and words.shape[1] == columns)
    bits = fitting[0]
    depth = len(words) * 32 // bits
    block = parts.depth_block(depth, count)
    # The exporter subtracts from whole words, so a zero point of 0 borrows from its neighbour.
    ones = sum(1 << shift for shift in range(0, 32, bits)) if parts.how.zeros_less_one else 0

    def read() -> Matrix:
        codes, order = _by_group(parts, unpack(_read(words).T, bits), groups, block)
        points = _zero_points(unpack(_read(zeros) + ones, bits).T, bits)
        by_block = _scales(scales).T.contiguous()
        return Quantized(_code(bits), codes, block, by_block, points, order=order)

    return LazyTensor([columns, depth], read)


def _fp4(parts: _Parts, name: str) -> LazyTensor:
    """MXFP4, or NVFP4, which has a second scale for the whole tensor."""
    pairs, scales = parts.take(parts.name), parts.take(f"{name}_scale")
    *columns, depth = *pairs.shape[:-1], pairs.shape[-1] * 2
    is_mx = scales.dtype in EXPONENTS
    parts.require(scales.shape == (*columns, depth / (32 if is_mx else 16)))
    if is_mx:
        return LazyTensor(
            [*columns, depth],
            lambda: Quantized("fp4", unpack(_read(pairs), 4), 32, _scales(scales)),
        )
    divides = parts.name != name  # compressed-tensors stores the inverse of ModelOpt's
    whole = parts.take(f"{name}_global_scale" if divides else f"{name}_scale_2")
    parts.require(whole.numel() == 1)

    def read() -> Matrix:
        factor = _read(whole).float().reshape(())
        by_column = (1 / factor if divides else factor).expand(*columns, 1).contiguous()
        codes = unpack(_read(pairs), 4)
        return Quantized("fp4", codes, depth, by_column, subscales=_scales(scales))

    return LazyTensor([*columns, depth], read)


def _gpt_oss(parts: _Parts, name: str) -> LazyTensor:
    """MXFP4 as [experts, columns, blocks, 16 bytes]. The network has depth before columns."""
    pairs, scales = parts.take(parts.name), parts.take(f"{name}_scales")
    parts.require(scales.ndim == 3 and pairs.shape == (*scales.shape, 16))
    experts, columns, count = scales.shape

    def read() -> Matrix:
        return Quantized("fp4", unpack(_read(pairs).flatten(2), 4), 32, _scales(scales))

    return LazyTensor([experts, count * 32, columns], read, transposed=True)
