"""The channelwise kernels that read the data. One source serves both layouts.

A program owns one set, a block of channels and one *part*: a run of steps, each a block of positions of one sample.
Its tile is channels × positions, and the layout only decides which of the two is adjacent in memory. `sizes` is
(samples in a set, sets, channels, positions, group size, parts, steps in a part). `at` holds the operands' pointers,
and `terms` the offsets of those with values for each set.
"""

import triton
import triton.language as tl

from normkit.kernels.gpu.epilogue import differentiated, finished
from normkit.kernels.gpu.memory import Block, Pointer, Size, load, store
from normkit.kernels.gpu.operands import load_row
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
    CHANNELS_LAST: tl.constexpr, POSITIONS: tl.constexpr,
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
    if CHANNELS_LAST:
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
    at: tl.tuple, terms: tl.tuple, sizes: tl.tuple, index: Block, channel: Block, eps: float, negative_slope: float
) -> tuple[Block, Block, Block, Block, Block, Block]:
    """z = (x − centre)·gain + offset. Then centre − mean, 1/√(variance + eps) or else 1, and the negative slope."""
    cell, exists, table = _cell(sizes, index, channel)
    if at.statistics is None:
        mean, unit = load_row(at.centre, terms.centre, index, channel, exists), 1.0
    else:
        _, mean, unit = group_statistics(at.statistics, cell, exists, table, eps)
    scale = load_row(at.scale, terms.scale, index, channel, exists, 1.0).to(tl.float32)
    gain, centre = load(at.weight, channel, exists, 1.0) * scale * unit, mean.to(tl.float32)
    rounding = (centre.to(tl.float64) - mean).to(tl.float32)
    shift = load_row(at.shift, terms.shift, index, channel, exists).to(tl.float32)
    offset = load(at.bias, channel, exists) * scale + shift
    if at.prelu is None:
        slope = negative_slope
    else:
        slope = load_row(at.prelu, terms.prelu, index, channel, exists).to(tl.float32)
    return centre, gain, offset + rounding * gain, rounding, unit, slope


@triton.jit
def _store_partial(
    partial: Pointer, sizes: tl.tuple, index: Block, part: Block, channel: Block, row: Size, values: Block
) -> None:
    _, sets, channels, _, _, parts, _ = sizes
    tl.store(partial + ((index + row * sets) * parts + part) * channels + channel, values, channel < channels)


