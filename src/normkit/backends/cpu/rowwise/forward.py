"""The forward pass. A block of rows goes through three loops: forming the input, its statistics, and the output."""

import numpy as np

from normkit.backends.cpu.activation import activate
from normkit.backends.cpu.call.arguments import FLOATS, SLACK, Arguments, aligned, allocate, floats_at, free, share_of
from normkit.backends.cpu.call.records import DONE, OUT_OF_MEMORY
from normkit.backends.cpu.divisors import STD, inverse_spread_of
from normkit.backends.cpu.epilogue import Affine, applied, finished, weight_at
from normkit.backends.cpu.rowwise import cursor
from normkit.backends.cpu.rowwise.cursor import Row, arrange_blocks, on_line, row_at, rows_in_block
from normkit.backends.cpu.simd.functions import each_vector, helper, parallel
from normkit.backends.cpu.simd.memory import (
    Pointer,
    advance,
    first_present,
    is_null,
    load,
    load_factor,
    prefetch,
    prefetch_result,
    rounded_for,
    store,
    store_result,
)
from normkit.backends.cpu.simd.record import on_stack
from normkit.backends.cpu.simd.vector import LANES, Vector, narrow, total
from normkit.backends.cpu.sums import add_deviations, is_accurate, measure, sum_of_squares
from normkit.backends.cpu.tuning import MOST_BLOCK_ROWS, NARROW_ROW, PREFETCH_AHEAD

SIGNATURE = cursor.SIGNATURE

ShortSums = tuple[Pointer, Pointer, Pointer]  # for each row: a pivot, and the sums of the deviations and their squares
block_table = on_stack(FLOATS, 2 * MOST_BLOCK_ROWS)  # room for four numbers for each row of a block


@helper
def source_of(row: Row) -> Pointer:
    """What is normalized."""
    return first_present(row.staged, row.x)


@helper
def negative_slope_at(row: Row, column: int, lanes: int) -> Vector:
    return load(row.prelu, column, lanes) if row.has_prelu else narrow(row.negative_slope)


@helper
def with_parameters(row: Row, column: int, lanes: int, normalized: Vector) -> Vector:
    weight = weight_at(row.weight, row.unit_offset, column, lanes)
    return rounded_for(row.rounded, normalized) * weight + load(row.bias, column, lanes)


@helper
def with_modulation(row: Row, column: int, lanes: int, weighted: Vector) -> Vector:
    return weighted * load_factor(row.scale, column, lanes) + load(row.shift, column, lanes)


@helper
def affine_at(args: Arguments, statistics: Pointer, stride: int, line: int) -> Affine:
    if args.divisor == STD:
        return statistics[stride + line], statistics[line], statistics[2 * stride + line]
    return np.float32(0.0), statistics[line], np.float32(-0.0)


@each_vector
def write_source(column: int, lanes: int, row: Row, later: Row) -> None:
    prefetch_result(row.h, column + PREFETCH_AHEAD, row.streams)
    values = load(row.x, column, lanes) * load_factor(row.branch_scale, column, lanes)
    values += load(row.residual, column, lanes)
    store_result(row.h, column, lanes, values, row.streams)
    stored = rounded_for(row.h, values)
    if row.gates_input:
        prefetch(later.gate, column)
        gate, _ = activate(row.gate_act, load(row.gate, column, lanes), values, values)
        stored *= gate
    store(row.staged, column, LANES, stored)


@helper
def standardize(args: Arguments, source: Pointer) -> Affine:
    if args.divisor == STD:
        mean, squares = measure(source, None, args.width, (args.width, 1, 0, 0, args.ahead))
    else:
        mean, squares = 0.0, sum_of_squares(source, args.width, args.ahead)
    centre, inverse_spread = np.float32(mean), inverse_spread_of(args, squares, args.width)
    return centre, inverse_spread, (centre - mean) * inverse_spread  # what rounding the mean to float32 lost


