"""Local Response Norm, one kernel for both layouts.

A tile is all channels of some positions: a matrix whose rows are channels (planar) or positions (interleaved). Its
squares go to a zero-padded float32 table in which the next channel is always `step` entries away. Each window is
summed afresh, because a sliding sum would carry a large value's rounding error into its small neighbours.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from normkit.kernels.cpu.elementary import exp2, log2
from normkit.kernels.cpu.helpers import helper
from normkit.kernels.cpu.launch import Launch, address, count_workers, zeroed_scratch
from normkit.kernels.cpu.memory import Pointer, advance, load, prefetch, store
from normkit.kernels.cpu.pages import is_large, prefer_huge_pages
from normkit.kernels.cpu.record import Arguments, Record
from normkit.kernels.cpu.totals import padded
from normkit.kernels.cpu.tuning import ACROSS_TILE_ELEMENTS
from normkit.kernels.cpu.vector import LANES, Vector, where
from normkit.kernels.shapes import ChannelShape
from normkit.reference.across import LocalResponse

RECORD = Record(
    "x dy result scratch",
    sizes="samples channels positions tile_positions workers size step pitch table",
    reals="factor beta k",
)

_LEAST_NORMAL = 2.0**-126


@helper
def window_sum(table: Pointer, first: int, size: int, step: int) -> Vector:
    window = load(table, first, LANES)
    for offset in range(1, size):
        window += load(table, first + offset * step, LANES)
    return window


def respond(first_worker: int, end_worker: int, args: Arguments) -> None:
    """The output or, given `dy`, the input's gradient."""
    size, step, pitch = args.size, args.step, args.pitch
    tiles = (args.positions + args.tile_positions - 1) // args.tile_positions
    tasks = args.samples * tiles
    squares = advance(args.scratch, first_worker * 3 * args.table + size * step)
    ratios, direct = advance(squares, args.table), advance(squares, 2 * args.table)
    for task in range(tasks * first_worker // args.workers, tasks * end_worker // args.workers):
        start, position = task // tiles * args.channels * args.positions, task % tiles * args.tile_positions
        count = min(args.tile_positions, args.positions - position)
        if args.interleaved:
            start, rows, columns, stride = start + position * args.channels, count, args.channels, args.channels
            ahead = count * args.channels
        else:
            start, rows, columns, stride, ahead = start + position, args.channels, count, args.positions, count

        for row in range(rows):
            for column in range(0, columns, LANES):
                x = load(args.x, start + row * stride + column, columns - column)
                store(squares, row * pitch + column, LANES, x * x)

        for row in range(rows):
            for column in range(0, columns, LANES):
                index, cell, lanes = start + row * stride + column, row * pitch + column, columns - column
                prefetch(args.x, index + ahead)
                prefetch(args.dy, index + ahead)
                divisor = args.k + args.factor * window_sum(squares, cell - size // 2 * step, size, step)
                # NaN unless the divisor is finite and normal.
                power = where(divisor >= _LEAST_NORMAL, exp2(log2(divisor) * -args.beta) + divisor * 0.0, math.nan)
                if args.has_dy:
                    scaled = load(args.dy, index, lanes) * power
                    store(direct, cell, LANES, scaled)
                    store(ratios, cell, lanes, scaled * load(args.x, index, lanes) / divisor)
                else:
                    store(args.result, index, lanes, load(args.x, index, lanes) * power)

        if args.has_dy:
            for row in range(rows):
                for column in range(0, columns, LANES):
                    index, cell, lanes = start + row * stride + column, row * pitch + column, columns - column
                    # The channels whose windows hold this one: the window, mirrored.
                    through = window_sum(ratios, cell - (size - 1) // 2 * step, size, step)
                    indirect = load(args.x, index, lanes) * through * (2 * args.factor * args.beta)
                    store(args.result, index, lanes, load(direct, cell, LANES) - indirect)


class LocalResponsePlan:
    def __init__(self, options: LocalResponse, x: Tensor) -> None:
        self.shape = shape = ChannelShape(x)
        size = min(options.size, 2 * shape.channels + 1)  # a wider window holds only more padding
        tile_positions = padded(min(shape.positions, ACROSS_TILE_ELEMENTS // shape.channels + 1))
        if shape.interleaved:
            step, pitch, rows = 1, padded(shape.channels + size), tile_positions
        else:
            step, pitch, rows = tile_positions, tile_positions, shape.channels
        table = padded(rows * pitch + 2 * size * step + LANES)
        self.workers = count_workers(x.numel())
        self.scratch_bytes = self.workers * 3 * table * 4
        self.values = {
            "samples": shape.samples,
            "channels": shape.channels,
            "positions": shape.positions,
            "tile_positions": tile_positions,
            "workers": self.workers,
            "size": size,
            "step": step,
            "pitch": pitch,
            "table": table,
            "factor": options.alpha / options.size,
            "beta": options.beta,
            "k": options.k,
        }
        self._launches: dict[torch.dtype | None, Launch] = {}

    def _run(self, x: Tensor, dy: Tensor | None) -> Tensor:
        x, dy, key = self.shape.dense(x), self.shape.dense(dy), None if dy is None else dy.dtype
        if key not in self._launches:
            variant = {"x": x.dtype, "dy": key, "result": x.dtype, "scratch": torch.float32}
            variant |= {"interleaved": self.shape.interleaved}
            self._launches[key] = Launch(respond, RECORD, variant, self.values, self.workers)
        result = self.shape.empty(x, x.dtype)
        if is_large(x):
            prefer_huge_pages(result)
        _owner, scratch = zeroed_scratch(self.scratch_bytes)
        self._launches[key](RECORD.pack_pointers(x.data_ptr(), address(dy), result.data_ptr(), scratch))
        return result

    def forward(self, for_backward: bool, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._run(x, None), x.new_empty(0)

    def backward(self, needs: Sequence[bool], dy: Tensor, statistics: Tensor, x: Tensor) -> tuple[Tensor]:
        return (self._run(x, dy),)
