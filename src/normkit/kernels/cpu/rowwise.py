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
    store,
    valid_lanes,
)
from normkit.kernels.cpu.pages import is_large, prefer_huge_pages
from normkit.kernels.cpu.record import Arguments, Record
from normkit.kernels.cpu.sums import SHORT_RUN, Sums, measure, sum_of_squares
from normkit.kernels.cpu.totals import ParameterGradients, add_rows, padded
from normkit.kernels.cpu.tuning import PREFETCH_AHEAD, SHORT_SUM
from normkit.kernels.cpu.vector import LANES, Vector, narrow, total, where
from normkit.kernels.shapes import RowwiseShape, allocator, contiguous
from normkit.reference.rowwise import Rowwise

# `rounded` is never dereferenced: its dtype is that of the option `round_to`.
FORWARD = Record("x weight bias residual y h statistics rounded", sizes="rows width workers", reals="eps")
BACKWARD = Record("dy x weight dh dx dweight dbias statistics totals recent rounded", sizes="rows width workers pitch")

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
    prefetch(args.x, index + args.width)
    prefetch(args.residual, index + args.width)
    prefetch(args.y, index + PREFETCH_AHEAD)
    normalized = rounded_for(args.rounded, normalized_at(args.h, index, lanes, affine))
    store(args.y, index, lanes, normalized * effective_weight(args, column, lanes) + load(args.bias, column, lanes))


def forward(first_worker: int, end_worker: int, args: Arguments) -> None:
    width = args.width
    for row in range(args.rows * first_worker // args.workers, args.rows * end_worker // args.workers):
        start = row * width
        if args.has_residual:
            write_sum(start, start + width, args)

        source = advance(args.h, start)  # without a residual, h is x
        if args.centred:
            mean, squares = measure(source, None, width, width, 1, 0, 0)
        else:
            mean, squares = 0.0, sum_of_squares(source, width)
        # A lone element has no spread; a zero scale makes its gradient exactly zero.
        scale = 0.0 if args.centred and width == 1 else 1 / math.sqrt(squares * (1 / width) + args.eps)
        centre = np.float32(mean)
        shift = (centre - mean) * scale if args.centred else -0.0  # what rounding the mean to float32 lost
        if not is_null(args.statistics):
            args.statistics[row] = scale
            if args.centred:
                args.statistics[args.rows + row], args.statistics[2 * args.rows + row] = centre, shift
        write_output(0, width, args, start, (centre, scale, shift))


@each_vector
def add_gradient(
    column: int, lanes: int, sums: Sums, args: Arguments, start: int, affine: Affine, recent: Pointer
) -> Sums:
    """Add to the row's Σ g and Σ g·normalized, where g = dy·weight, and to the columns' sums for the parameters."""
    prefetch(args.x, start + column + args.width)  # and dy in the second pass, so that memory is busy in both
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
    prefetch(args.dy, index + args.width)
    prefetch(args.dh, index + PREFETCH_AHEAD)
    prefetch(args.dx, index + PREFETCH_AHEAD)
    gradient = load(args.dy, index, lanes) * effective_weight(args, column, lanes) - mean_gradient
    dx = (gradient - normalized_at(args.x, index, lanes, affine) * mean_product) * affine[1]
    store(args.dx, index, lanes, dx + load(args.dh, index, lanes))


def backward(first_worker: int, end_worker: int, args: Arguments) -> None:
    width, pitch = args.width, args.pitch
    for worker in range(first_worker, end_worker):
        # The weight's sums, then the bias's: those of the last few rows in float32, the rest in float64.
        recent, totals = advance(args.recent, worker * 2 * pitch), advance(args.totals, worker * 2 * pitch)
        first_row, end_row = args.rows * worker // args.workers, args.rows * (worker + 1) // args.workers
        for row in range(first_row, end_row):
            centre = args.statistics[args.rows + row] if args.centred else np.float32(0.0)
            shift = args.statistics[2 * args.rows + row] if args.centred else np.float32(-0.0)
            affine, start = (centre, args.statistics[row], shift), row * width

            gradients = products = 0.0
            for begin in range(0, width, SHORT_RUN):
                end = min(width, begin + SHORT_RUN)
                sums = add_gradient(begin, end, (narrow(0.0), narrow(0.0)), args, start, affine, recent)
                gradients, products = gradients + total(sums[0]), products + total(sums[1])
            if args.has_dx:
                mean_gradient = gradients * (1 / width) if args.centred else 0.0
                write_input_gradient(0, width, args, start, affine, mean_gradient, products * (1 / width))

            if (row - first_row + 1) % SHORT_SUM == 0 or row + 1 == end_row:
                for column in range(0 if args.has_dweight else pitch, 2 * pitch if args.has_dbias else pitch, LANES):
                    store(totals, column, LANES, load(totals, column, LANES) + load(recent, column, LANES))
                    store(recent, column, LANES, 0.0)
    if args.workers == 1:  # which saves a small call its second launch
        add_rows(args.totals, 1, pitch, width, args.dweight, args.dbias)


class RowwisePlan:
    def __init__(
        self, options: Rowwise, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
    ) -> None:
        self.shape = shape = RowwiseShape(options, x, weight, bias, residual)
        self.workers = min(shape.rows, count_workers(x.numel()))
        self.values = {"rows": shape.rows, "width": shape.width, "workers": self.workers, "eps": options.eps}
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
        self._backward: dict[object, tuple[Launch, ParameterGradients]] = {}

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
        launch, gradients = self._backward.get((needs, dy.dtype)) or self._plan_backward(needs, dy.dtype)
        if not self.shape.is_dense:
            x, weight, bias, dh = contiguous(x, weight, bias, dh)
        dy = dy.contiguous()
        dx = torch.empty_like(x) if needs[0] else None
        dweight = torch.empty_like(weight) if needs[1] else None
        dbias = torch.empty_like(bias) if needs[2] else None
        if self._is_large:
            prefer_huge_pages(dx)
        _owner, totals = zeroed_scratch(gradients.bytes * 3 // 2)
        launch(
            BACKWARD.pack_pointers(
                dy.data_ptr(),
                x.data_ptr(),
                0 if weight is None else weight.data_ptr(),
                0 if dh is None else dh.data_ptr(),
                0 if dx is None else dx.data_ptr(),
                0 if dweight is None else dweight.data_ptr(),
                0 if dbias is None else dbias.data_ptr(),
                statistics.data_ptr(),
                totals,
                totals + gradients.bytes,
                0,
            )
        )
        if self.workers > 1:
            gradients.add_up(totals, dweight, dbias)
        return dx, dweight, dbias, None

    def _plan_backward(self, needs: Sequence[bool], dy_dtype: torch.dtype) -> tuple[Launch, ParameterGradients]:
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
        planned = self._backward[needs, dy_dtype] = (
            Launch(backward, BACKWARD, variant, values, self.workers),
            ParameterGradients(self.shape.width, self.workers, self.variant, needs[1], needs[2]),
        )
        return planned
