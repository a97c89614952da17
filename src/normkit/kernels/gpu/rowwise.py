"""LayerNorm and RMSNorm. A row is read once and stays on chip.

For a row too wide for that, a first kernel loops over it to take its sums, and the main kernel then works on tiles.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from normkit.kernels.gpu.launch import Device, power_of_two, warps_for
from normkit.kernels.gpu.memory import Block, Pointer, Size, inverse_root, load, rounded_for, store
from normkit.kernels.gpu.tuning import LONGEST_ROW_BYTES, MOST_STEPS, ROWWISE_PROGRAMS, TILE
from normkit.kernels.shapes import RowwiseShape, contiguous
from normkit.reference.rowwise import Rowwise

_ROUNDINGS = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


@triton.jit
def _rounded(values: Block, ROUND_TO: tl.constexpr) -> Block:
    if ROUND_TO == "bfloat16":
        values = values.to(tl.bfloat16).to(tl.float32)
    elif ROUND_TO == "float16":
        values = values.to(tl.float16).to(tl.float32)
    return values


@triton.jit
def _weights(weight: Pointer, columns: Block, width: Size, UNIT_OFFSET: tl.constexpr) -> Block:
    values = load(weight, columns, columns < width, 1.0)
    if UNIT_OFFSET and weight is not None:
        values += 1.0
    return values


@triton.jit
def _summed_input(x: Pointer, residual: Pointer, h: Pointer, offsets: Block, inside: Block) -> Block:
    values = load(x, offsets, inside)
    if residual is not None:
        values = rounded_for(h, values + load(residual, offsets, inside))
    return values


@triton.jit
def _scale(variance: Block, width: Size, eps: float, CENTRED: tl.constexpr) -> Block:
    scale = inverse_root(variance, eps)
    if CENTRED:  # a lone element has no spread; a zero scale makes its gradient exactly zero
        scale = tl.where(width == 1, 0.0, scale)
    return scale


@triton.jit
def _saved(statistics: Pointer, row: Block, rows: Size, CENTRED: tl.constexpr) -> tuple[Block, Block, Block]:
    """Scale, centre and shift."""
    scale = load(statistics, row, row < rows)
    centre, shift = tl.zeros_like(scale), tl.zeros_like(scale)
    if CENTRED:
        centre, shift = load(statistics, row + rows, row < rows), load(statistics, row + rows + rows, row < rows)
    return scale, centre, shift


@triton.jit
def wide_statistics(
    x: Pointer, residual: Pointer, h: Pointer, statistics: Pointer, rows: Size, width: Size, eps: float,
    CENTRED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Merges the moments of a row's tiles in float64, as Chan et al. do."""
    row = tl.program_id(0).to(tl.int64)
    mean, squares = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values = _summed_input(x, residual, h, row * width + columns, columns < width)
        if CENTRED:
            count = tl.cast(tl.minimum(width - start, COLUMNS), tl.float64)
            pivot = (tl.sum(values) / count).to(tl.float32)
            values = tl.where(columns < width, values - pivot, 0.0)
            remainder = tl.sum(values) / count
            difference = pivot + remainder - mean
            mean += difference * (count / (start + count))
            squares += count * (difference * difference * (start / (start + count)) - remainder * remainder)
        squares += tl.sum(values * values)
    scale = _scale(tl.where(squares < 0, 0.0, squares) / width, width, eps, CENTRED)
    tl.store(statistics + row, scale.to(tl.float32))
    if CENTRED:
        tl.store(statistics + row + rows, mean.to(tl.float32))
        tl.store(statistics + row + rows + rows, ((mean.to(tl.float32) - mean) * scale).to(tl.float32))


