"""Local Response Norm, one kernel for both layouts.

A tile is all channels of some positions: a matrix whose rows are channels (planar) or positions (channels-last). Its
squares go to a zero-padded float32 table in which the next channel is always `step` entries away. Each window is
summed afresh, because a sliding sum would carry a large value's rounding error into its small neighbours.
"""

import math

from normkit.backends.cpu.call.arguments import (
    FLOATS,
    SLACK,
    Arguments,
    Signature,
    aligned,
    allocate_zeros,
    floats_at,
    free,
    padded,
    share_of,
)
from normkit.backends.cpu.call.records import DONE, OUT_OF_MEMORY, REFUSED
from normkit.backends.cpu.simd.elementary import exp2, log2
from normkit.backends.cpu.simd.functions import helper, parallel
from normkit.backends.cpu.simd.memory import Pointer, advance, load, prefetch, store
from normkit.backends.cpu.simd.record import WORD
from normkit.backends.cpu.simd.vector import LANES, Vector, where
from normkit.backends.cpu.tuning import ACROSS_TILE_ELEMENTS

SIGNATURE = Signature(dict.fromkeys(("window", "tile_positions", "step", "pitch", "table"), WORD) | {"scratch": FLOATS})

_LEAST_NORMAL = 2.0**-126


@helper
def window_sum(table: Pointer, first: int, size: int, step: int) -> Vector:
    window = load(table, first, LANES)
    for offset in range(1, size):
        window += load(table, first + offset * step, LANES)
    return window


@parallel
def respond(worker: int, args: Arguments) -> None:
    """The output or, given `dy`, the input's gradient."""
    size, step, pitch, factor = args.window, args.step, args.pitch, args.alpha / args.size
    tiles = (args.positions + args.tile_positions - 1) // args.tile_positions
    first_task, end_task = share_of(worker, args.workers, args.samples * tiles)
    squares = advance(args.scratch, worker * 3 * args.table + size * step)
    ratios, direct = advance(squares, args.table), advance(squares, 2 * args.table)
    for task in range(first_task, end_task):
        start, position = task // tiles * args.features * args.positions, task % tiles * args.tile_positions
        count = min(args.tile_positions, args.positions - position)
        if args.is_channels_last:
            start, rows, columns, stride = start + position * args.features, count, args.features, args.features
            ahead = count * args.features
        else:
            start, rows, columns, stride, ahead = start + position, args.features, count, args.positions, count

        for row in range(rows):
            for column in range(0, columns, LANES):
                x = load(args.x, start + row * stride + column, columns - column)
                store(squares, row * pitch + column, LANES, x * x)

        for row in range(rows):
            for column in range(0, columns, LANES):
                index, cell, lanes = start + row * stride + column, row * pitch + column, columns - column
                prefetch(args.x, index + ahead)
                prefetch(args.dy, index + ahead)
                divisor = args.k + factor * window_sum(squares, cell - size // 2 * step, size, step)
                # NaN unless the divisor is finite and normal.
                power = where(divisor >= _LEAST_NORMAL, exp2(log2(divisor) * -args.beta) + divisor * 0.0, math.nan)
                if args.has_dy:
                    scaled = load(args.dy, index, lanes) * power
                    store(direct, cell, LANES, scaled)
                    store(ratios, cell, lanes, scaled * load(args.x, index, lanes) / divisor)
                else:
                    store(args.y, index, lanes, load(args.x, index, lanes) * power)

        if args.has_dy:
            for row in range(rows):
                for column in range(0, columns, LANES):
                    index, cell, lanes = start + row * stride + column, row * pitch + column, columns - column
                    # The channels whose windows hold this one: the window, mirrored.
                    through = window_sum(ratios, cell - (size - 1) // 2 * step, size, step)
                    indirect = load(args.x, index, lanes) * through * (2 * factor * args.beta)
                    store(args.dx, index, lanes, load(direct, cell, LANES) - indirect)


def run(args: Arguments) -> int:
    if args.rank < 3:
        return REFUSED
    window = args.window = min(args.size, 2 * args.features + 1)  # a wider one holds only more padding
    positions = args.tile_positions = padded(min(args.positions, ACROSS_TILE_ELEMENTS // args.features + 1))
    if args.is_channels_last:
        args.step, args.pitch, rows = 1, padded(args.features + window), positions
    else:
        args.step, args.pitch, rows = positions, positions, args.features
    args.table = padded(rows * args.pitch + 2 * window * args.step + LANES)
    memory = allocate_zeros(4 * args.workers * 3 * args.table + SLACK, 1)
    if memory == 0:
        return OUT_OF_MEMORY
    args.scratch = floats_at(aligned(memory))
    respond(args.workers, args)
    free(memory)
    return DONE
