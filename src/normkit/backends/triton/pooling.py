"""The channelwise kernels that work on tables and not on the data. They compute in float64.

`statistics` is (3, sets, groups): count, mean and biased variance. `partial` is (rows, sets, channels, parts), so the
entries of a plane are adjacent, and those of a group too.
"""

import triton
import triton.language as tl

from normkit.backends.triton.memory import Block, Pointer, Size, inverse_root, load, load_wide, store
from normkit.backends.triton.moments import merged, table_cells
from normkit.backends.triton.running import propose, usable
from normkit.backends.triton.sizes import divide


@triton.jit
def for_each_set(
    pointer: Pointer, stride: Size, index: Block, channel: Block, inside: Block, absent: tl.constexpr = 0.0
) -> Block:
    """An optional operand with a value for each set and channel, in float64 only if it is stored so."""
    if pointer is None:
        values = tl.full(channel.shape, absent, tl.float32)
    else:
        values = tl.load(pointer + index * stride + channel, inside, other=0.0)
        if values.dtype != tl.float64:
            values = values.to(tl.float32)
    return values


@triton.jit
def group_statistics(
    statistics: Pointer, sizes: tl.tuple, index: Block, channel: Block, inside: Block, eps: float
) -> tuple[Block, Block, Block]:
    """Count, mean and 1/√(variance + eps), which is 0 for a lone element so that its gradient is exactly zero."""
    cell, table = index * sizes.groups.value + divide(channel, sizes.group_size)[0], sizes.sets * sizes.groups.value
    count, variance = load(statistics, cell, inside), load(statistics + 2 * table, cell, inside)
    return count, load_wide(statistics + table, cell, inside), tl.where(count > 1, inverse_root(variance, eps), 0.0)


@triton.jit
def _store_statistics(statistics: Pointer, cell: Block, exists: Block, cells: Size, moments: tl.tuple) -> None:
    for which in tl.static_range(3):
        tl.store(statistics + which * cells + cell, moments[which], exists)


@triton.jit
def merge_moments(
    at: tl.tuple, INDEX: tl.constexpr, cells: Size, entries: Size, momentum: Block, TABLE: tl.tuple
) -> None:
    """With one set, there is nothing to average, and it proposes the running statistics as well."""
    cell, exists = table_cells(tl.program_id(0).to(INDEX), cells, TABLE)
    count, mean, variance = merged(at.partial, cell, exists, cells, entries, TABLE)
    _store_statistics(at.statistics, cell, exists, cells, (count, mean, variance))
    if at.proposed is not None:
        propose(at, cell, exists, cells, usable(count, mean, variance), momentum)


@triton.jit
def adopt_moments(at: tl.tuple, INDEX: tl.constexpr, cells: Size, channels: tl.tuple, TABLE: tl.tuple) -> None:
    """Saves the given mean and variance, which count as infinitely many values."""
    cell, exists = table_cells(tl.program_id(0).to(INDEX), cells, TABLE)
    channel = divide(cell, channels)[1]
    moments = float("inf"), load_wide(at.mean, channel, exists), load_wide(at.variance, channel, exists)
    _store_statistics(at.statistics, cell, exists, cells, moments)


@triton.jit
def _dx_terms(program: Block, at: tl.tuple, strides: tl.tuple, sizes: tl.tuple, eps: float, TABLE: tl.tuple) -> None:
    cells, entries = sizes.sets * sizes.groups.value, sizes.group_size.value * sizes.parts.value
    cell, exists = table_cells(program, cells, TABLE)
    index, group = divide(cell, sizes.groups)
    first = group * sizes.group_size.value
    gradients = tl.zeros((TABLE.cells, TABLE.entries), tl.float64)
    products = gradients
    for start in range(0, entries, TABLE.entries):
        entry = start + tl.arange(0, TABLE.entries)[None, :].to(cell.dtype)
        offsets, inside = cell * entries + entry, exists & (entry < entries)
        channel = first + divide(entry, sizes.parts)[0]
        weights = load_wide(at.weight, channel, inside, 1.0)
        weights *= for_each_set(at.scale, strides.scale, index, channel, inside, 1.0)
        gradients += weights * load_wide(at.partial, offsets, inside)
        products += weights * load_wide(at.partial + cells * entries, offsets, inside)
    count, _, unit = group_statistics(at.statistics, sizes, index, first, exists, eps)
    share = unit / tl.maximum(count, 1.0)
    tl.store(at.dx_factor + cell, -tl.sum(products, 1, keep_dims=True) * unit * unit * share, exists)
    tl.store(at.dx_offset + cell, -tl.sum(gradients, 1, keep_dims=True) * share, exists)