@triton.jit
def forward(
    x: Pointer, weight: Pointer, bias: Pointer, residual: Pointer, y: Pointer, h: Pointer, statistics: Pointer,
    rows: Size, width: Size, eps: float,
    CENTRED: tl.constexpr, UNIT_OFFSET: tl.constexpr, ROUND_TO: tl.constexpr,
    FITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLUMNS)
    row = (program // tiles * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (program % tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    offsets, inside = row * width + columns, (row < rows) & (columns < width)
    values = _summed_input(x, residual, h, offsets, inside)
    store(h, offsets, inside, values)

    if FITS:
        count = tl.cast(width, tl.float32)
        if CENTRED:  # in two parts, because the rounding of the mean alone can exceed the spread of offset data
            centre = tl.sum(values, 1, keep_dims=True) / count
            values = tl.where(inside, values - centre, 0.0)
            remainder = tl.div_rn(tl.sum(values, 1, keep_dims=True), count)
            values = tl.where(inside, values - remainder, 0.0)
        scale = _scale(tl.sum(values * values, 1, keep_dims=True) / count, width, eps, CENTRED)
        normalized = values * scale
        store(statistics, row, row < rows, scale)
        if CENTRED:
            store(statistics, row + rows, row < rows, centre)
            store(statistics, row + rows + rows, row < rows, -remainder * scale)
    else:
        scale, centre, shift = _saved(statistics, row, rows, CENTRED)
        normalized = (values - centre) * scale + shift
    weighted = _rounded(normalized, ROUND_TO) * _weights(weight, columns, width, UNIT_OFFSET)
    store(y, offsets, inside, weighted + load(bias, columns, columns < width))


@triton.jit
def wide_sums(
    dy: Pointer, x: Pointer, weight: Pointer, statistics: Pointer, means: Pointer, rows: Size, width: Size,
    CENTRED: tl.constexpr, UNIT_OFFSET: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    scale, centre, shift = _saved(statistics, row, rows, CENTRED)
    gradients, products = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        offsets, inside = row * width + columns, columns < width
        gradient = load(dy, offsets, inside) * _weights(weight, columns, width, UNIT_OFFSET)
        gradients += tl.sum(gradient)
        products += tl.sum(gradient * tl.where(inside, (load(x, offsets, inside) - centre) * scale + shift, 0.0))
    tl.store(means + row, (gradients / width).to(tl.float32))
    tl.store(means + row + rows, (products / width).to(tl.float32))


@triton.jit
def backward(
    dy: Pointer, x: Pointer, weight: Pointer, dh: Pointer, statistics: Pointer, means: Pointer,
    dx: Pointer, weight_sums: Pointer, bias_sums: Pointer, rows: Size, width: Size, steps: Size,
    CENTRED: tl.constexpr, UNIT_OFFSET: tl.constexpr, ROUND_TO: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes `steps` tiles down one strip of columns, and leaves its sums for `add_up`."""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLUMNS)
    part, columns = program // tiles, (program % tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    weights = _weights(weight, columns, width, UNIT_OFFSET)
    dweight, dbias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(steps):
        row = ((part * steps + step) * ROWS + tl.arange(0, ROWS))[:, None]
        offsets, inside = row * width + columns, (row < rows) & (columns < width)
        scale, centre, shift = _saved(statistics, row, rows, CENTRED)
        upstream = load(dy, offsets, inside)
        normalized = tl.where(inside, (load(x, offsets, inside) - centre) * scale + shift, 0.0)
        dweight += upstream * _rounded(normalized, ROUND_TO)
        dbias += upstream
        gradient = upstream * weights
        if means is None:
            mean_gradient = tl.sum(gradient, 1, keep_dims=True) / width
            mean_product = tl.sum(gradient * normalized, 1, keep_dims=True) / width
        else:
            mean_gradient, mean_product = load(means, row, row < rows), load(means, row + rows, row < rows)
        if CENTRED:
            gradient -= mean_gradient
        store(dx, offsets, inside, (gradient - normalized * mean_product) * scale + load(dh, offsets, inside))
    store(weight_sums, part * width + columns, columns < width, tl.sum(dweight, 0, keep_dims=True))
    store(bias_sums, part * width + columns, columns < width, tl.sum(dbias, 0, keep_dims=True))


@triton.jit
def add_up(
    weight_sums: Pointer, bias_sums: Pointer, dweight: Pointer, dbias: Pointer, parts: Size, width: Size,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    weights, biases = tl.zeros((COLUMNS,), tl.float64), tl.zeros((COLUMNS,), tl.float64)
    for start in range(0, parts, ROWS):
        part = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        offsets, inside = part * width + columns[None, :], (part < parts) & (columns[None, :] < width)
        weights += tl.sum(load(weight_sums, offsets, inside), 0)
        biases += tl.sum(load(bias_sums, offsets, inside), 0)
    store(dweight, columns, columns < width, weights)
    store(dbias, columns, columns < width, biases)


class RowwisePlan:
    def __init__(
        self, options: Rowwise, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
    ) -> None:
        self.shape = shape = RowwiseShape(options, x, weight, bias, residual)
        self.device, self.eps = Device(x.device), float(options.eps)
        self.fits = shape.width * shape.h_dtype.itemsize <= LONGEST_ROW_BYTES
        columns = power_of_two(shape.width, LONGEST_ROW_BYTES if self.fits else TILE)
        rows = power_of_two(shape.rows, max(1, TILE // columns))
        self.row_tiles, self.column_tiles = triton.cdiv(shape.rows, rows), triton.cdiv(shape.width, columns)
        self.sizes = shape.rows, shape.width
        self.wide = {"CENTRED": options.centred, "COLUMNS": columns, "num_warps": warps_for(rows * columns)}
        self.constants = {**self.wide, "UNIT_OFFSET": options.unit_offset, "ROWS": rows}
        self.constants["ROUND_TO"] = _ROUNDINGS.get(options.round_to)  # type: ignore[arg-type,assignment]
        wanted_parts = triton.cdiv(ROWWISE_PROGRAMS * self.device.processors, self.column_tiles)
        self.steps = min(MOST_STEPS, triton.cdiv(self.row_tiles, wanted_parts))

    def forward(
        self, for_backward: bool, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        shape, launch = self.shape, self.device.launch
        x, weight, bias, residual = contiguous(x, weight, bias, residual)
        y = x.new_empty(x.shape, dtype=shape.y_dtype)
        h = None if residual is None else x.new_empty(x.shape, dtype=shape.h_dtype)
        statistics = x.new_empty(shape.statistics, dtype=torch.float32) if for_backward or not self.fits else None
        if not self.fits:
            launch(wide_statistics, shape.rows, x, residual, h, statistics, *self.sizes, self.eps, **self.wide)
        tensors = x, weight, bias, residual, y, h, statistics
        launch(
            forward,
            self.row_tiles * self.column_tiles,
            *tensors,
            *self.sizes,
            self.eps,
            FITS=self.fits,
            **self.constants,
        )
        return (y, statistics) if h is None else (y, statistics, h)

    def backward(
        self,
        needs: Sequence[bool],
        dy: Tensor,
        statistics: Tensor,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        dh: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        (rows, width), launch, parts = self.sizes, self.device.launch, triton.cdiv(self.row_tiles, self.steps)
        dy, x, weight, dh = contiguous(dy, x, weight, dh)
        dx, dweight, dbias = (
            t.new_empty(t.shape) if t is not None and need else None
            for t, need in zip((x, weight, bias), needs, strict=False)
        )
        sums = [statistics.new_empty((parts, width)) if need else None for need in needs[1:3]]
        means = None if self.fits else statistics.new_empty((2, rows))
        if not self.fits:
            offset = self.constants["UNIT_OFFSET"]
            launch(wide_sums, rows, dy, x, weight, statistics, means, rows, width, UNIT_OFFSET=offset, **self.wide)
        tensors = dy, x, weight, dh, statistics, means, dx, *sums
        launch(backward, parts * self.column_tiles, *tensors, rows, width, self.steps, **self.constants)
        if needs[1] or needs[2]:
            block = power_of_two(parts, 64)
            columns = power_of_two(width, TILE // block)
            launch(
                add_up, triton.cdiv(width, columns), *sums, dweight, dbias, parts, width, ROWS=block, COLUMNS=columns
            )
        return dx, dweight, dbias, None
