"""LayerNorm over the channels of planar input. Vectors run along positions, so each lane has its own statistics.

A tile is all channels of some positions. `args.statistics` is laid out as for the rowwise kernels, which serve
interleaved input.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from normkit.kernels.cpu.helpers import helper
from normkit.kernels.cpu.launch import Launch, address, count_workers, dtype_of, zeroed_scratch
from normkit.kernels.cpu.memory import Pointer, advance, as_float32, load, prefetch, read, store
from normkit.kernels.cpu.pages import is_large, prefer_huge_pages
from normkit.kernels.cpu.record import Arguments, Record
from normkit.kernels.cpu.totals import ParameterGradients, padded
from normkit.kernels.cpu.tuning import CHANNEL_NORM_POSITIONS, MAP_ROWS
from normkit.kernels.cpu.vector import LANES, Vector, narrow, square_root, total, where, wide
from normkit.kernels.shapes import ChannelShape, contiguous
from normkit.reference.across import AcrossChannels

RECORD = Record("x weight bias dy result statistics totals sums", "samples channels positions workers pitch", "eps")

_RESULT = RECORD.pointers.index("result")

TILE = CHANNEL_NORM_POSITIONS


@helper
def tasks_of(worker: int, args: Arguments) -> range:
    tasks = args.samples * ((args.positions + TILE - 1) // TILE)
    return range(tasks * worker // args.workers, tasks * (worker + 1) // args.workers)


@helper
def locate(task: int, args: Arguments) -> tuple[int, int, Pointer, Pointer, Pointer]:
    """The tile's first element, its number of positions, and their scale, centre and shift."""
    tiles = (args.positions + TILE - 1) // TILE
    sample, position = task // tiles, task % tiles * TILE
    scale, rows = advance(args.statistics, sample * args.positions + position), args.samples * args.positions
    start = sample * args.channels * args.positions + position
    return start, min(TILE, args.positions - position), scale, advance(scale, rows), advance(scale, 2 * rows)


@helper
def accumulate(table: Pointer, column: int, is_first: bool, value: Vector) -> None:
    store(table, column, LANES, where(is_first, 0.0, load(table, column, LANES)) + value)


def forward(first_worker: int, end_worker: int, args: Arguments) -> None:
    channels, stride = args.channels, args.positions
    for worker in range(first_worker, end_worker):
        firsts, seconds = advance(args.sums, worker * 2 * TILE), advance(args.sums, (worker * 2 + 1) * TILE)
        for task in tasks_of(worker, args):
            start, count, scales, centres, shifts = locate(task, args)
            # In float64, the first channel is a good enough pivot whatever it holds.
            for block in range(0, channels, MAP_ROWS):
                for column in range(0, count, LANES):
                    pivot = wide(load(args.x, start + column, count - column))
                    first = second = wide(0.0)
                    for channel in range(block, min(channels, block + MAP_ROWS)):
                        deviation = load(args.x, start + channel * stride + column, count - column) - pivot
                        first += deviation
                        second += deviation * deviation
                    accumulate(firsts, column, block == 0, first)
                    accumulate(seconds, column, block == 0, second)

            for column in range(0, count, LANES):
                lanes, offset = count - column, load(firsts, column, LANES) / channels
                mean = load(args.x, start + column, lanes) + offset
                variance = load(seconds, column, LANES) / channels - offset * offset
                scale = where(channels > 1, 1.0 / square_root(where(variance < 0.0, 0.0, variance) + args.eps), 0.0)
                store(scales, column, lanes, scale)
                store(centres, column, lanes, mean)
                store(shifts, column, lanes, (narrow(mean) - mean) * scale)

            for channel in range(channels):
                weight, bias = read(args.weight, channel, 1.0), read(args.bias, channel, 0.0)
                for column in range(0, count, LANES):
                    index, lanes = start + channel * stride + column, count - column
                    prefetch(args.x, index + TILE)
                    deviation = load(args.x, index, lanes) - load(centres, column, lanes)
                    normalized = deviation * load(scales, column, lanes) + load(shifts, column, lanes)
                    store(args.result, index, lanes, normalized * weight + bias)


def backward(first_worker: int, end_worker: int, args: Arguments) -> None:
    channels, stride = args.channels, args.positions
    for worker in range(first_worker, end_worker):
        gradients, products = advance(args.sums, worker * 2 * TILE), advance(args.sums, (worker * 2 + 1) * TILE)
        means, totals = as_float32(gradients), advance(args.totals, worker * 2 * args.pitch)
        for task in tasks_of(worker, args):
            start, count, scales, centres, shifts = locate(task, args)
            for block in range(0, channels, MAP_ROWS):
                for column in range(0, count, LANES):
                    lanes = count - column
                    scale, shift = load(scales, column, lanes), load(shifts, column, lanes)
                    centre = load(centres, column, lanes)
                    gradient_sum = product_sum = narrow(0.0)
                    for channel in range(block, min(channels, block + MAP_ROWS)):
                        index = start + channel * stride + column
                        gradient = load(args.dy, index, lanes) * read(args.weight, channel, 1.0)
                        gradient_sum += gradient
                        product_sum += gradient * ((load(args.x, index, lanes) - centre) * scale + shift)
                    accumulate(gradients, column, block == 0, gradient_sum)
                    accumulate(products, column, block == 0, product_sum)

            # The two means, as float32, take the place of the first table.
            for column in range(0, count, LANES):
                store(means, column, LANES, load(gradients, column, LANES) / channels)
            for column in range(0, count, LANES):
                store(means, TILE + column, LANES, load(products, column, LANES) / channels)

            for channel in range(channels):
                weight = read(args.weight, channel, 1.0)
                dweight = dbias = narrow(0.0)
                for column in range(0, count, LANES):
                    index, lanes = start + channel * stride + column, count - column
                    prefetch(args.x, index + TILE)
                    prefetch(args.dy, index + TILE)
                    scale, dy = load(scales, column, lanes), load(args.dy, index, lanes)
                    deviation = load(args.x, index, lanes) - load(centres, column, lanes)
                    normalized = deviation * scale + load(shifts, column, lanes)
                    dweight += dy * normalized
                    dbias += dy
                    centred = dy * weight - load(means, column, LANES)
                    store(args.result, index, lanes, (centred - normalized * load(means, TILE + column, LANES)) * scale)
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
