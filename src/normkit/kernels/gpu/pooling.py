"""The channelwise kernels that work on tables and not on the data. They compute in float64.

`statistics` is (3, sets, groups): count, mean and biased variance. `partial` is (3 or 2, sets, parts, channels).
"""

import triton
import triton.language as tl

from normkit.kernels.gpu.memory import Block, Pointer, Size, inverse_root, load, load_wide, store
from normkit.kernels.gpu.operands import load_row


@triton.jit
def group_statistics(
    statistics: Pointer, cell: Block, inside: Block, table: Size, eps: float
) -> tuple[Block, Block, Block]:
    """Count, mean and 1/√(variance + eps), which is 0 for a lone element so that its gradient is exactly zero.

    The root is taken in float32: in float64 it made the kernels that stream the data spill registers.
    """
    count, variance = load(statistics, cell, inside), load(statistics, table + (table + cell), inside)
    return count, load_wide(statistics, table + cell, inside), tl.where(count > 1, inverse_root(variance, eps), 0.0)


@triton.jit
def _cells(program: Block, sets: Size, groups: Size, CELLS: tl.constexpr) -> tuple[Block, Block]:
    cell = program * CELLS + tl.arange(0, CELLS)
    return cell, cell < sets * groups


@triton.jit
def _entries(
    cell: Block, exists: Block, start: Size, groups: Size, group_size: Size, parts: Size, ENTRIES: tl.constexpr
) -> tuple[Block, Block, Block]:
    """Some of the partial results of each (set, group): their offsets, channels, and which of them exist."""
    entry = (start + tl.arange(0, ENTRIES))[None, :]
    channel = (cell % groups)[:, None] * group_size + entry % group_size
    offsets = ((cell // groups)[:, None] * parts + entry // group_size) * groups * group_size + channel
    return offsets, channel, exists[:, None] & (entry < parts * group_size)


@triton.jit
def merge_moments(
    partial: Pointer, statistics: Pointer, sets: Size, groups: Size, group_size: Size, parts: Size,
    CELLS: tl.constexpr, ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    cell, exists = _cells(tl.program_id(0).to(tl.int64), sets, groups, CELLS)
    table = tl.cast(sets, tl.int64) * parts * groups * group_size
    counts = tl.zeros((CELLS, ENTRIES), tl.float64)
    totals, squares = tl.zeros_like(counts), tl.zeros_like(counts)
    for start in range(0, parts * group_size, ENTRIES):
        offsets, _, inside = _entries(cell, exists, start, groups, group_size, parts, ENTRIES)
        added = load_wide(partial, offsets, inside)
        counts += added
        totals += added * load_wide(partial, table + offsets, inside)
    count = tl.sum(counts, 1)
    mean = tl.sum(totals, 1) / tl.maximum(count, 1.0)
    for start in range(0, parts * group_size, ENTRIES):
        offsets, _, inside = _entries(cell, exists, start, groups, group_size, parts, ENTRIES)
        difference = load_wide(partial, table + offsets, inside) - mean[:, None]
        between = load_wide(partial, offsets, inside) * difference * difference
        squares += load_wide(partial, 2 * table + offsets, inside) + between
    tl.store(statistics + cell, count, exists)
    tl.store(statistics + sets * groups + cell, mean, exists)
    tl.store(statistics + sets * groups + sets * groups + cell, tl.sum(squares, 1) / tl.maximum(count, 1.0), exists)


@triton.jit
def adopt_moments(
    mean: Pointer, variance: Pointer, statistics: Pointer, cells: Size, channels: Size, CELLS: tl.constexpr
) -> None:
    """Use the given mean and variance, which count as infinitely many values."""
    cell, exists = _cells(tl.program_id(0).to(tl.int64), cells, 1, CELLS)
    tl.store(statistics + cell, tl.full((CELLS,), float("inf"), tl.float64), exists)
    tl.store(statistics + cells + cell, load_wide(mean, cell % channels, exists), exists)
    tl.store(statistics + cells + cells + cell, load_wide(variance, cell % channels, exists), exists)


@triton.jit
def _scales(at: tl.tuple, terms: tl.tuple, index: Block, channel: Block, inside: Block) -> Block:
    return load_row(at.scale, terms.scale, index, channel + 0 * index, inside, 1.0)


@triton.jit
def _dx_terms(
    program: Block, at: tl.tuple, terms: tl.tuple, partial: Pointer,
    sets: Size, groups: Size, group_size: Size, parts: Size, eps: float, CELLS: tl.constexpr, ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    cell, exists = _cells(program, sets, groups, CELLS)
    table = tl.cast(sets, tl.int64) * parts * groups * group_size
    gradients, products = tl.zeros((CELLS, ENTRIES), tl.float64), tl.zeros((CELLS, ENTRIES), tl.float64)
    for start in range(0, parts * group_size, ENTRIES):
        offsets, channel, inside = _entries(cell, exists, start, groups, group_size, parts, ENTRIES)
        weights = load_wide(at.weight, channel, inside, 1.0)
        weights *= _scales(at, terms, (cell // groups)[:, None], channel, inside)
        gradients += weights * load_wide(partial, offsets, inside)
        products += weights * load_wide(partial, table + offsets, inside)
    count, _, unit = group_statistics(at.statistics, cell, exists, sets * groups, eps)
    share = unit / tl.maximum(count, 1.0)
    tl.store(at.dx_factor + cell, -tl.sum(products, 1) * unit * unit * share, exists)
    tl.store(at.dx_offset + cell, -tl.sum(gradients, 1) * share, exists)


@triton.jit
def _parameter_gradients(
    program: Block, at: tl.tuple, terms: tl.tuple, partial: Pointer,
    sets: Size, groups: Size, group_size: Size, parts: Size, eps: float, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    channels = groups * group_size
    channel, exists = _cells(program, channels, 1, CHANNELS)
    table = tl.cast(sets, tl.int64) * parts * channels
    gradients, products = tl.zeros((ROWS, CHANNELS), tl.float64), tl.zeros((ROWS, CHANNELS), tl.float64)
    for start in range(0, sets * parts, ROWS):
        row = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        offsets, inside = row * channels + channel[None, :], (row < sets * parts) & exists[None, :]
        cell = row // parts * groups + channel[None, :] // group_size
        _, _, unit = group_statistics(at.statistics, cell, inside, sets * groups, eps)
        scale = _scales(at, terms, row // parts, channel[None, :], inside)
        gradients += load_wide(partial, offsets, inside) * scale
        products += load_wide(partial, table + offsets, inside) * unit * scale
    store(at.dweight, channel, exists, tl.sum(products, 0))
    store(at.dbias, channel, exists, tl.sum(gradients, 0))


@triton.jit
def differentiate_pooling(
    at: tl.tuple, terms: tl.tuple, partial: Pointer, sets: Size, groups: Size, group_size: Size, parts: Size,
    eps: float, CELLS: tl.constexpr, ENTRIES: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """From Σ dz and Σ dz·(x − mean). The first programs find how x acts through its group's mean and variance, as the
    factor and offset of dx. The others add up the parameters' gradients."""
    program, first = tl.program_id(0).to(tl.int64), tl.cdiv(sets * groups, CELLS)
    if program >= first:
        _parameter_gradients(program - first, at, terms, partial, sets, groups, group_size, parts, eps, CHANNELS, ROWS)
    elif at.dx_factor is not None:
        _dx_terms(program, at, terms, partial, sets, groups, group_size, parts, eps, CELLS, ENTRIES)


@triton.jit
def _store_wide(pointer: Pointer, offsets: Block, inside: Block, values: Block) -> None:
    if pointer is not None and pointer.dtype.element_ty == tl.float64:
        tl.store(pointer + offsets, values, inside)
    else:
        store(pointer, offsets, inside, values)


@triton.jit
def plane_gradients(
    at: tl.tuple, terms: tl.tuple, partial: Pointer, sets: Size, groups: Size, group_size: Size, parts: Size,
    eps: float, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Those of the operands that have a value for each set and channel."""
    program, channels = tl.program_id(0).to(tl.int64), groups * group_size
    index = program // tl.cdiv(channels, CHANNELS)
    channel, exists = _cells(program % tl.cdiv(channels, CHANNELS), channels, 1, CHANNELS)
    table = tl.cast(sets, tl.int64) * parts * channels
    gradient = tl.zeros((CHANNELS,), tl.float64)
    product, slope = tl.zeros_like(gradient), tl.zeros_like(gradient)
    for part in range(parts):
        offsets = (index * parts + part) * channels + channel
        gradient += load_wide(partial, offsets, exists)
        product += load_wide(partial, table + offsets, exists)
        if at.dprelu is not None:
            slope += load_wide(partial, 2 * table + offsets, exists)
    if at.statistics is not None:
        product *= group_statistics(at.statistics, index * groups + channel // group_size, exists, sets * groups, eps)[
            2
        ]
    cell, weight, bias = (
        index * channels + channel,
        load(at.weight, channel, exists, 1.0),
        load(at.bias, channel, exists),
    )
    _store_wide(at.dscale, cell, exists, product * weight + gradient * bias)
    _store_wide(at.dshift, cell, exists, gradient)
    _store_wide(at.dcentre, cell, exists, -gradient * _scales(at, terms, index, channel, exists))
    _store_wide(at.dprelu, cell, exists, slope)