@triton.jit
def moments(
    x: Pointer, mask: Pointer, partial: Pointer, sizes: tl.tuple,
    CHANNELS_LAST: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane runs Welford's recurrence on the distance from its own first value. Lanes merge once, in float64."""
    index, part, channel = _place(sizes, CHANNELS)
    count = tl.zeros((1, POSITIONS), tl.float32)
    pivot = tl.zeros((CHANNELS, POSITIONS), tl.float32)
    mean, squares = tl.zeros_like(pivot), tl.zeros_like(pivot)
    for step in range(sizes[6]):
        offsets, inside, valid = _tile(mask, sizes, index, part, channel, step, CHANNELS_LAST, POSITIONS)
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
    at: tl.tuple, momentum: Block, terms: tl.tuple, sizes: tl.tuple, eps: float, negative_slope: float,
    ACT: tl.constexpr, CHANNELS_LAST: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    """The first program also updates the running statistics, which saves a launch."""
    if at.running_mean is not None:  # noqa: SIM102 (the first test is resolved at compile time)
        if tl.program_id(0) == 0:
            buffers = at.running_mean, at.running_var, at.num_batches_tracked, at.skipped_updates
            move_statistics(at.statistics, buffers[0], buffers[1], buffers[2], buffers[3], momentum, sizes[1], sizes[2])
    index, part, channel = _place(sizes, CHANNELS)
    centre, gain, offset, _, _, slope = _coefficients(at, terms, sizes, index, channel, eps, negative_slope)
    for step in range(sizes[6]):
        offsets, inside, valid = _tile(at.mask, sizes, index, part, channel, step, CHANNELS_LAST, POSITIONS)
        z = (load(at.x, offsets, inside) - centre) * gain + offset + load(at.skip, offsets, inside)
        store(at.y, offsets, inside, tl.where(valid, finished(z, z, slope, ACT, None), 0.0))


@triton.jit
def _gradients(
    at: tl.tuple, offsets: Block, inside: Block, valid: Block, coefficients: tl.tuple,
    ACT: tl.constexpr, X_IS_OUTPUT: tl.constexpr,
) -> tuple[Block, Block, Block]:  # fmt: skip
    """x − centre, and the gradients of z and of the negative slope. All are zero outside the mask."""
    centre, gain, offset, _, _, slope = coefficients
    x = load(at.x, offsets, inside)
    deviation = tl.where(valid, x - centre, 0.0)
    z = x if X_IS_OUTPUT else deviation * gain + offset + load(at.skip, offsets, inside)
    dz, _, dprelu = differentiated(z, z, load(at.dy, offsets, inside), slope, ACT, None)
    return deviation, tl.where(valid, dz, 0.0), tl.where(valid, dprelu, 0.0)


@triton.jit
def gradient_sums(
    at: tl.tuple, partial: Pointer, terms: tl.tuple, sizes: tl.tuple, eps: float, negative_slope: float,
    ACT: tl.constexpr, X_IS_OUTPUT: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    """Σ dz, Σ dz·(x − mean) and, if it is wanted, the PReLU's gradient."""
    index, part, channel = _place(sizes, CHANNELS)
    coefficients = _coefficients(at, terms, sizes, index, channel, eps, negative_slope)
    gradients = tl.zeros((CHANNELS, POSITIONS), tl.float32)
    products, slopes = tl.zeros_like(gradients), tl.zeros_like(gradients)
    for step in range(sizes[6]):
        offsets, inside, valid = _tile(at.mask, sizes, index, part, channel, step, CHANNELS_LAST, POSITIONS)
        deviation, dz, dprelu = _gradients(at, offsets, inside, valid, coefficients, ACT, X_IS_OUTPUT)
        gradients += dz
        products += dz * deviation
        slopes += dprelu
    gradient = tl.sum(gradients, 1, keep_dims=True).to(tl.float64)
    _store_partial(partial, sizes, index, part, channel, 0, gradient)
    product = tl.sum(products, 1, keep_dims=True) + coefficients[3] * gradient
    _store_partial(partial, sizes, index, part, channel, 1, product)
    if at.dprelu is not None:
        _store_partial(partial, sizes, index, part, channel, 2, tl.sum(slopes, 1, keep_dims=True).to(tl.float64))


@triton.jit
def input_gradient(
    at: tl.tuple, terms: tl.tuple, sizes: tl.tuple, eps: float, negative_slope: float,
    ACT: tl.constexpr, X_IS_OUTPUT: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    """dx = dz·gain + (x − mean)·dx_factor + dx_offset. Without the last two, the statistics did not come from x."""
    index, part, channel = _place(sizes, CHANNELS)
    coefficients = _coefficients(at, terms, sizes, index, channel, eps, negative_slope)
    gain, rounding, unit = coefficients[1], coefficients[3], coefficients[4]
    group, exists = channel // sizes[4], channel < sizes[2]
    factor = load_row(at.dx_factor, terms.dx_factor, index, group, exists)
    offset = (load_row(at.dx_offset, terms.dx_offset, index, group, exists) + rounding * factor).to(tl.float32)
    # The factor as unit·rest, because for large x it is itself too small for float32.
    rest = (factor * tl.where(unit == 0, 0.0, 1 / unit)).to(tl.float32)
    for step in range(sizes[6]):
        offsets, inside, valid = _tile(at.mask, sizes, index, part, channel, step, CHANNELS_LAST, POSITIONS)
        deviation, dz, _ = _gradients(at, offsets, inside, valid, coefficients, ACT, X_IS_OUTPUT)
        gradient = dz * gain
        if at.dx_factor is not None:
            gradient += deviation * unit * rest + offset
        store(at.dx, offsets, inside, tl.where(valid, gradient, 0.0))
        store(at.dskip, offsets, inside, dz)
