"""The kernels of a convolution. An image is [height, width, channels], in float32 or float16."""

import numpy as np

from latentgate_models.ops.cpu.conv.transforms import (
    MINUS_ONE,
    POINTS,
    TILE,
    read,
    transform_filter,
    transform_input,
    transform_output,
    write,
)
from latentgate_models.ops.cpu.tile import PANEL, times_panel
from latentgate_models.ops.cpu.vector import LANES, Array, exp, fma, helper, splat, total

PLAIN, GROUP_NORM, PIXEL_NORM = range(3)  # what is done to the input. SiLU follows either norm


def moments(y: int, _: int, x: Array, sums: Array) -> None:
    """sums[y] = each channel's sum and sum of squares along a row, about the image's first pixel.

    About zero, a large mean would cancel the variance away.
    """
    origin, firsts, seconds = x[0, 0], sums[y, 0], sums[y, 1]
    for column in range(x.shape[1]):
        pixel = x[y, column]
        for i in range(0, len(pixel), LANES):
            centred = read(pixel, i) - read(origin, i)
            write(firsts, i, read(firsts, i) + centred)
            write(seconds, i, fma(centred, centred, read(seconds, i)))


def pack_filters(panel: int, thread: int, taps: Array, halves: Array, filters: Array) -> None:
    """G g Gᵀ, from [inputs, 3, 3, outputs] to [POINTS, POINTS, panels, inputs, PANEL]."""
    half, columns = halves[thread], slice(panel * PANEL, (panel + 1) * PANEL)
    for channel in range(len(taps)):
        for j in range(3):
            transform_filter(taps[channel, :, j, columns], half[:, j])
        for i in range(POINTS):
            transform_filter(half[i], filters[i, :, panel, channel])


def convolve(
    task: int,
    thread: int,
    x: Array,
    norm: int,
    affine: Array,  # [(gain, shift), inputs]
    upsample: int,
    filters: Array,
    bias: Array,
    out: Array,
    add: int,
    pixels: Array,  # [threads, a block's height + 2, its width + 2, inputs]
    halves: Array,  # [threads, POINTS, a block's width + 2, inputs or outputs]
    operands: Array,  # [threads, POINTS, POINTS, tiles, inputs]
    products: Array,  # [threads, POINTS, POINTS, tiles, outputs], zeros at first
) -> None:
    """A task is one block of tiles, from its input's norm to its output's sum."""
    height, width = pixels.shape[1] - 2, pixels.shape[2] - 2
    row, column = divmod(task, -(-out.shape[1] // width))
    top, left = row * height, column * width
    block = out[top : top + height, left : left + width]
    down, across = -(-block.shape[0] // TILE), -(-block.shape[1] // TILE)
    patch, half = pixels[thread, :, : across * TILE + 2], halves[thread, :, :, : x.shape[2]]
    inputs, outputs = operands[thread, :, :, : down * across], products[thread]
    for y in range(down * TILE + 2):
        _gather(x, top + y - 1, left - 1, upsample, norm, affine, patch[y])
        if y > TILE and y % TILE == 1:
            _to_points(patch[y - 5 : y + 1], half, inputs[:, :, (y // TILE - 1) * across :])
    for point in range(POINTS * POINTS):
        i, j = divmod(point, POINTS)
        if not (upsample and (i == MINUS_ONE or j == MINUS_ONE)):
            _multiply(inputs[i, j], filters[i, j], outputs[i, j])
    for tile in range(down * across):
        y, at = tile // across * TILE, tile % across * TILE
        target = block[y : y + TILE, at : at + TILE]
        _from_points(outputs[:, :, tile], halves[thread, :, :, : len(bias)], bias, target, add)


@helper
def _gather(
    x: Array, y: int, left: int, upsample: int, norm: int, affine: Array, line: Array
) -> None:
    """One line of the input as the filter meets it: normalized, upsampled, and zero outside."""
    gains, shifts, channels = affine[0], affine[1], x.shape[2]
    for column in range(len(line)):
        row, at, target = y >> upsample, (left + column) >> upsample, line[column]
        if not (0 <= row < x.shape[0] and 0 <= at < x.shape[1]):
            for i in range(0, channels, LANES):
                write(target, i, splat(0))
        elif norm == PLAIN:
            for i in range(0, channels, LANES):
                write(target, i, read(x[row, at], i))
        else:
            pixel = x[row, at]
            factor = 1 / _length(pixel) if norm == PIXEL_NORM else 1
            for i in range(0, channels, LANES):
                value = fma(read(pixel, i) * factor, read(gains, i), read(shifts, i))
                write(target, i, value / (1 + exp(0 - value)))


@helper
def _length(pixel: Array) -> float:
    squares = splat(0)
    for i in range(0, len(pixel), LANES):
        squares = fma(read(pixel, i), read(pixel, i), squares)
    return max(np.sqrt(total(squares)), 1e-12)


@helper
def _to_points(lines: Array, half: Array, inputs: Array) -> None:
    """Bᵀ d B for a row of tiles. Neighbours share two columns of Bᵀ d."""
    for column in range(lines.shape[1]):
        transform_input(lines[:, column], half[:, column])
        if column > TILE and column % TILE == 1:
            for i in range(POINTS):
                transform_input(half[i, column - 5 : column + 1], inputs[i, :, column // TILE - 1])


@helper
def _multiply(rows: Array, panels: Array, out: Array) -> None:
    for index in range(len(panels)):
        ahead = np.intp(panels[index].ctypes.data) + panels.strides[0]
        times_panel(rows, panels[index], out[:, index * PANEL :], False, ahead, None, None)


@helper
def _from_points(products: Array, half: Array, bias: Array, target: Array, add: int) -> None:
    """target = Aᵀ products A + bias, as far as the image reaches."""
    for i in range(POINTS):
        transform_output(products[i], half[i])
    for column in range(target.shape[1]):
        sums = half[:, column]
        transform_output(sums, sums)
        for y in range(len(target)):
            pixel, change = target[y, column], sums[y]
            for i in range(0, len(bias), LANES):
                value = read(change, i) + read(bias, i)
                write(pixel, i, read(pixel, i) + value if add else value)
