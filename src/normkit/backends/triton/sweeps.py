"""The channelwise kernels that read the data. One source serves both layouts.

A *run* is all the vectors of one set that hold one channel or, channels-last, one vector of channels. It is split into
parts, and a program takes a few *strands*, each one part of one run. The lanes of a strand go through its vectors side
by side, so a thread keeps its channels throughout. `moments.py` describes the axes of a tile.

A plane need not begin on a vector's boundary: one of 7×7 seldom does. Sums then read the aligned vectors that cover it,
and leave out its neighbours' values. A vector is written by the plane that it begins in, with the next plane's
coefficients for the values beyond that one's end.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from normkit.backends.triton.epilogue import differentiated, finished
from normkit.backends.triton.memory import Block, Pointer, Size, inverse_root, load, store
from normkit.backends.triton.moments import absorbed, lane_sum, leave_moments, thread_sum
from normkit.backends.triton.pooling import for_each_set, group_statistics
from normkit.backends.triton.running import commit
from normkit.backends.triton.sizes import Divisor, divide


class Sizes(NamedTuple):
    sets: int
    channels: int
    groups: Divisor
    group_size: Divisor
    parts: Divisor


class Runs(NamedTuple):
    in_a_set: Divisor
    length: int  # in vectors
    span: int  # the vectors of one part
    samples: int  # in a set
    positions: int
    window: Divisor  # the vectors that cover a plane


class Strides(NamedTuple):
    """From one set's values to the next."""

    centre: int
    scale: int
    shift: int
    prelu: int
    dx_factor: int
    dx_offset: int


class Tile(NamedTuple):
    channels_last: tl.constexpr
    straddles: tl.constexpr  # a vector may hold values of two planes
    loads: tl.constexpr  # of each tensor, by each thread in each step
    strands: tl.constexpr
    lanes: tl.constexpr
    vector: tl.constexpr


@triton.jit
def _strands(INDEX: tl.constexpr, sizes: tl.tuple, runs: tl.tuple, number: Block, TILE: tl.tuple) -> tl.tuple:
    """For these strands of the program: the set, the run, the part, and whether the strand exists."""
    outer, run = divide(tl.program_id(0).to(INDEX) * TILE.strands + number, runs.in_a_set)
    index, part = divide(outer, sizes.parts)
    return index, run, part, index < sizes.sets


@triton.jit
def _place(INDEX: tl.constexpr, sizes: tl.tuple, runs: tl.tuple, TILE: tl.tuple) -> tl.tuple:
    """As `_strands`, with the axes of a tile. Then the vectors of the first step."""
    strand, lane = tl.arange(0, TILE.strands), tl.arange(0, TILE.lanes)
    if TILE.channels_last:
        strand, lane = strand[None, None, :, None], lane[None, :, None, None]
    else:
        strand, lane = strand[None, :, None, None], lane[None, None, :, None]
    index, run, part, exists = _strands(INDEX, sizes, runs, strand, TILE)
    vectors = part * runs.span + lane + tl.arange(0, TILE.loads)[:, None, None, None] * TILE.lanes
    return index, run, part, exists, vectors


@triton.jit
def _channels(run: Block, TILE: tl.tuple) -> Block:
    return run * TILE.vector + tl.arange(0, TILE.vector)[None, None, None, :] if TILE.channels_last else run


@triton.jit
def _as_rows(block: Block, TILE: tl.tuple) -> Block:
    """A row for each load. Memory is accessed in this shape: with four axes, each release of Triton would choose
    differently which of them to spread over the threads."""
    return block.reshape(TILE.loads * TILE.strands * TILE.lanes, block.shape[3])


@triton.jit
def _as_tile(rows: Block, TILE: tl.tuple) -> Block:
    if TILE.channels_last:
        tile = rows.reshape(TILE.loads, TILE.lanes, TILE.strands, rows.shape[1])
    else:
        tile = rows.reshape(TILE.loads, TILE.strands, TILE.lanes, rows.shape[1])
    return tile


@triton.jit
def _read(pointer: Pointer, access: tl.tuple, TILE: tl.tuple) -> Block:
    return _as_tile(load(pointer, access[0], access[1]), TILE)


@triton.jit
def _write(pointer: Pointer, access: tl.tuple, values: Block, TILE: tl.tuple) -> None:
    store(pointer, access[0], access[1], _as_rows(values, TILE))


@triton.jit
def _read_mask(mask: Pointer, offsets: Block, wanted: Block, others: Block, TILE: tl.tuple) -> Block:
    return tl.load(mask + offsets, _as_rows(wanted, TILE), others)