@helper
def sum_short_rows(args: Arguments, first: Row, begin: int, count: int, tables: ShortSums) -> None:
    """Around each row's mean in float32, or else 0. One row's sums need not wait for another's."""
    (pivots, sums, squares), zeros = tables, (narrow(0.0), narrow(0.0))
    for line in range(count if args.divisor == STD else 0):
        values, _ = add_deviations(
            begin, begin + args.width, zeros, source_of(on_line(first, line)), None, narrow(0.0), 0
        )
        pivots[line] = total(values) * np.float32(1 / args.width)
    for line in range(count):
        pivot = narrow(pivots[line] if args.divisor == STD else 0.0)
        values, products = add_deviations(
            begin, begin + args.width, zeros, source_of(on_line(first, line)), None, pivot, 0
        )
        sums[line], squares[line] = total(values) if args.divisor == STD else 0.0, total(products)


@helper
def measure_block(args: Arguments, first: Row, begin: int, count: int, statistics: Pointer, stride: int) -> None:
    """Short rows take their roots together, in float32. Any for which that is not accurate are then done again."""
    pivots, sums, squares = tables = block_table(), block_table(), block_table()
    is_short = args.width <= NARROW_ROW
    if is_short:
        sum_short_rows(args, first, begin, count, tables)
        offsets = load(sums, 0, count) * (1 / args.width)
        inverse_spreads = inverse_spread_of(args, load(squares, 0, count) - load(sums, 0, count) * offsets, args.width)
        store(statistics, 0, count, inverse_spreads)
        if args.divisor == STD:
            store(statistics, stride, count, load(pivots, 0, count))
            store(statistics, 2 * stride, count, offsets * inverse_spreads * -1.0)
    for line in range(count):
        if not (is_short and is_accurate(1.0, sums[line], squares[line], args.width)):
            centre, statistics[line], offset = standardize(args, advance(source_of(on_line(first, line)), begin))
            if args.divisor == STD:
                statistics[stride + line], statistics[2 * stride + line] = centre, offset


@each_vector
def write_output(column: int, lanes: int, row: Row, later: Row, affine: Affine) -> None:
    if row.prefetches_x:
        prefetch(later.x, column)
    prefetch(later.residual, column)
    prefetch(later.skip, column)
    if row.gates_output:
        prefetch(later.gate, column)
    prefetch_result(row.y, column + PREFETCH_AHEAD, row.streams)
    weighted = with_parameters(row, column, lanes, applied(load(source_of(row), column, lanes), affine))
    z = with_modulation(row, column, lanes, weighted)
    y = finished(row, column, lanes, z, negative_slope_at(row, column, lanes))
    store_result(row.y, column, lanes, y, row.streams)


@parallel
def normalize_rows(worker: int, args: Arguments) -> None:
    (number, end), own = share_of(worker, args.workers, args.rows), block_table()
    following = row_at(args, worker, number)
    while number < end:
        first, count = following, rows_in_block(args, following, number, end)
        following = row_at(args, worker, number + count)
        for group in range(args.groups):
            begin, statistics, stride = group * args.width, own, MOST_BLOCK_ROWS
            if not is_null(args.statistics):  # a backward pass will follow
                statistics, stride = advance(args.statistics, group * args.rows + number), args.groups * args.rows
            if args.has_staged:
                for line in range(count):
                    write_source(begin, begin + args.width, on_line(first, line), on_line(following, line))
            measure_block(args, first, begin, count, statistics, stride)
            for line in range(count):
                affine = affine_at(args, statistics, stride, line)
                write_output(begin, begin + args.width, on_line(first, line), on_line(following, line), affine)
        number += count


def run(args: Arguments) -> int:
    size = arrange_blocks(args, 1)
    memory = allocate(size + SLACK) if args.has_staged else 0
    if args.has_staged and memory == 0:
        return OUT_OF_MEMORY
    args.scratch = floats_at(aligned(memory))
    normalize_rows(args.workers, args)
    free(memory)
    return DONE