@triton.jit
def _parameter_gradients(
    program: Block, at: tl.tuple, strides: tl.tuple, sizes: tl.tuple, eps: float, TABLE: tl.tuple
) -> None:
    channel, exists = table_cells(program, sizes.channels, TABLE)
    entries = sizes.sets * sizes.parts.value
    gradients = tl.zeros((TABLE.cells, TABLE.entries), tl.float64)
    products = gradients
    for start in range(0, entries, TABLE.entries):
        entry = start + tl.arange(0, TABLE.entries)[None, :].to(channel.dtype)
        index, part = divide(entry, sizes.parts)
        offsets, inside = (index * sizes.channels + channel) * sizes.parts.value + part, exists & (entry < entries)
        unit = group_statistics(at.statistics, sizes, index, channel, inside, eps)[2]
        scale = for_each_set(at.scale, strides.scale, index, channel, inside, 1.0)
        gradients += load_wide(at.partial, offsets, inside) * scale
        products += load_wide(at.partial + entries * sizes.channels, offsets, inside) * unit * scale
    store(at.dweight, channel, exists, tl.sum(products, 1, keep_dims=True))
    store(at.dbias, channel, exists, tl.sum(gradients, 1, keep_dims=True))


@triton.jit
def differentiate_pooling(
    at: tl.tuple, INDEX: tl.constexpr, strides: tl.tuple, sizes: tl.tuple, eps: float, by_group: Size,
    BY_GROUP: tl.tuple, BY_CHANNEL: tl.tuple,
) -> None:  # fmt: skip
    """From Σ dz and Σ dz·(x − mean). The first `by_group` programs find how x acts through its group's mean and
    variance, as the factor and offset of dx. The others add up the parameters' gradients."""
    program = tl.program_id(0).to(INDEX)
    if program >= by_group:
        _parameter_gradients(program - by_group, at, strides, sizes, eps, BY_CHANNEL)
    elif at.dx_factor is not None:
        _dx_terms(program, at, strides, sizes, eps, BY_GROUP)


@triton.jit
def _store_wide(pointer: Pointer, offsets: Block, inside: Block, values: Block) -> None:
    if pointer is not None and pointer.dtype.element_ty == tl.float64:
        tl.store(pointer + offsets, values, inside)
    else:
        store(pointer, offsets, inside, values)


@triton.jit
def plane_gradients(
    at: tl.tuple, INDEX: tl.constexpr, strides: tl.tuple, sizes: tl.tuple, channels: tl.tuple, eps: float,
    TABLE: tl.tuple,
) -> None:  # fmt: skip
    """Those of the operands that have a value for each set and channel."""
    planes, parts = sizes.sets * sizes.channels, sizes.parts.value
    plane, exists = table_cells(tl.program_id(0).to(INDEX), planes, TABLE)
    index, channel = divide(plane, channels)
    gradients = tl.zeros((TABLE.cells, TABLE.entries), tl.float64)
    products, slopes = gradients, gradients
    for start in range(0, parts, TABLE.entries):
        part = start + tl.arange(0, TABLE.entries)[None, :]
        offsets, inside = plane * parts + part, exists & (part < parts)
        gradients += load_wide(at.partial, offsets, inside)
        products += load_wide(at.partial + planes * parts, offsets, inside)
        if at.dprelu is not None:
            slopes += load_wide(at.partial + 2 * planes * parts, offsets, inside)
    gradient, product = tl.sum(gradients, 1, keep_dims=True), tl.sum(products, 1, keep_dims=True)
    if at.statistics is not None:
        product *= group_statistics(at.statistics, sizes, index, channel, exists, eps)[2]
    weight, bias = load(at.weight, channel, exists, 1.0), load(at.bias, channel, exists)
    scale = for_each_set(at.scale, strides.scale, index, channel, exists, 1.0)
    _store_wide(at.dscale, plane, exists, product * weight + gradient * bias)
    _store_wide(at.dshift, plane, exists, gradient)
    _store_wide(at.dcentre, plane, exists, -gradient * scale)
    _store_wide(at.dprelu, plane, exists, tl.sum(slopes, 1, keep_dims=True))