@triton.jit
def _step(
    mask: Pointer, sizes: tl.tuple, runs: tl.tuple, place: tl.tuple, start: Size, TILE: tl.tuple, WRITES: tl.constexpr
) -> tuple[tl.tuple, Block, Block, Block]:
    """The offsets to access with their mask, the values that count, the number of those in each load, and the values
    that lie in the next plane."""
    index, run, _, exists, vectors = place
    vectors += start
    inside, element = exists & (vectors < runs.length), tl.arange(0, TILE.vector)[None, :]
    valid, counts, is_next = inside, tl.where(inside, 1 if TILE.channels_last else TILE.vector, 0), inside
    if TILE.channels_last:
        position = index * runs.length + vectors
        number = position * runs.in_a_set.value + run
        if mask is not None:
            flags = _read_mask(mask, _as_rows(position, TILE), inside, 0, TILE)
    else:
        sample, vector = divide(vectors, runs.window)
        sample += index * runs.samples
        if TILE.straddles:
            plane = (sample * sizes.channels + run) * runs.positions
            number, first = (plane & -TILE.vector) // TILE.vector + vector, vector * TILE.vector
            first -= plane & (TILE.vector - 1)
            inside &= (first < runs.positions) & (first >= 0 if WRITES else True)
            begin = tl.where(inside, tl.maximum(-first, 0), 0).to(tl.int32)
            end = tl.where(inside, tl.minimum(runs.positions - first, TILE.vector), 0).to(tl.int32)
            # As bits, which cost one test for each value.
            valid, counts = ((1 << end) - (1 << begin)) & (1 << element[None, None, :, :]) != 0, end - begin
            is_next = ~valid
            if mask is not None:
                offsets = _as_rows(sample * runs.positions + first, TILE) + element
                flags = _read_mask(mask, offsets, valid, 0, TILE)
                if WRITES:  # the next plane is of the same sample, unless this is its last
                    back = tl.where(run + 1 < sizes.channels, runs.positions, 0) + 0 * sample
                    flags = _read_mask(mask, offsets - _as_rows(back, TILE), inside & is_next, flags, TILE)
        else:
            number = (sample * sizes.channels + run) * runs.window.value + vector
            if mask is not None:
                offsets = _as_rows(sample * runs.window.value + vector, TILE) * TILE.vector + element
                flags = _read_mask(mask, offsets, inside, 0, TILE)
    if mask is not None:
        valid = _as_tile(flags, TILE) != 0
    return (_as_rows(number, TILE) * TILE.vector + element, _as_rows(inside, TILE)), valid, counts, is_next


@triton.jit
def _coefficients(
    at: tl.tuple, strides: tl.tuple, sizes: tl.tuple, reals: tl.tuple, index: Block, channel: Block, exists: Block
) -> tl.tuple:
    """centre, gain, offset and negative slope, for z = (x − centre)·gain + offset. Then centre − mean.

    Then three for how x acts through its moments: dx gains (x − centre)·unit·rest + dx_offset. The factor is in two
    pieces, because for large x it is itself too small for float32.
    """
    eps, slope = reals
    if at.mean is not None:
        mean, unit = load(at.mean, channel, exists), inverse_root(load(at.variance, channel, exists), eps)
    elif at.statistics is not None:
        _, mean, unit = group_statistics(at.statistics, sizes, index, channel, exists, eps)
    else:
        mean = for_each_set(at.centre, strides.centre, index, channel, exists)
        unit = tl.full(mean.shape, 1.0, tl.float32)
    centre = mean.to(tl.float32)
    rounding = (centre - mean).to(tl.float32) if mean.dtype == tl.float64 else tl.zeros_like(centre)
    scale = for_each_set(at.scale, strides.scale, index, channel, exists, 1.0).to(tl.float32)
    shift = for_each_set(at.shift, strides.shift, index, channel, exists).to(tl.float32)
    gain = load(at.weight, channel, exists, 1.0) * scale * unit
    offset = load(at.bias, channel, exists) * scale + shift + rounding * gain
    if at.prelu is None:
        slope = tl.full(centre.shape, slope, tl.float32)
    else:
        slope = for_each_set(at.prelu, strides.prelu, index, channel, exists).to(tl.float32)
    coefficients = centre, gain, offset, slope, rounding
    if at.dx_factor is not None:
        group = divide(channel, sizes.group_size)[0]
        factor = for_each_set(at.dx_factor, strides.dx_factor, index, group, exists)
        dx_offset = for_each_set(at.dx_offset, strides.dx_offset, index, group, exists) + rounding * factor
        rest = factor * tl.where(unit == 0, 0.0, 1 / unit)
        coefficients += unit, rest.to(tl.float32), dx_offset.to(tl.float32)  # type: ignore[assignment]
    return coefficients


