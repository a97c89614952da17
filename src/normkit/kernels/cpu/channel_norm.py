"""LayerNorm over the channels of planar input. Vectors run along positions, so each lane has its own statistics.

A tile is all channels of some positions. `args.statistics` is laid out as for the rowwise kernels, which serve
interleaved input.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from normkit.kernels.cpu.helpers import each_vector, helper
from normkit.kernels.cpu.launch import Launch, address, count_workers, dtype_of, zeroed_scratch
from normkit.kernels.cpu.memory import Pointer, advance, as_float32, load, prefetch, read, store
from normkit.kernels.cpu.pages import is_large, prefer_huge_pages
from normkit.kernels.cpu.pointwise import Coefficients, normalized_at
from normkit.kernels.cpu.record import Arguments, Record
from normkit.kernels.cpu.sums import Sums
from normkit.kernels.cpu.totals import ParameterGradients, padded
from normkit.kernels.cpu.tuning import CHANNEL_NORM_POSITIONS, MAP_ROWS
from normkit.kernels.cpu.vector import LANES, Vector, narrow, square_root, total, where, wide
from normkit.kernels.shapes import ChannelShape, contiguous
from normkit.reference.across import AcrossChannels

RECORD = Record("x weight bias dy result statistics totals sums", "samples channels positions workers pitch", "eps")

_RESULT = RECORD.pointers.index("result")

TILE = CHANNEL_NORM_POSITIONS

Statistics = tuple[Pointer, Pointer, Pointer]  # scale, centre and shift, from a tile's first position on


@helper
def tasks_of(worker: int, args: Arguments) -> range:
    tasks = args.samples * ((args.positions + TILE - 1) // TILE)
    return range(tasks * worker // args.workers, tasks * (worker + 1) // args.workers)


@helper
def locate(task: int, args: Arguments) -> tuple[int, int, Statistics]:
    """The tile's first element, its number of positions, and their statistics."""
    tiles = (args.positions + TILE - 1) // TILE
    sample, position = task // tiles, task % tiles * TILE
    scale, rows = advance(args.statistics, sample * args.positions + position), args.samples * args.positions
    start = sample * args.channels * args.positions + position
    return start, min(TILE, args.positions - position), (scale, advance(scale, rows), advance(scale, 2 * rows))


@helper
def accumulate(table: Pointer, column: int, is_first: bool, value: Vector) -> None:
    store(table, column, LANES, where(is_first, 0.0, load(table, column, LANES)) + value)


@each_vector
def add_deviations(column: int, lanes: int, args: Arguments, start: int, block: int, sums: Pointer) -> None:
    pivot = wide(load(args.x, start + column, lanes))  # in float64, the first channel will do whatever it holds
    first = second = wide(0.0)
    for channel in range(block, min(args.channels, block + MAP_ROWS)):
        deviation = load(args.x, start + channel * args.positions + column, lanes) - pivot
        first += deviation
        second += deviation * deviation
    accumulate(sums, column, block == 0, first)
    accumulate(sums, TILE + column, block == 0, second)


@helper
def affine_at(statistics: Statistics, column: int, lanes: int) -> Coefficients:
    scales, centres, shifts = statistics
    return load(centres, column, lanes), load(scales, column, lanes), load(shifts, column, lanes)


@each_vector
def write_output(
    column: int, lanes: int, args: Arguments, start: int, statistics: Statistics, weight: float, bias: float
) -> None:
    index, affine = start + column, affine_at(statistics, column, lanes)
    prefetch(args.x, index + TILE)
    prefetch(args.result, index + args.positions)
    store(args.result, index, lanes, normalized_at(args.x, index, lanes, affine) * weight + bias)


def forward(first_worker: int, end_worker: int, args: Arguments) -> None:
    channels = args.channels
    for worker in range(first_worker, end_worker):
        sums = advance(args.sums, worker * 2 * TILE)
        for task in tasks_of(worker, args):
            start, count, statistics = locate(task, args)
            for block in range(0, channels, MAP_ROWS):
                add_deviations(0, count, args, start, block, sums)

            scales, centres, shifts = statistics
            for column in range(0, count, LANES):
                lanes, offset = count - column, load(sums, column, LANES) * (1 / channels)
                mean = load(args.x, start + column, lanes) + offset
                variance = load(sums, TILE + column, LANES) * (1 / channels) - offset * offset
                scale = where(channels > 1, 1.0 / square_root(where(variance < 0.0, 0.0, variance) + args.eps), 0.0)
                store(scales, column, lanes, scale)
                store(centres, column, lanes, mean)
                store(shifts, column, lanes, (narrow(mean) - mean) * scale)

            for channel in range(channels):
                weight, bias = read(args.weight, channel, 1.0), read(args.bias, channel, 0.0)
                write_output(0, count, args, start + channel * args.positions, statistics, weight, bias)


