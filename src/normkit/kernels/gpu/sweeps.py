"""The channelwise kernels that read the data. One source serves both layouts.

A program owns one set, a block of channels and one *part*: a run of steps, each a block of positions of one sample.
Its tile is channels × positions, and the layout only decides which of the two is adjacent in memory. `sizes` is
(samples in a set, sets, channels, positions, group size, parts, steps in a part).
"""

import triton
import triton.language as tl

from normkit.kernels.gpu.activation import activate
from normkit.kernels.gpu.memory import Block, Pointer, Size, load, load_wide, store
from normkit.kernels.gpu.pooling import group_statistics
from normkit.kernels.gpu.running import move_statistics


@triton.jit
def _place(sizes: tl.tuple, CHANNELS: tl.constexpr) -> tuple[Block, Block, Block]:
    """The program's set, part and channels. Neighbouring programs take neighbouring channels."""
    _, _, channels, _, _, parts, _ = sizes
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(channels, CHANNELS)
    return (
        program // tiles // parts,
        program // tiles % parts,
        (program % tiles * CHANNELS + tl.arange(0, CHANNELS))[:, None],
    )


@triton.jit
def _tile(
    mask: Pointer, sizes: tl.tuple, index: Block, part: Block, channel: Block, step: Size,
    INTERLEAVED: tl.constexpr, POSITIONS: tl.constexpr,
) -> tuple[Block, Block, Block]:  # fmt: skip
    """The offsets of one step's elements, which of them exist, and which of its positions are valid."""
    samples, _, channels, positions, _, _, steps = sizes
    number, blocks = part * steps + step, tl.cdiv(positions, POSITIONS)
    sample = index * samples + number // blocks
    position = (number % blocks * POSITIONS + tl.arange(0, POSITIONS))[None, :]
    exists = (position < positions) & (number // blocks < samples)
    valid = exists
    if mask is not None:
        valid = tl.load(mask + sample * positions + position, exists, other=0) != 0
    if INTERLEAVED:
        offsets = (sample * positions + position) * channels + channel
    else:
        offsets = (sample * channels + channel) * positions + position
    return offsets, exists & (channel < channels), valid


@triton.jit
def _cell(sizes: tl.tuple, index: Block, channel: Block) -> tuple[Block, Block, Block]:
    """Each channel's entry in a (sets, groups) table, whether it exists, and the table's size."""
    _, sets, channels, _, group_size, _, _ = sizes
    groups = channels // group_size
    return index * groups + channel // group_size, channel < channels, tl.cast(sets, tl.int64) * groups


@triton.jit
def _coefficients(
    statistics: Pointer, weight: Pointer, bias: Pointer, sizes: tl.tuple, index: Block, channel: Block,
    parameter_stride: Size, eps: float,
) -> tuple[Block, Block, Block, Block, Block]:  # fmt: skip
    """z = (x − centre)·scale + shift. Then what rounding the mean to the centre added, and 1/√(variance + eps)."""
    cell, exists, table = _cell(sizes, index, channel)
    _, mean, inverse_root = group_statistics(statistics, cell, exists, table, eps)
    scale = load(weight, index * parameter_stride + channel, exists, 1.0) * inverse_root
    centre = mean.to(tl.float32)
    rounding = (centre.to(tl.float64) - mean).to(tl.float32)
    return (
        centre,
        scale,
        load(bias, index * parameter_stride + channel, exists) + rounding * scale,
        rounding,
        inverse_root,
    )


@triton.jit
def _store_partial(
    partial: Pointer, sizes: tl.tuple, index: Block, part: Block, channel: Block, row: Size, values: Block
) -> None:
    _, sets, channels, _, _, parts, _ = sizes
    tl.store(partial + ((index + row * sets) * parts + part) * channels + channel, values, channel < channels)


@triton.jit
def moments(
    x: Pointer, mask: Pointer, partial: Pointer, sizes: tl.tuple,
    INTERLEAVED: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane runs Welford's recurrence on the distance from its own first value. Lanes merge once, in float64."""
    index, part, channel = _place(sizes, CHANNELS)
    count = tl.zeros((1, POSITIONS), tl.float32)
    pivot = tl.zeros((CHANNELS, POSITIONS), tl.float32)
    mean, squares = tl.zeros_like(pivot), tl.zeros_like(pivot)
    for step in range(sizes[6]):
        offsets, inside, valid = _tile(mask, sizes, index, part, channel, step, INTERLEAVED, POSITIONS)
        values = load(x, offsets, inside)
        pivot = tl.where(valid & (count == 0), values, pivot)
        count += tl.where(valid, 1.0, 0.0)
        deviation = tl.where(valid, values - pivot - mean, 0.0)
        share = deviation * (1 / tl.maximum(count, 1.0))
        mean += share
        squares += deviation * (deviation - share)

    # Each result is stored before it is used again: with the stores at the end, Triton 3.6 fails to compile this.
    counts, means = count.to(tl.float64), pivot.to(tl.float64) + mean.to(tl.float64)
    total = tl.sum(counts, 1, keep_dims=True)
    _store_partial(partial, sizes, index, part, channel, 0, tl.broadcast_to(total, (CHANNELS, 1)))
    pooled = tl.sum(counts * means, 1, keep_dims=True) / tl.maximum(total, 1.0)
    _store_partial(partial, sizes, index, part, channel, 1, pooled)
    spread = tl.sum(squares.to(tl.float64) + counts * (means - pooled) * (means - pooled), 1, keep_dims=True)
    _store_partial(partial, sizes, index, part, channel, 2, spread)


@triton.jit
def apply(
    x: Pointer, skip: Pointer, mask: Pointer, statistics: Pointer, weight: Pointer, bias: Pointer, y: Pointer,
    running_mean: Pointer, running_variance: Pointer, batches: Pointer, skipped: Pointer, momentum: Block,
    sizes: tl.tuple, parameter_stride: Size, eps: float, slope: float,
    ACT: tl.constexpr, INTERLEAVED: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    """The first program also updates the running statistics, which saves a launch."""
    if running_mean is not None:  # noqa: SIM102 (the first test is resolved at compile time)
        if tl.program_id(0) == 0:
            move_statistics(statistics, running_mean, running_variance, batches, skipped, momentum, sizes[1], sizes[2])
    index, part, channel = _place(sizes, CHANNELS)
    centre, scale, shift, _, _ = _coefficients(statistics, weight, bias, sizes, index, channel, parameter_stride, eps)
    for step in range(sizes[6]):
        offsets, inside, valid = _tile(mask, sizes, index, part, channel, step, INTERLEAVED, POSITIONS)
        z = (load(x, offsets, inside) - centre) * scale + shift + load(skip, offsets, inside)
        store(y, offsets, inside, tl.where(valid, activate(z, z, slope, ACT)[0], 0.0))


@triton.jit
def gradient_sums(
    x: Pointer, skip: Pointer, mask: Pointer, statistics: Pointer, weight: Pointer, bias: Pointer, dy: Pointer,
    partial: Pointer, sizes: tl.tuple, parameter_stride: Size, eps: float, slope: float,
    ACT: tl.constexpr, INTERLEAVED: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    """Σ dz and Σ dz·(x − mean)."""
    index, part, channel = _place(sizes, CHANNELS)
    centre, scale, shift, rounding, _ = _coefficients(
        statistics, weight, bias, sizes, index, channel, parameter_stride, eps
    )
    gradients, products = tl.zeros((CHANNELS, POSITIONS), tl.float32), tl.zeros((CHANNELS, POSITIONS), tl.float32)
    for step in range(sizes[6]):
        offsets, inside, valid = _tile(mask, sizes, index, part, channel, step, INTERLEAVED, POSITIONS)
        deviation = tl.where(valid, load(x, offsets, inside) - centre, 0.0)
        z = deviation * scale + shift + load(skip, offsets, inside)
        dz = tl.where(valid, activate(z, load(dy, offsets, inside), slope, ACT)[1], 0.0)
        gradients += dz
        products += dz * deviation
    gradient = tl.sum(gradients, 1, keep_dims=True).to(tl.float64)
    _store_partial(partial, sizes, index, part, channel, 0, gradient)
    _store_partial(partial, sizes, index, part, channel, 1, tl.sum(products, 1, keep_dims=True) + rounding * gradient)


@triton.jit
def input_gradient(
    x: Pointer, skip: Pointer, mask: Pointer, statistics: Pointer, weight: Pointer, bias: Pointer, dy: Pointer,
    slopes: Pointer, dx: Pointer, dskip: Pointer, sizes: tl.tuple, parameter_stride: Size, eps: float, slope: float,
    ACT: tl.constexpr, INTERLEAVED: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    """dx = dz·scale + (x − mean)·slope + offset. Without `slopes`, the statistics did not come from x."""
    index, part, channel = _place(sizes, CHANNELS)
    centre, scale, shift, rounding, unit = _coefficients(
        statistics, weight, bias, sizes, index, channel, parameter_stride, eps
    )
    cell, exists, table = _cell(sizes, index, channel)
    steepness = load_wide(slopes, cell, exists)
    offset = (load_wide(slopes, table + cell, exists) + rounding * steepness).to(tl.float32)
    # The slope as unit·rest, because for large x it is itself too small for float32.
    rest = (steepness * tl.where(unit == 0, 0.0, 1 / unit)).to(tl.float32)
    for step in range(sizes[6]):
        offsets, inside, valid = _tile(mask, sizes, index, part, channel, step, INTERLEAVED, POSITIONS)
        deviation = load(x, offsets, inside) - centre
        z = deviation * scale + shift + load(skip, offsets, inside)
        dz = activate(z, load(dy, offsets, inside), slope, ACT)[1]
        gradient = dz * scale
        if slopes is not None:
            gradient += deviation * unit * rest + offset
        store(dx, offsets, inside, tl.where(valid, gradient, 0.0))
        store(dskip, offsets, inside, tl.where(valid, dz, 0.0))
