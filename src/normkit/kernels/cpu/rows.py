"""The kernels of LayerNorm and RMSNorm. Each row is read from memory once; the second pass finds it in the cache."""

import math
from typing import Any

import numpy as np

from normkit.kernels.cpu.helpers import each_vector, helper
from normkit.kernels.cpu.memory import (
    Pointer,
    advance,
    is_null,
    load,
    load_factor,
    prefetch,
    rounded_for,
    stack_floats,
    store,
    valid_lanes,
)
from normkit.kernels.cpu.pointwise import normalized_at
from normkit.kernels.cpu.record import Arguments, Record
from normkit.kernels.cpu.sums import SHORT_RUN, Sums, flushed, measure, sum_of_squares
from normkit.kernels.cpu.totals import add_rows
from normkit.kernels.cpu.tuning import MOST_BLOCK_ROWS, PREFETCH_AHEAD, SHORT_SUM
from normkit.kernels.cpu.vector import LANES, Vector, narrow, where, wide

# `rounded` is never dereferenced: its dtype is that of the option `round_to`.
FORWARD = Record("x weight bias residual y h statistics rounded", sizes="rows width block workers", reals="eps")
BACKWARD = Record(
    "dy x weight dh dx dweight dbias statistics totals recent rounded", sizes="rows width block workers pitch"
)

Affine = tuple[Any, Any, Any]  # a row's centre, scale and shift


@helper
def effective_weight(args: Arguments, column: int, lanes: int) -> Vector:
    weight = load_factor(args.weight, column, lanes)
    return weight + 1.0 if args.unit_offset and args.has_weight else weight


@each_vector
def write_sum(index: int, lanes: int, args: Arguments) -> None:
    prefetch(args.h, index + PREFETCH_AHEAD)
    store(args.h, index, lanes, load(args.x, index, lanes) + load(args.residual, index, lanes))


@each_vector
def write_output(column: int, lanes: int, args: Arguments, start: int, affine: Affine) -> None:
    index = start + column
    prefetch(args.x, index + args.block * args.width)
    prefetch(args.residual, index + args.block * args.width)
    prefetch(args.y, index + PREFETCH_AHEAD)
    normalized = rounded_for(args.rounded, normalized_at(args.h, index, lanes, affine))
    store(args.y, index, lanes, normalized * effective_weight(args, column, lanes) + load(args.bias, column, lanes))


@helper
def standardize(args: Arguments, start: int) -> Affine:
    source, width = advance(args.h, start), args.width  # without a residual, h is x
    if args.centred:
        mean, squares = measure(source, None, width, width, 1, 0, 0)
    else:
        mean, squares = 0.0, sum_of_squares(source, width)
    # A lone element has no spread; a zero scale makes its gradient exactly zero.
    scale = 0.0 if args.centred and width == 1 else 1 / math.sqrt(squares * (1 / width) + args.eps)
    centre = np.float32(mean)
    return centre, scale, (centre - mean) * scale  # the shift is what rounding the mean to float32 lost


@helper
def affine_at(args: Arguments, statistics: Pointer, rows: int, row: int) -> Affine:
    if args.centred:
        return statistics[rows + row], statistics[row], statistics[2 * rows + row]
    return np.float32(0.0), statistics[row], np.float32(-0.0)


