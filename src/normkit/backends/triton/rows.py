"""The kernels of LayerNorm, RMSNorm and L2Norm. A row is read once and stays on chip.

For a row too wide for that, many programs first take its sums, a second kernel merges them, and the main kernel then
works on tiles. `steps` holds each operand's `Steps`, and `reals` is (eps, negative slope).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from normkit.backends.triton.activation import activate
from normkit.backends.triton.epilogue import differentiated, finished
from normkit.backends.triton.memory import Block, Pointer, Size, inverse_root, load, rounded_for, store
from normkit.backends.triton.moments import absorbed, leave_moments, merged, table_cells
from normkit.backends.triton.sizes import Divisor, Multiple, divide


class Sizes(NamedTuple):
    rows: Multiple
    groups: Divisor
    width: Multiple  # of a group
    strips: Divisor  # the runs of columns into which a group is split


class Steps(NamedTuple):
    """An element lies at row·`row` + Σ (row // divisor)·jump + column·`column`."""

    row: Multiple | tl.constexpr
    jumps: tuple[tuple[Divisor, Multiple], ...]
    column: Multiple | tl.constexpr  # 1, except in planar ChannelNorm
    together: tl.constexpr  # the neighbouring rows that no jump parts


class Constants(NamedTuple):
    divisor: tl.constexpr
    unit_offset: tl.constexpr
    round_to: tl.constexpr | None
    act: tl.constexpr
    input_gate: tl.constexpr | None  # the gate's activation, if it comes first
    output_gate: tl.constexpr | None


@triton.jit
def _offsets(steps: tl.tuple, row: Block, columns: Block) -> Block:
    offsets = row * steps.row + columns * steps.column
    for which in tl.static_range(len(steps.jumps)):
        jumped = divide(row, steps.jumps[which][0])[0] * steps.jumps[which][1]
        offsets += tl.max_constancy(jumped, [steps.together, 1]) if steps.together > 1 else jumped
    return offsets


@triton.jit
def _read(pointer: Pointer, steps: tl.tuple, place: tl.tuple, absent: tl.constexpr = 0.0) -> Block:
    """`place` is a tile's rows, its columns, which of its columns exist, and which of its elements.

    A weight is read for each row too. The cache serves that, and a tile of another shape would be laid out otherwise
    among the threads, which would then exchange every value.
    """
    row, columns, _, inside = place
    if pointer is None:
        values = tl.full(columns.shape, absent, tl.float32)
    else:
        values = load(pointer, columns + 0 * row if steps is None else _offsets(steps, row, columns), inside)
    return values


@triton.jit
def _write(pointer: Pointer, steps: tl.tuple, place: tl.tuple, values: Block) -> None:
    if pointer is not None:
        row, columns, _, inside = place
        store(pointer, _offsets(steps, row, columns), inside, values)


@triton.jit
def _place(row: Block, exists: Block, group: Size, columns: Block, width: Size) -> tl.tuple:
    """`columns` count from the start of the group."""
    return row, group * width + columns, columns < width, exists & (columns < width)


@triton.jit
def _strip(INDEX: tl.constexpr, sizes: tl.tuple) -> tuple[Block, Block, Block]:
    """The number of the program's rows, its group, and its strip of that. Neighbours take neighbouring strips."""
    outer, strip = divide(tl.program_id(0).to(INDEX), sizes.strips)
    number, group = divide(outer, sizes.groups)
    return number, group, strip


@triton.jit
def _rounded(values: Block, ROUND_TO: tl.constexpr) -> Block:
    if ROUND_TO == "bfloat16":
        values = values.to(tl.bfloat16).to(tl.float32)
    elif ROUND_TO == "float16":
        values = values.to(tl.float16).to(tl.float32)
    return values


@triton.jit
def _weights(at: tl.tuple, place: tl.tuple, IS: tl.tuple) -> Block:
    values = _read(at.weight, None, place, 1.0)
    if IS.unit_offset and at.weight is not None:
        values += 1.0
    return values


@triton.jit
def _negative_slopes(at: tl.tuple, steps: tl.tuple, place: tl.tuple, reals: tl.tuple) -> Block:
    return reals[1] if at.prelu is None else _read(at.prelu, steps.prelu, place)


@triton.jit
def _sum(at: tl.tuple, steps: tl.tuple, place: tl.tuple) -> Block:
    """h. Backward reads it if forward returned it."""
    if at.h is not None and at.residual is None:
        values = _read(at.h, steps.h, place)
    else:
        values = _read(at.x, steps.x, place) * _read(at.branch_scale, steps.branch_scale, place, 1.0)
        if at.residual is not None:
            values = rounded_for(at.h, values + _read(at.residual, steps.residual, place))
    return values


@triton.jit
def _gated(values: Block, at: tl.tuple, steps: tl.tuple, place: tl.tuple, IS: tl.tuple) -> Block:
    if IS.input_gate is not None:
        values *= activate(_read(at.gate, steps.gate, place), values, 0.0, IS.input_gate)[0]
    return values


@triton.jit
def _inverse_spread(squares: Block, width: Size, eps: float, DIVISOR: tl.constexpr) -> Block:
    if DIVISOR == "clamped_length":
        inverse = tl.where(tl.sqrt(squares) < eps, 1 / tl.cast(eps, tl.float32), inverse_root(squares, 0.0))
    elif DIVISOR == "length":
        inverse = inverse_root(squares, eps)
    else:
        inverse = inverse_root(squares / width, eps)
        if DIVISOR == "std":  # a lone element has no spread; a zero here makes its gradient exactly zero
            inverse = tl.where(width == 1, 0.0, inverse)
    return inverse


@triton.jit
def _saved(statistics: Pointer, cell: Block, exists: Block, table: Size, IS: tl.tuple) -> tuple[Block, Block, Block]:
    """The inverse spread, the centre and the correction."""
    inverse = load(statistics, cell, exists)
    centre, correction = tl.zeros_like(inverse), tl.zeros_like(inverse)
    if IS.divisor == "std":
        centre, correction = load(statistics, cell + table, exists), load(statistics, cell + table + table, exists)
    return inverse, centre, correction


@triton.jit
def _before_act(at: tl.tuple, steps: tl.tuple, place: tl.tuple, normalized: Block, IS: tl.tuple) -> tuple[Block, Block]:
    """The values with their weight and bias, and z with the skip."""
    weighted = _rounded(normalized, IS.round_to) * _weights(at, place, IS) + _read(at.bias, None, place)
    z = weighted * _read(at.scale, steps.scale, place, 1.0) + _read(at.shift, steps.shift, place)
    return weighted, z + _read(at.skip, steps.skip, place)


@triton.jit
def wide_moments(
    at: tl.tuple, INDEX: tl.constexpr, steps: tl.tuple, sizes: tl.tuple, length: Size, IS: tl.tuple,
    LOADS: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """Those of one strip of one row, which is `length` tiles long."""
    row, group, strip = _strip(INDEX, sizes)
    element, zeros = tl.arange(0, VECTOR)[None, None, None, :], tl.zeros((1, 1, LANES, 1), tl.float32)
    vectors = tl.arange(0, LOADS)[:, None, None, None] * LANES + tl.arange(0, LANES)[None, None, :, None]
    found = zeros, zeros, zeros, zeros
    for step in range(length):
        start = (strip * length + step) * (LOADS * LANES * VECTOR)
        place = _place(row, row < sizes.rows, group, start + tl.arange(0, LOADS * LANES * VECTOR), sizes.width)
        values = _gated(_sum(at, steps, place), at, steps, place, IS).reshape(LOADS, 1, LANES, VECTOR)
        valid = start + vectors * VECTOR < sizes.width
        found = absorbed(found, values, valid, tl.where(valid, VECTOR, 0), valid & (element == 0), False)
    entry = (group * sizes.rows + row) * sizes.strips.value + strip + tl.zeros((1, 1, 1, 1), INDEX)
    leave_moments(at.partial, entry, None, sizes.groups.value * sizes.rows * sizes.strips.value, found, False)


@triton.jit
def wide_statistics(
    at: tl.tuple, INDEX: tl.constexpr, cells: Size, strips: Size, eps: float, DIVISOR: tl.constexpr, TABLE: tl.tuple
) -> None:
    cell, exists = table_cells(tl.program_id(0).to(INDEX), cells, TABLE)
    count, mean, variance = merged(at.partial, cell, exists, cells, strips, TABLE)
    inverse = _inverse_spread(count * (variance if DIVISOR == "std" else variance + mean * mean), count, eps, DIVISOR)
    store(at.statistics, cell, exists, inverse)
    if DIVISOR == "std":
        store(at.statistics + cells, cell, exists, mean)
        store(at.statistics + 2 * cells, cell, exists, (mean.to(tl.float32) - mean) * inverse)


@triton.jit
def forward(
    at: tl.tuple, INDEX: tl.constexpr, steps: tl.tuple, sizes: tl.tuple, reals: tl.tuple, IS: tl.tuple,
    FITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, groups, width, _ = sizes
    number, group, strip = _strip(INDEX, sizes)
    row = number * ROWS + tl.arange(0, ROWS)[:, None]
    place = _place(row, row < rows, group, strip * COLUMNS + tl.arange(0, COLUMNS)[None, :], width)
    cell, table = group * rows + row, rows * groups.value
    values = _sum(at, steps, place)
    _write(at.h, steps.h, place, values)
    values = tl.where(place[3], _gated(values, at, steps, place, IS), 0.0)

    if FITS:
        count = tl.cast(width, tl.float32)
        if IS.divisor == "std":  # in two parts, because the rounding of the mean alone can exceed the spread
            # Scaled against overflow, and exactly: a thread may fuse its own product into the sum, and not those of the
            # others, so with any other factor the threads of a row would disagree on its centre.
            centre = tl.div_rn(tl.sum(values * (1 / COLUMNS), 1, keep_dims=True), count * (1 / COLUMNS))
            values = tl.where(place[3], values - centre, 0.0)
            remainder = tl.div_rn(tl.sum(values, 1, keep_dims=True), count)
            values = tl.where(place[3], values - remainder, 0.0)
        inverse = _inverse_spread(tl.sum(values * values, 1, keep_dims=True), width, reals[0], IS.divisor)
        normalized = values * inverse
        store(at.statistics, cell, row < rows, inverse)
        if IS.divisor == "std":
            store(at.statistics, cell + table, row < rows, centre)
            store(at.statistics, cell + table + table, row < rows, -remainder * inverse)
    else:
        inverse, centre, correction = _saved(at.statistics, cell, row < rows, table, IS)
        normalized = (values - centre) * inverse + correction
    _, z = _before_act(at, steps, place, normalized, IS)
    gate, slopes = _read(at.gate, steps.gate, place), _negative_slopes(at, steps, place, reals)
    _write(at.y, steps.y, place, finished(z, gate, slopes, IS.act, IS.output_gate))


@triton.jit
def _from_output(
    at: tl.tuple, steps: tl.tuple, place: tl.tuple, saved: tl.tuple, reals: tl.tuple, IS: tl.tuple
) -> tl.tuple:
    """Backward as far as the normalized values. Everything is zero outside the tile."""
    inverse, centre, correction = saved
    h = _sum(at, steps, place)
    normalized = tl.where(place[3], (_gated(h, at, steps, place, IS) - centre) * inverse + correction, 0.0)
    weighted, z = _before_act(at, steps, place, normalized, IS)
    gate, dy = _read(at.gate, steps.gate, place), tl.where(place[3], _read(at.dy, steps.dy, place), 0.0)
    dz, dgate, dprelu = differentiated(z, gate, dy, _negative_slopes(at, steps, place, reals), IS.act, IS.output_gate)
    dweighted = dz * _read(at.scale, steps.scale, place, 1.0)
    return h, normalized, weighted, dz, dgate, dprelu, dweighted, dweighted * _weights(at, place, IS)


@triton.jit
def wide_sums(
    at: tl.tuple, INDEX: tl.constexpr, steps: tl.tuple, sizes: tl.tuple, reals: tl.tuple, length: Size, IS: tl.tuple,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The two sums of backward, over a strip of `length` tiles of one row. `partial` is (strips, 2, cells)."""
    row, group, strip = _strip(INDEX, sizes)
    cell, table = group * sizes.rows + row, sizes.rows * sizes.groups.value
    saved = _saved(at.statistics, cell, cell < table, table, IS)
    gradients = tl.zeros((COLUMNS,), tl.float32)
    products = gradients
    for step in range(length):
        place = _place(
            row, row < sizes.rows, group, (strip * length + step) * COLUMNS + tl.arange(0, COLUMNS), sizes.width
        )
        _, normalized, _, _, _, _, _, gradient = _from_output(at, steps, place, saved, reals, IS)
        gradients += gradient
        products += gradient * normalized
    tl.store(at.partial + 2 * strip * table + cell, tl.sum(gradients))
    tl.store(at.partial + (2 * strip + 1) * table + cell, tl.sum(products))


@triton.jit
def _reduce(sums: Block, partial: Pointer, whole: Pointer, steps: tl.tuple, place: tl.tuple, values: Block) -> Block:
    """The gradient of an operand that broadcasts. One with a value for each element is stored at once."""
    _write(whole, steps, place, values)
    return sums if partial is None else sums + tl.where(place[3], values, 0.0)


@triton.jit
def _leave(partial: Pointer, part: Block, place: tl.tuple, sizes: tl.tuple, sums: Block) -> None:
    if partial is not None:
        store(partial, part * sizes.groups.value * sizes.width + place[1], place[2], tl.sum(sums, 0, keep_dims=True))


@triton.jit
def backward(
    at: tl.tuple, INDEX: tl.constexpr, steps: tl.tuple, sizes: tl.tuple, reals: tl.tuple,
    span: Size, parts: tl.tuple, length: Size, IS: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes `length` tiles down one strip of columns, and leaves its sums for `add_up`.

    Each `span` rows share their modulation, and are divided among `parts` programs.
    """
    rows, groups, width, _ = sizes
    part, group, strip = _strip(INDEX, sizes)
    segment, own_part = divide(part, parts)
    table, first, columns = rows * groups.value, segment * span, strip * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    share = 1.0 if IS.divisor == "length" or IS.divisor == "clamped_length" else tl.div_rn(1.0, width.to(tl.float32))
    clamp = 1 / tl.cast(reals[0], tl.float32)
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    dweight, dbias, dscale, dshift, dprelu, dbranch = zeros, zeros, zeros, zeros, zeros, zeros
    for step in range(length):
        line = (own_part * length + step) * ROWS + tl.arange(0, ROWS)[:, None]
        place, cell = _place(first + line, line < span, group, columns, width), group * rows + first + line
        saved = _saved(at.statistics, cell, line < span, table, IS)
        h, normalized, weighted, dz, dgate, slopes, dweighted, gradient = _from_output(
            at, steps, place, saved, reals, IS
        )
        _write(at.dskip, steps.dskip, place, dz)
        dweight = _reduce(dweight, at.dweight_parts, None, None, place, dweighted * _rounded(normalized, IS.round_to))
        dbias = _reduce(dbias, at.dbias_parts, None, None, place, dweighted)
        dscale = _reduce(dscale, at.dscale_parts, at.dscale, steps.dscale, place, dz * weighted)
        dshift = _reduce(dshift, at.dshift_parts, at.dshift, steps.dshift, place, dz)
        dprelu = _reduce(dprelu, at.dprelu_parts, at.dprelu, steps.dprelu, place, slopes)

        if at.row_sums is None:
            gradients, products = tl.sum(gradient, 1, keep_dims=True), tl.sum(gradient * normalized, 1, keep_dims=True)
        else:
            gradients, products = load(at.row_sums, cell, line < span), load(at.row_sums + table, cell, line < span)
        if IS.divisor == "std":
            gradient -= gradients * share
        if IS.divisor == "clamped_length":  # a clamped length does not depend on x
            products = tl.where(saved[0] >= clamp, 0.0, products)
        dh = (gradient - normalized * (products * share)) * saved[0]
        if IS.input_gate is not None:
            gate, dgate = activate(_read(at.gate, steps.gate, place), dh * h, 0.0, IS.input_gate)
            dh *= gate
        dh += _read(at.dh, steps.dh, place)
        _write(at.dgate, steps.dgate, place, dgate)
        _write(at.dresidual, steps.dresidual, place, dh)
        _write(at.dx, steps.dx, place, dh * _read(at.branch_scale, steps.branch_scale, place, 1.0))
        scaled = dh * _read(at.x, steps.x, place)
        dbranch = _reduce(dbranch, at.dbranch_scale_parts, at.dbranch_scale, steps.dbranch_scale, place, scaled)

    place = _place(first, first < rows, group, columns, width)
    _leave(at.dweight_parts, part, place, sizes, dweight)
    _leave(at.dbias_parts, part, place, sizes, dbias)
    _leave(at.dscale_parts, part, place, sizes, dscale)
    _leave(at.dshift_parts, part, place, sizes, dshift)
    _leave(at.dprelu_parts, part, place, sizes, dprelu)
    _leave(at.dbranch_scale_parts, part, place, sizes, dbranch)


@triton.jit
def _add_up(
    partial: Pointer, total: Pointer, row: Size, columns: Block, parts: Size, features: Size, ROWS: tl.constexpr
) -> None:
    if partial is not None:
        sums = tl.zeros((ROWS, columns.shape[1]), tl.float32)
        for start in range(0, parts, ROWS):
            part = start + tl.arange(0, ROWS)[:, None]
            sums += load(partial, (row * parts + part) * features + columns, (part < parts) & (columns < features))
        store(total, row * features + columns, columns < features, tl.sum(sums, 0, keep_dims=True))


@triton.jit
def add_up(
    at: tl.tuple, INDEX: tl.constexpr, parts: Size, features: Size, strips: tl.tuple,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each row of each total is the sum of `parts` consecutive rows of its partial sums."""
    row, strip = divide(tl.program_id(0).to(INDEX), strips)
    columns = strip * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    _add_up(at.partial, at.row_sums, row, columns, parts, features, ROWS)
    _add_up(at.dweight_parts, at.dweight, row, columns, parts, features, ROWS)
    _add_up(at.dbias_parts, at.dbias, row, columns, parts, features, ROWS)
    _add_up(at.dscale_parts, at.dscale, row, columns, parts, features, ROWS)
    _add_up(at.dshift_parts, at.dshift, row, columns, parts, features, ROWS)
    _add_up(at.dprelu_parts, at.dprelu, row, columns, parts, features, ROWS)
    _add_up(at.dbranch_scale_parts, at.dbranch_scale, row, columns, parts, features, ROWS)