@each_vector
def add_gradients(
    column: int, lanes: int, args: Arguments, start: int, statistics: Statistics, block: int, sums: Pointer
) -> None:
    affine = affine_at(statistics, column, lanes)
    gradients = products = narrow(0.0)
    for channel in range(block, min(args.channels, block + MAP_ROWS)):
        index = start + channel * args.positions + column
        gradient = load(args.dy, index, lanes) * read(args.weight, channel, 1.0)
        gradients += gradient
        products += gradient * normalized_at(args.x, index, lanes, affine)
    accumulate(sums, column, block == 0, gradients)
    accumulate(sums, TILE + column, block == 0, products)


@each_vector
def write_input_gradient(
    column: int,
    lanes: int,
    sums: Sums,
    args: Arguments,
    start: int,
    statistics: Statistics,
    means: Pointer,
    weight: float,
) -> Sums:
    """Also add to the channel's gradients of the weight and the bias."""
    index = start + column
    _, scale, _ = affine = affine_at(statistics, column, lanes)
    prefetch(args.x, index + TILE)
    prefetch(args.dy, index + TILE)
    prefetch(args.result, index + args.positions)
    dy, normalized = load(args.dy, index, lanes), normalized_at(args.x, index, lanes, affine)
    centred = dy * weight - load(means, column, LANES)
    store(args.result, index, lanes, (centred - normalized * load(means, TILE + column, LANES)) * scale)
    dweight, dbias = sums
    return dweight + dy * normalized, dbias + dy


def backward(first_worker: int, end_worker: int, args: Arguments) -> None:
    channels, zeros = args.channels, (narrow(0.0), narrow(0.0))
    for worker in range(first_worker, end_worker):
        sums, totals = advance(args.sums, worker * 2 * TILE), advance(args.totals, worker * 2 * args.pitch)
        for task in tasks_of(worker, args):
            start, count, statistics = locate(task, args)
            for block in range(0, channels, MAP_ROWS):
                add_gradients(0, count, args, start, statistics, block, sums)

            means = as_float32(sums)  # the two means take the place of the first table
            for table in (0, TILE):
                for column in range(table, table + count, LANES):
                    store(means, column, LANES, load(sums, column, LANES) * (1 / channels))

            for channel in range(channels):
                first, weight = start + channel * args.positions, read(args.weight, channel, 1.0)
                dweight, dbias = write_input_gradient(0, count, zeros, args, first, statistics, means, weight)
                totals[channel] += total(dweight)
                totals[args.pitch + channel] += total(dbias)


class ChannelNormPlan:
    def __init__(self, options: AcrossChannels, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
        shape = ChannelShape(x)
        self.workers, self.channels, self.rows = count_workers(x.numel()), shape.channels, x.numel() // shape.channels
        self._is_large = is_large(x)
        self.values = {"samples": shape.samples, "channels": shape.channels, "positions": shape.positions}
        self.values |= {"workers": self.workers, "pitch": padded(shape.channels), "eps": options.eps}  # type: ignore[dict-item]
        self.variant = {
            **dict.fromkeys(("x", "dy", "result"), x.dtype),
            **dict.fromkeys(("totals", "sums"), torch.float64),
            "weight": dtype_of(weight),
            "bias": dtype_of(bias),
            "statistics": torch.float32,
        }
        self._gradients: dict[object, ParameterGradients] = {}

    @functools.cached_property
    def _forward(self) -> Launch:
        return Launch(forward, RECORD, self.variant, self.values, self.workers)

    @functools.cached_property
    def _backward(self) -> Launch:
        return Launch(backward, RECORD, self.variant, self.values, self.workers)

    def _run(self, launch: Launch, *tensors: Tensor | None, totals: int = 0) -> None:
        """The tensors are in the order of `RECORD`."""
        if self._is_large:
            prefer_huge_pages(tensors[_RESULT])
        _owner, sums = zeroed_scratch(self.workers * 2 * TILE * 8)
        launch(RECORD.pack_pointers(*map(address, tensors), totals, sums))

    def forward(
        self, for_backward: bool, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        x, weight, bias = contiguous(x, weight, bias)
        y, statistics = x.new_empty(x.shape), x.new_empty((3, self.rows), dtype=torch.float32)
        self._run(self._forward, x, weight, bias, None, y, statistics)
        return y, statistics

    def backward(
        self,
        needs: Sequence[bool],
        dy: Tensor,
        statistics: Tensor,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        if needs not in self._gradients:
            self._gradients[needs] = ParameterGradients(self.channels, self.workers, self.variant, needs[1], needs[2])
        gradients = self._gradients[needs]
        x, weight, bias, dy = contiguous(x, weight, bias, dy.to(x.dtype))
        dx = x.new_empty(x.shape)
        _owner, totals = zeroed_scratch(gradients.bytes)
        self._run(self._backward, x, weight, bias, dy, dx, statistics, totals=totals)
        return dx if needs[0] else None, *gradients.collect(totals, weight, bias)
