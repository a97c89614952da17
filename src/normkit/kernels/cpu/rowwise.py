"""LayerNorm and RMSNorm. Each row is read from memory once; the second pass finds it in the cache."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normkit.kernels.cpu.helpers import each_vector, helper
from normkit.kernels.cpu.launch import Launch, count_workers, dtype_of, zeroed_scratch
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
from normkit.kernels.cpu.pages import is_large, prefer_huge_pages
from normkit.kernels.cpu.record import Arguments, Record
from normkit.kernels.cpu.sums import SHORT_RUN, Sums, measure, sum_of_squares
from normkit.kernels.cpu.totals import ParameterGradients, add_rows, padded
from normkit.kernels.cpu.tuning import (
    BLOCK_ELEMENTS,
    ELEMENTS_PER_WORKER,
    FEW_ROWS,
    MOST_BLOCK_ROWS,
    PREFETCH_AHEAD,
    SHORT_SUM,
)
from normkit.kernels.cpu.vector import LANES, Vector, narrow, total, where, wide
from normkit.kernels.shapes import RowwiseShape, allocator, contiguous
from normkit.reference.rowwise import Rowwise

# `rounded` is never dereferenced: its dtype is that of the option `round_to`.
FORWARD = Record("x weight bias residual y h statistics rounded", sizes="rows width block workers", reals="eps")
BACKWARD = Record(
    "dy x weight dh dx dweight dbias statistics totals recent rounded", sizes="rows width block workers pitch"
)

_Backward = tuple[list[Launch], int, ParameterGradients | None]  # launches, the table's bytes, and what adds it up
Affine = tuple[Any, Any, Any]  # a row's centre, scale and shift


@helper
def effective_weight(args: Arguments, column: int, lanes: int) -> Vector:
    weight = load_factor(args.weight, column, lanes)
    return weight + 1.0 if args.unit_offset and args.has_weight else weight


@helper
def normalized_at(x: Pointer, index: int, lanes: int, affine: Affine) -> Vector:
    centre, scale, shift = affine
    return (load(x, index, lanes) - centre) * scale + shift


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
def affine_of(args: Arguments, statistics: Pointer, rows: int, row: int) -> Affine:
    if args.centred:
        return statistics[rows + row], statistics[row], statistics[2 * rows + row]
    return np.float32(0.0), statistics[row], np.float32(-0.0)


def forward(first_worker: int, end_worker: int, args: Arguments) -> None:
    width, end_row = args.width, args.rows * end_worker // args.workers
    own = stack_floats(3 * MOST_BLOCK_ROWS)
    for first_row in range(args.rows * first_worker // args.workers, end_row, args.block):
        count, start = min(args.block, end_row - first_row), first_row * width
        statistics, rows = (
            (own, MOST_BLOCK_ROWS) if is_null(args.statistics) else (advance(args.statistics, first_row), args.rows)
        )
        if args.has_residual:
            write_sum(start, start + count * width, args)
        for row in range(count):
            centre, statistics[row], shift = standardize(args, start + row * width)
            if args.centred:
                statistics[rows + row], statistics[2 * rows + row] = centre, shift
        for row in range(count):
            write_output(0, width, args, start + row * width, affine_of(args, statistics, rows, row))


@each_vector
def add_gradient(
    column: int, lanes: int, sums: Sums, args: Arguments, start: int, affine: Affine, recent: Pointer
) -> Sums:
    """Add to the row's Σ g and Σ g·normalized, where g = dy·weight, and to the columns' sums for the parameters."""
    prefetch(
        args.x, start + column + args.block * args.width
    )  # and dy in the second pass, so that memory is busy in both
    normalized = where(valid_lanes(None, 0, lanes), normalized_at(args.x, start + column, lanes, affine), 0.0)
    dy = load(args.dy, start + column, lanes)
    gradient = dy * effective_weight(args, column, lanes)
    if args.has_dweight:
        store(recent, column, LANES, load(recent, column, LANES) + dy * rounded_for(args.rounded, normalized))
    if args.has_dbias:
        store(recent, args.pitch + column, LANES, load(recent, args.pitch + column, LANES) + dy)
    return sums[0] + gradient, sums[1] + gradient * normalized


@each_vector
def write_input_gradient(
    column: int, lanes: int, args: Arguments, start: int, affine: Affine, mean_gradient: float, mean_product: float
) -> None:
    index = start + column
    prefetch(args.dy, index + args.block * args.width)
    prefetch(args.dh, index + PREFETCH_AHEAD)
    prefetch(args.dx, index + PREFETCH_AHEAD)
    gradient = load(args.dy, index, lanes) * effective_weight(args, column, lanes) - mean_gradient
    dx = (gradient - normalized_at(args.x, index, lanes, affine) * mean_product) * affine[1]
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
                affine, gradients, products = affine_of(args, args.statistics, args.rows, row), 0.0, 0.0
                for begin in range(0, width, SHORT_RUN):
                    end = min(width, begin + SHORT_RUN)
                    sums = add_gradient(begin, end, (narrow(0.0), narrow(0.0)), args, row * width, affine, recent)
                    gradients, products = gradients + total(sums[0]), products + total(sums[1])
                means[row - block] = gradients * (1 / width) if args.centred else 0.0
                means[MOST_BLOCK_ROWS + row - block] = products * (1 / width)
            if args.has_dx:
                for row in range(block, block_end):
                    affine = affine_of(args, args.statistics, args.rows, row)
                    write_input_gradient(
                        0, width, args, row * width, affine, means[row - block], means[MOST_BLOCK_ROWS + row - block]
                    )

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
            normalized = normalized_at(args.x, index, lanes, affine_of(args, args.statistics, args.rows, row))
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


class RowwisePlan:
    def __init__(
        self, options: Rowwise, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
    ) -> None:
        self.shape = shape = RowwiseShape(options, x, weight, bias, residual)
        self.workers = min(shape.rows, count_workers(x.numel()))
        self.values = {"rows": shape.rows, "width": shape.width, "workers": self.workers, "eps": options.eps}
        self.values["block"] = min(MOST_BLOCK_ROWS, 1 << max(0, (BLOCK_ELEMENTS // shape.width).bit_length() - 1))
        self.variant = {
            "x": x.dtype,
            "weight": dtype_of(weight),
            "bias": dtype_of(bias),
            "rounded": None if options.round_to == torch.float32 else options.round_to,
            "statistics": torch.float32,
            "centred": options.centred,
            "unit_offset": options.unit_offset,
        }
        self.residual_dtype, self._is_large = dtype_of(residual), is_large(x)
        self._empty_statistics = allocator(x, torch.float32, *shape.statistics)
        self._forward: Launch | None = None
        self._backward: dict[object, _Backward] = {}

    def forward(
        self, for_backward: bool, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        shape = self.shape
        if self._forward is None:
            variant = {**self.variant, "residual": self.residual_dtype, "h": shape.h_dtype, "y": shape.y_dtype}
            self._forward = Launch(forward, FORWARD, variant, self.values, self.workers)
        if not shape.is_dense:
            x, weight, bias, residual = contiguous(x, weight, bias, residual)
        y = torch.empty_like(x) if shape.y_dtype is x.dtype else torch.empty_like(x, dtype=shape.y_dtype)
        h = x if residual is None else torch.empty_like(x, dtype=shape.h_dtype)
        statistics = self._empty_statistics() if for_backward else None
        if self._is_large:
            prefer_huge_pages(y, None if residual is None else h)
        self._forward(
            FORWARD.pack_pointers(
                x.data_ptr(),
                0 if weight is None else weight.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                0 if residual is None else residual.data_ptr(),
                y.data_ptr(),
                h.data_ptr(),
                0 if statistics is None else statistics.data_ptr(),
                0,
            )
        )
        return (y, statistics) if residual is None else (y, statistics, h)

    def backward(
        self,
        needs: Sequence[bool],
        dy: Tensor,
        statistics: Tensor,
        x: Tensor,
        weight: Any,
        bias: Any,
        dh: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        """`x` is the tensor that was normalized, and `dh` the gradient that reached it directly."""
        launches, table_bytes, gradients = self._backward.get((needs, dy.dtype)) or self._plan_backward(needs, dy.dtype)
        if not self.shape.is_dense:
            x, weight, bias, dh = contiguous(x, weight, bias, dh)
        dy = dy.contiguous()
        dx = torch.empty_like(x) if needs[0] else None
        dweight = torch.empty_like(weight) if needs[1] else None
        dbias = torch.empty_like(bias) if needs[2] else None
        if self._is_large:
            prefer_huge_pages(dx)
        _owner, totals = zeroed_scratch(table_bytes * 3 // 2)
        pointers = BACKWARD.pack_pointers(
            dy.data_ptr(),
            x.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            0 if dh is None else dh.data_ptr(),
            0 if dx is None else dx.data_ptr(),
            0 if dweight is None else dweight.data_ptr(),
            0 if dbias is None else dbias.data_ptr(),
            statistics.data_ptr(),
            totals,
            totals + table_bytes,
            0,
        )
        for launch in launches:
            launch(pointers)
        if gradients is not None:
            gradients.add_up(totals, dweight, dbias)
        return dx, dweight, dbias, None

    def _plan_backward(self, needs: Sequence[bool], dy_dtype: torch.dtype) -> _Backward:
        variant = {
            **self.variant,
            "dy": dy_dtype,
            "dh": self.residual_dtype,
            "dx": self.variant["x"] if needs[0] else None,
            "totals": torch.float64,
            "recent": torch.float32,
            "dweight": self.variant["weight"] if needs[1] else None,
            "dbias": self.variant["bias"] if needs[2] else None,
        }
        values = {**self.values, "pitch": padded(self.shape.width)}
        elements, planned = self.shape.rows * self.shape.width, None
        workers = count_workers(elements)
        if not (needs[1] or needs[2]) or (self.shape.rows < FEW_ROWS * workers and elements >= 2 * ELEMENTS_PER_WORKER):
            by_rows = variant | {"dweight": None, "dbias": None}
            launches = [Launch(backward, BACKWARD, by_rows, values, self.workers)] if needs[0] else []
            if needs[1] or needs[2]:
                launches.append(Launch(sum_columns, BACKWARD, variant, values | {"workers": workers}, workers))
            planned = launches, 0, None
        else:
            gradients = ParameterGradients(self.shape.width, self.workers, self.variant, needs[1], needs[2])
            launch = Launch(backward, BACKWARD, variant, values, self.workers)
            planned = [launch], gradients.bytes, gradients if self.workers > 1 else None
        self._backward[needs, dy_dtype] = planned
        return planned