def forward(first_worker: int, end_worker: int, args: Arguments) -> None:
    width, end_row = args.width, args.rows * end_worker // args.workers
    own = stack_floats(3 * MOST_BLOCK_ROWS)
    for first_row in range(args.rows * first_worker // args.workers, end_row, args.block):
        count, start = min(args.block, end_row - first_row), first_row * width
        statistics, rows = advance(args.statistics, first_row), args.rows
        if is_null(args.statistics):  # no backward will follow
            statistics, rows = own, MOST_BLOCK_ROWS
        if args.has_residual:
            write_sum(start, start + count * width, args)
        for row in range(count):
            centre, statistics[row], shift = standardize(args, start + row * width)
            if args.centred:
                statistics[rows + row], statistics[2 * rows + row] = centre, shift
        for row in range(count):
            write_output(0, width, args, start + row * width, affine_at(args, statistics, rows, row))


@each_vector
def add_gradient(
    column: int, lanes: int, sums: Sums, args: Arguments, start: int, affine: Affine, recent: Pointer
) -> Sums:
    """Add to the row's Σ g and Σ g·normalized, where g = dy·weight, and to the columns' sums for the parameters."""
    prefetch(args.x, start + column + args.block * args.width)  # dy is left to the second pass: memory works in both
    normalized = where(valid_lanes(None, 0, lanes), normalized_at(args.x, start + column, lanes, affine), 0.0)
    dy = load(args.dy, start + column, lanes)
    gradient = dy * effective_weight(args, column, lanes)
    if args.has_dweight:
        store(recent, column, LANES, load(recent, column, LANES) + dy * rounded_for(args.rounded, normalized))
    if args.has_dbias:
        store(recent, args.pitch + column, LANES, load(recent, args.pitch + column, LANES) + dy)
    gradients, products = sums
    return gradients + gradient, products + gradient * normalized


@each_vector
def write_input_gradient(
    column: int, lanes: int, args: Arguments, start: int, affine: Affine, mean_gradient: float, mean_product: float
) -> None:
    index = start + column
    prefetch(args.dy, index + args.block * args.width)
    prefetch(args.dh, index + PREFETCH_AHEAD)
    prefetch(args.dx, index + PREFETCH_AHEAD)
    gradient = load(args.dy, index, lanes) * effective_weight(args, column, lanes) - mean_gradient
    _, scale, _ = affine
    dx = (gradient - normalized_at(args.x, index, lanes, affine) * mean_product) * scale
    store(args.dx, index, lanes, dx + load(args.dh, index, lanes))


def backward(first_worker: int, end_worker: int, args: Arguments) -> None:
    width, pitch, means = args.width, args.pitch, stack_floats(2 * MOST_BLOCK_ROWS)
    for worker in range(first_worker, end_worker):
        # The weight's sums, then the bias's: those of the last few rows in float32, the rest in float64.
        recent, totals = advance(args.recent, worker * 2 * pitch), advance(args.totals, worker * 2 * pitch)
        first_row, end_row = args.rows * worker // args.workers, args.rows * (worker + 1) // args.workers
        for block in range(first_row, end_row, args.block):
            block_end = min(end_row, block + args.block)
            for row in range(block, block_end):
                affine, gradients, products = affine_at(args, args.statistics, args.rows, row), 0.0, 0.0
                for begin in range(0, width, SHORT_RUN):
                    end = min(width, begin + SHORT_RUN)
                    sums = add_gradient(begin, end, (narrow(0.0), narrow(0.0)), args, row * width, affine, recent)
                    gradients, products = flushed((gradients, products), sums)
                means[row - block] = gradients * (1 / width) if args.centred else 0.0
                means[MOST_BLOCK_ROWS + row - block] = products * (1 / width)
            if args.has_dx:
                for row in range(block, block_end):
                    affine = affine_at(args, args.statistics, args.rows, row)
                    mean_gradient, mean_product = means[row - block], means[MOST_BLOCK_ROWS + row - block]
                    write_input_gradient(0, width, args, row * width, affine, mean_gradient, mean_product)

            if (block_end - first_row) % SHORT_SUM == 0 or block_end == end_row:
                for column in range(0 if args.has_dweight else pitch, 2 * pitch if args.has_dbias else pitch, LANES):
                    store(totals, column, LANES, load(totals, column, LANES) + load(recent, column, LANES))
                    store(recent, column, LANES, 0.0)
    if args.workers == 1 and (args.has_dweight or args.has_dbias):  # which saves a small call its second launch
        add_rows(args.totals, 1, pitch, width, args.dweight, args.dbias)


@each_vector
def write_parameter_gradients(column: int, lanes: int, args: Arguments) -> None:
    dweight = dbias = wide(0.0)
    for first_row in range(0, args.rows, SHORT_SUM):
        products = gradients = narrow(0.0)
        for row in range(first_row, min(args.rows, first_row + SHORT_SUM)):
            index = row * args.width + column
            prefetch(args.x, index + 2 * LANES)
            prefetch(args.dy, index + 2 * LANES)
            normalized = normalized_at(args.x, index, lanes, affine_at(args, args.statistics, args.rows, row))
            dy = load(args.dy, index, lanes)
            products += dy * rounded_for(args.rounded, normalized)
            gradients += dy
        dweight, dbias = dweight + products, dbias + gradients
    store(args.dweight, column, lanes, dweight)
    store(args.dbias, column, lanes, dbias)


def sum_columns(first_worker: int, end_worker: int, args: Arguments) -> None:
    """The parameters' gradients of a few long rows. Each worker takes some columns, and needs no table."""
    share = (args.pitch // LANES + args.workers - 1) // args.workers * LANES
    write_parameter_gradients(min(args.width, first_worker * share), min(args.width, end_worker * share), args)