@triton.jit
def _own(
    at: tl.tuple, INDEX: tl.constexpr, strides: tl.tuple, sizes: tl.tuple, runs: tl.tuple, reals: tl.tuple,
    place: tl.tuple, TILE: tl.tuple,
) -> tl.tuple:  # fmt: skip
    """The coefficients of each strand. Channels-last, each thread finds those of one channel, and they share them."""
    CHANNELS: tl.constexpr = TILE.strands * TILE.vector
    if TILE.channels_last and TILE.lanes > TILE.vector:
        thread = tl.arange(0, TILE.strands * TILE.lanes) % CHANNELS
        index, run, _, exists = _strands(INDEX, sizes, runs, thread // TILE.vector, TILE)
        found = _coefficients(at, strides, sizes, reals, index, run * TILE.vector + thread % TILE.vector, exists)
        own = ()
        for which in tl.static_range(len(found)):
            shared = tl.gather(found[which], tl.arange(0, CHANNELS), 0)
            own += (shared.reshape(1, 1, TILE.strands, TILE.vector),)  # type: ignore[assignment]
    else:
        own = _coefficients(at, strides, sizes, reals, place[0], _channels(place[1], TILE), place[3])
    return own


@triton.jit
def _own_and_next(
    at: tl.tuple, INDEX: tl.constexpr, strides: tl.tuple, sizes: tl.tuple, runs: tl.tuple, reals: tl.tuple,
    place: tl.tuple, TILE: tl.tuple,
) -> tuple[tl.tuple, tl.tuple]:  # fmt: skip
    """Also those of the plane that follows in memory."""
    index, channel, _, exists, _ = place
    own = _own(at, INDEX, strides, sizes, runs, reals, place, TILE)
    following = own
    if TILE.straddles:
        is_last = channel + 1 == sizes.channels
        index, channel = tl.minimum(index + is_last, sizes.sets - 1), tl.where(is_last, 0, channel + 1)
        following = _coefficients(at, strides, sizes, reals, index, channel, exists)
    return own, following


@triton.jit
def _for_each_value(own: tl.tuple, following: tl.tuple, is_next: Block, TILE: tl.tuple) -> tl.tuple:
    if TILE.straddles:
        chosen = ()
        for which in tl.static_range(len(own)):
            chosen += (tl.where(is_next, following[which], own[which]),)  # type: ignore[assignment]
    else:
        chosen = own
    return chosen


@triton.jit
def _entry(sizes: tl.tuple, place: tl.tuple, TILE: tl.tuple) -> tuple[Block, Size]:
    """Each channel's place in a row of `partial`, and the length of such a row."""
    index, run, part, _, _ = place
    plane = index * sizes.channels + _channels(run, TILE)
    return plane * sizes.parts.value + part, sizes.sets * sizes.channels * sizes.parts.value


@triton.jit
def _zeros(TILE: tl.tuple, WIDTH: tl.constexpr) -> Block:
    """One for each thread or, channels-last, `WIDTH` of them."""
    if TILE.channels_last:
        zeros = tl.zeros((1, TILE.lanes, TILE.strands, WIDTH), tl.float32)
    else:
        zeros = tl.zeros((1, TILE.strands, TILE.lanes, 1), tl.float32)
    return zeros


@triton.jit
def moments(at: tl.tuple, INDEX: tl.constexpr, sizes: tl.tuple, runs: tl.tuple, TILE: tl.tuple) -> None:
    place, zeros = _place(INDEX, sizes, runs, TILE), _zeros(TILE, TILE.vector)
    found = _zeros(TILE, 1), zeros, zeros, zeros
    for start in range(0, runs.span, TILE.loads * TILE.lanes):
        access, valid, counts, _ = _step(at.mask, sizes, runs, place, start, TILE, False)
        if at.mask is not None:
            counts, pivots = tl.sum(valid.to(tl.int32), 3, keep_dims=True), valid
        elif TILE.channels_last:
            pivots = valid & (tl.arange(0, TILE.loads) == 0)[:, None, None, None]
        else:  # a plane is no shorter than a vector, so it holds one end of each that it touches
            element = tl.arange(0, TILE.vector)[None, None, None, :]
            pivots = valid & ((element == 0) | (element == (TILE.vector - 1 if TILE.straddles else 0)))
        found = absorbed(found, _read(at.x, access, TILE), valid, counts, pivots, TILE.channels_last)
    entry, table = _entry(sizes, place, TILE)
    leave_moments(at.partial, entry, place[3], table, found, TILE.channels_last)


@triton.jit
def apply(
    at: tl.tuple, INDEX: tl.constexpr, strides: tl.tuple, sizes: tl.tuple, runs: tl.tuple, reals: tl.tuple,
    TILE: tl.tuple, ACT: tl.constexpr,
) -> None:  # fmt: skip
    """The first program also commits the running statistics, which saves a launch."""
    if at.proposed is not None:  # noqa: SIM102 (the first test is resolved at compile time)
        if tl.program_id(0) == 0:
            commit(at, INDEX, sizes.channels)
    place = _place(INDEX, sizes, runs, TILE)
    own, following = _own_and_next(at, INDEX, strides, sizes, runs, reals, place, TILE)
    for start in range(0, runs.span, TILE.loads * TILE.lanes):
        access, valid, _, is_next = _step(at.mask, sizes, runs, place, start, TILE, True)
        centre, gain, offset, slope, _ = _for_each_value(own, following, is_next, TILE)
        z = (_read(at.x, access, TILE) - centre) * gain + offset
        if at.skip is not None:
            z += _read(at.skip, access, TILE)
        y = finished(z, z, slope, ACT, None)
        _write(at.y, access, y if at.mask is None else tl.where(valid, y, 0.0), TILE)


@triton.jit
def _gradients(
    at: tl.tuple, access: tl.tuple, coefficients: tl.tuple, TILE: tl.tuple, ACT: tl.constexpr, X_IS_OUTPUT: tl.constexpr
) -> tuple[Block, Block, Block]:
    """x − centre, and the gradients of z and of the negative slope."""
    x = _read(at.x, access, TILE)
    deviation = x - coefficients[0]
    z = x if X_IS_OUTPUT else deviation * coefficients[1] + coefficients[2]
    if at.skip is not None and not X_IS_OUTPUT:
        z += _read(at.skip, access, TILE)
    dz, _, dprelu = differentiated(z, z, _read(at.dy, access, TILE), coefficients[3], ACT, None)
    return deviation, dz, dprelu


@triton.jit
def gradient_sums(
    at: tl.tuple, INDEX: tl.constexpr, strides: tl.tuple, sizes: tl.tuple, runs: tl.tuple, reals: tl.tuple,
    TILE: tl.tuple, ACT: tl.constexpr, X_IS_OUTPUT: tl.constexpr,
) -> None:  # fmt: skip
    """Σ dz, Σ dz·(x − mean) and, if it is wanted, the PReLU's gradient."""
    place, gradients = _place(INDEX, sizes, runs, TILE), _zeros(TILE, TILE.vector)
    coefficients = _own(at, INDEX, strides, sizes, runs, reals, place, TILE)
    products, slopes = gradients, gradients
    for start in range(0, runs.span, TILE.loads * TILE.lanes):
        access, valid, _, _ = _step(at.mask, sizes, runs, place, start, TILE, False)
        deviation, dz, dprelu = _gradients(at, access, coefficients, TILE, ACT, X_IS_OUTPUT)
        gradients += thread_sum(dz, valid, TILE.channels_last)
        products += thread_sum(dz * deviation, valid, TILE.channels_last)
        if at.dprelu is not None:
            slopes += thread_sum(dprelu, valid, TILE.channels_last)
    entry, table = _entry(sizes, place, TILE)
    tl.store(at.partial + entry, lane_sum(gradients, TILE.channels_last), place[3])
    products += coefficients[4] * gradients
    tl.store(at.partial + table + entry, lane_sum(products, TILE.channels_last), place[3])
    if at.dprelu is not None:
        tl.store(at.partial + 2 * table + entry, lane_sum(slopes, TILE.channels_last), place[3])


@triton.jit
def input_gradient(
    at: tl.tuple, INDEX: tl.constexpr, strides: tl.tuple, sizes: tl.tuple, runs: tl.tuple, reals: tl.tuple,
    TILE: tl.tuple, ACT: tl.constexpr, X_IS_OUTPUT: tl.constexpr,
) -> None:  # fmt: skip
    """dx = dz·gain + (x − mean)·dx_factor + dx_offset. Without the last two, the statistics did not come from x."""
    place = _place(INDEX, sizes, runs, TILE)
    own, following = _own_and_next(at, INDEX, strides, sizes, runs, reals, place, TILE)
    for start in range(0, runs.span, TILE.loads * TILE.lanes):
        access, valid, _, is_next = _step(at.mask, sizes, runs, place, start, TILE, True)
        coefficients = _for_each_value(own, following, is_next, TILE)
        deviation, dz, _ = _gradients(at, access, coefficients, TILE, ACT, X_IS_OUTPUT)
        dx = dz * coefficients[1]
        if at.dx_factor is not None:
            dx += deviation * coefficients[5] * coefficients[6] + coefficients[7]
        if at.mask is not None:
            dx, dz = tl.where(valid, dx, 0.0), tl.where(valid, dz, 0.0)
        _write(at.dx, access, dx, TILE)
        _write(at.dskip, access, dz, TILE)
