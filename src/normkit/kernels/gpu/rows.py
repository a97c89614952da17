"""The kernels of LayerNorm, RMSNorm and L2Norm. A row is read once and stays on chip.

For a row too wide for that, a first kernel loops over it to take its sums, and the main kernel then works on tiles.
`at` holds the operands' pointers, and `terms` each one's steps: from row to row, and from column to column. The
latter is 1 except in planar ChannelNorm. `sizes` is (rows, groups, group width),
and `reals` is (eps, negative slope).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from normkit.kernels.gpu.activation import activate
from normkit.kernels.gpu.epilogue import differentiated, finished
from normkit.kernels.gpu.memory import Block, Pointer, Size, inverse_root, load, rounded_for, store
from normkit.kernels.gpu.operands import at_row


class Constants(NamedTuple):
    divisor: tl.constexpr
    unit_offset: tl.constexpr
    round_to: tl.constexpr | None
    act: tl.constexpr
    input_gate: tl.constexpr | None  # the gate's activation, if it comes first
    output_gate: tl.constexpr | None


@triton.jit
def _read(pointer: Pointer, terms: tl.tuple, place: tl.tuple, absent: tl.constexpr = 0.0) -> Block:
    """`place` is a tile's rows, its columns, which of its columns exist, and which of its elements."""
    row, columns, in_row, inside = place
    if pointer is None:
        values = tl.full(columns.shape, absent, tl.float32)
    elif terms is None:
        values = load(pointer, columns, in_row)
    elif len(terms[0]) == 0:
        values = load(pointer, columns * terms[1], in_row)
    else:
        values = load(at_row(pointer, terms[0], row), columns * terms[1], inside)
    return values


@triton.jit
def _write(pointer: Pointer, terms: tl.tuple, place: tl.tuple, values: Block) -> None:
    if pointer is not None:
        row, columns, _, inside = place
        store(at_row(pointer, terms[0], row), columns * terms[1] + 0 * row, inside, values)


@triton.jit
def _place(row: Block, exists: Block, group: Size, start: Size, width: Size, COLUMNS: tl.constexpr) -> tl.tuple:
    columns = (start + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    return row, group * width + columns, columns < width, exists & (columns < width)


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
def _negative_slopes(at: tl.tuple, terms: tl.tuple, place: tl.tuple, reals: tl.tuple) -> Block:
    return reals[1] if at.prelu is None else _read(at.prelu, terms.prelu, place)


@triton.jit
def _sum(at: tl.tuple, terms: tl.tuple, place: tl.tuple) -> Block:
    """h. Backward reads it if forward returned it."""
    if at.h is not None and at.residual is None:
        values = _read(at.h, terms.h, place)
    else:
        values = _read(at.x, terms.x, place) * _read(at.branch_scale, terms.branch_scale, place, 1.0)
        if at.residual is not None:
            values = rounded_for(at.h, values + _read(at.residual, terms.residual, place))
    return values


@triton.jit
def _gated(values: Block, at: tl.tuple, terms: tl.tuple, place: tl.tuple, IS: tl.tuple) -> Block:
    if IS.input_gate is not None:
        values *= activate(_read(at.gate, terms.gate, place), values, 0.0, IS.input_gate)[0]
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
def _before_act(at: tl.tuple, terms: tl.tuple, place: tl.tuple, normalized: Block, IS: tl.tuple) -> tuple[Block, Block]:
    """The values with their weight and bias, and z with the skip."""
    weighted = _rounded(normalized, IS.round_to) * _weights(at, place, IS) + _read(at.bias, None, place)
    z = weighted * _read(at.scale, terms.scale, place, 1.0) + _read(at.shift, terms.shift, place)
    return weighted, z + _read(at.skip, terms.skip, place)


@triton.jit
def _only_row(sizes: tl.tuple) -> tuple[Block, Block, Block]:
    """For a program that takes one group of one row: its cell of the statistics, the row, and the group."""
    cell = tl.program_id(0).to(tl.int64)
    return cell, tl.full((1, 1), 0, tl.int64) + cell % sizes[0], cell // sizes[0]


@triton.jit
def wide_statistics(
    at: tl.tuple, terms: tl.tuple, sizes: tl.tuple, reals: tl.tuple, IS: tl.tuple, COLUMNS: tl.constexpr
) -> None:
    """Merges the moments of a row's tiles in float64, as Chan et al. do."""
    rows, groups, width = sizes
    cell, row, group = _only_row(sizes)
    mean, squares = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    for start in range(0, width, COLUMNS):
        place = _place(row, row < rows, group, start, width, COLUMNS)
        values = _gated(_sum(at, terms, place), at, terms, place, IS)
        if IS.divisor == "std":
            count = tl.cast(tl.minimum(width - start, COLUMNS), tl.float64)
            pivot = tl.sum(values * (1 / count).to(tl.float32))
            values = tl.where(place[3], values - pivot, 0.0)
            remainder = (tl.sum(values) / count).to(tl.float32)
            values = tl.where(place[3], values - remainder, 0.0)
            difference = pivot.to(tl.float64) + remainder - mean
            mean += difference * (count / (start + count))
            squares += count * difference * difference * (start / (start + count))
        squares += tl.sum(values * values)
    inverse, table = _inverse_spread(squares, width, reals[0], IS.divisor), tl.cast(rows, tl.int64) * groups
    tl.store(at.statistics + cell, inverse.to(tl.float32))
    if IS.divisor == "std":
        tl.store(at.statistics + cell + table, mean.to(tl.float32))
        tl.store(at.statistics + cell + table + table, ((mean.to(tl.float32) - mean) * inverse).to(tl.float32))


@triton.jit
def forward(
    at: tl.tuple, terms: tl.tuple, sizes: tl.tuple, reals: tl.tuple, IS: tl.tuple,
    FITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, groups, width = sizes
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLUMNS)
    row, group = (program // tiles // groups * ROWS + tl.arange(0, ROWS))[:, None], program // tiles % groups
    place = _place(row, row < rows, group, program % tiles * COLUMNS, width, COLUMNS)
    cell, table = group * rows + row, tl.cast(rows, tl.int64) * groups
    values = _sum(at, terms, place)
    _write(at.h, terms.h, place, values)
    values = tl.where(place[3], _gated(values, at, terms, place, IS), 0.0)

    if FITS:
        count = tl.cast(width, tl.float32)
        if IS.divisor == "std":  # in two parts, because the rounding of the mean alone can exceed the spread
            centre = tl.sum(values * (1 / count), 1, keep_dims=True)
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
    _, z = _before_act(at, terms, place, normalized, IS)
    gate, slopes = _read(at.gate, terms.gate, place), _negative_slopes(at, terms, place, reals)
    _write(at.y, terms.y, place, finished(z, gate, slopes, IS.act, IS.output_gate))


@triton.jit
def _from_output(
    at: tl.tuple, terms: tl.tuple, place: tl.tuple, saved: tl.tuple, reals: tl.tuple, IS: tl.tuple
) -> tl.tuple:
    """Backward as far as the normalized values. Everything is zero outside the tile."""
    inverse, centre, correction = saved
    h = _sum(at, terms, place)
    normalized = tl.where(place[3], (_gated(h, at, terms, place, IS) - centre) * inverse + correction, 0.0)
    weighted, z = _before_act(at, terms, place, normalized, IS)
    gate, dy = _read(at.gate, terms.gate, place), tl.where(place[3], _read(at.dy, terms.dy, place), 0.0)
    dz, dgate, dprelu = differentiated(z, gate, dy, _negative_slopes(at, terms, place, reals), IS.act, IS.output_gate)
    dweighted = dz * _read(at.scale, terms.scale, place, 1.0)
    return h, normalized, weighted, dz, dgate, dprelu, dweighted, dweighted * _weights(at, place, IS)


@triton.jit
def wide_sums(
    at: tl.tuple, terms: tl.tuple, sums: Pointer, sizes: tl.tuple, reals: tl.tuple, IS: tl.tuple, COLUMNS: tl.constexpr
) -> None:
    rows, groups, width = sizes
    cell, row, group = _only_row(sizes)
    table = tl.cast(rows, tl.int64) * groups
    saved = _saved(at.statistics, cell, cell < table, table, IS)
    gradients, products = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    for start in range(0, width, COLUMNS):
        place = _place(row, row < rows, group, start, width, COLUMNS)
        _, normalized, _, _, _, _, _, gradient = _from_output(at, terms, place, saved, reals, IS)
        gradients += tl.sum(gradient)
        products += tl.sum(gradient * normalized)
    tl.store(sums + cell, gradients.to(tl.float32))
    tl.store(sums + cell + table, products.to(tl.float32))


@triton.jit
def _reduce(sums: Block, partial: Pointer, whole: Pointer, terms: tl.tuple, place: tl.tuple, values: Block) -> Block:
    """The gradient of an operand that broadcasts. One with a value for each element is stored at once."""
    _write(whole, terms, place, values)
    return sums if partial is None else sums + tl.where(place[3], values, 0.0)


@triton.jit
def _leave(partial: Pointer, part: Block, place: tl.tuple, sizes: tl.tuple, sums: Block) -> None:
    if partial is not None:
        store(partial, part * sizes[1] * sizes[2] + place[1], place[2], tl.sum(sums, 0, keep_dims=True))


@triton.jit
def backward(
    at: tl.tuple, terms: tl.tuple, partial: tl.tuple, row_sums: Pointer, sizes: tl.tuple, reals: tl.tuple,
    span: Size, parts: Size, steps: Size, IS: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes `steps` tiles down one strip of columns, and leaves its sums in `partial` for `add_up`.

    Each `span` rows share their modulation, and are divided among `parts` programs.
    """
    rows, groups, width = sizes
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLUMNS)
    part, group, start = program // tiles // groups, program // tiles % groups, program % tiles * COLUMNS
    table, first = tl.cast(rows, tl.int64) * groups, part // parts * span
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    dweight, dbias, dscale, dshift, dprelu, dbranch = zeros, zeros, zeros, zeros, zeros, zeros
    for step in range(steps):
        line = ((part % parts * steps + step) * ROWS + tl.arange(0, ROWS))[:, None]
        place, cell = _place(first + line, line < span, group, start, width, COLUMNS), group * rows + first + line
        saved = _saved(at.statistics, cell, line < span, table, IS)
        h, normalized, weighted, dz, dgate, slopes, dweighted, gradient = _from_output(
            at, terms, place, saved, reals, IS
        )
        _write(at.dskip, terms.dskip, place, dz)
        dweight = _reduce(dweight, partial.dweight, None, None, place, dweighted * _rounded(normalized, IS.round_to))
        dbias = _reduce(dbias, partial.dbias, None, None, place, dweighted)
        dscale = _reduce(dscale, partial.dscale, at.dscale, terms.dscale, place, dz * weighted)
        dshift = _reduce(dshift, partial.dshift, at.dshift, terms.dshift, place, dz)
        dprelu = _reduce(dprelu, partial.dprelu, at.dprelu, terms.dprelu, place, slopes)

        if row_sums is None:
            gradients, products = tl.sum(gradient, 1, keep_dims=True), tl.sum(gradient * normalized, 1, keep_dims=True)
        else:
            gradients, products = load(row_sums, cell, line < span), load(row_sums, cell + table, line < span)
        if IS.divisor == "std":
            gradient -= gradients / width
        if IS.divisor == "clamped_length":  # a clamped length does not depend on x
            products = tl.where(saved[0] >= 1 / tl.cast(reals[0], tl.float32), 0.0, products)
        elif IS.divisor != "length":
            products /= width
        dh = (gradient - normalized * products) * saved[0]
        if IS.input_gate is not None:
            gate, dgate = activate(_read(at.gate, terms.gate, place), dh * h, 0.0, IS.input_gate)
            dh *= gate
        dh += _read(at.dh, terms.dh, place)
        _write(at.dgate, terms.dgate, place, dgate)
        _write(at.dresidual, terms.dresidual, place, dh)
        _write(at.dx, terms.dx, place, dh * _read(at.branch_scale, terms.branch_scale, place, 1.0))
        scaled = dh * _read(at.x, terms.x, place)
        dbranch = _reduce(dbranch, partial.dbranch_scale, at.dbranch_scale, terms.dbranch_scale, place, scaled)

    strip = _place(first, first < rows, group, start, width, COLUMNS)
    _leave(partial.dweight, part, strip, sizes, dweight)
    _leave(partial.dbias, part, strip, sizes, dbias)
    _leave(partial.dscale, part, strip, sizes, dscale)
    _leave(partial.dshift, part, strip, sizes, dshift)
    _leave(partial.dprelu, part, strip, sizes, dprelu)
    _leave(partial.dbranch_scale, part, strip, sizes, dbranch)


@triton.jit
def add_up(
    partials: tl.tuple, gradients: tl.tuple, parts: Size, features: Size, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Each row of each gradient is the sum of `parts` consecutive rows of its partial sums."""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(features, COLUMNS)
    row, columns = program // tiles, program % tiles * COLUMNS + tl.arange(0, COLUMNS)
    for index in tl.static_range(len(partials)):
        sums = tl.zeros((COLUMNS,), tl.float64)
        for start in range(0, parts, ROWS):
            part = (start + tl.arange(0, ROWS))[:, None]
            offsets, inside = (
                (row * parts + part) * features + columns[None, :],
                (part < parts) & (columns[None, :] < features),
            )
            sums += tl.sum(load(partials[index], offsets, inside), 0)
        store(gradients[index], row * features + columns, columns < features, sums)
