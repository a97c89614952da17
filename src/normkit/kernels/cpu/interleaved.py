"""The channelwise steps for the interleaved layout. Vectors run along the channels, so each lane has its own sums.

A tile is a matrix with a row for each position, or for `args.fold` positions where a single one would leave lanes
idle. It is visited in blocks of a few rows, column by column, which keeps a column's sums or coefficients in
registers. Meanwhile the next block is prefetched in address order.
"""

import math

import numpy as np

from normkit.kernels.cpu.activation import activate
from normkit.kernels.cpu.helpers import helper
from normkit.kernels.cpu.memory import Pointer, load, prefetch, read, store, valid_lanes, valid_row
from normkit.kernels.cpu.pooling import repeat_for_fold
from normkit.kernels.cpu.record import Arguments
from normkit.kernels.cpu.schedule import Tile
from normkit.kernels.cpu.sums import count_valid, from_sums
from normkit.kernels.cpu.tuning import MAP_ROWS, PIVOT_ROWS, SUM_ROWS
from normkit.kernels.cpu.vector import LANES, Vector, like, narrow, where, wide


@helper
def rows_of(tile: Tile, positions: int) -> tuple[int, int]:
    """The tile's first position and its end, counted through all samples."""
    return tile.first_sample * positions + tile.first_position, tile.first_sample * positions + tile.end_position


@helper
def next_block(position: int, end: int, channels: int, fold: int, most_rows: int) -> tuple[int, int, int]:
    """The block's number of rows, their width, and the position after it. Leftover positions make one short row."""
    if end - position >= most_rows * fold:
        return most_rows, fold * channels, position + most_rows * fold
    rows = (end - position) // fold
    return (rows, fold * channels, position + rows * fold) if rows > 0 else (1, (end - position) * channels, end)


@helper
def clear_sums(tile: Tile, pitch: int) -> None:
    for column in range(0, pitch, LANES):
        store(tile.first, column, LANES, 0.0)
        store(tile.second, column, LANES, 0.0)


@helper
def fold_sums(tile: Tile, fold: int) -> None:
    for copy in range(1, fold):
        for channel in range(tile.channels):
            tile.first[channel] += tile.first[copy * tile.channels + channel]
            tile.second[channel] += tile.second[copy * tile.channels + channel]


@helper
def sum_deviations(tile: Tile, x: Pointer, mask: Pointer, position: int, end: int, fold: int, zero: Vector) -> None:
    """Add Σ(x − pivot) and Σ(x − pivot)² of each column to the tile's sums, in the precision of `zero`."""
    while position < end:
        rows, width, following = next_block(position, end, tile.channels, fold, SUM_ROWS)
        start, ahead = position * tile.channels, following * tile.channels
        for column in range(0, width, LANES):
            lanes = width - column
            pivot = like(zero, load(tile.pivot, column, lanes))
            first = second = zero
            for row in range(rows):
                prefetch(x, ahead + column * rows + row * LANES)
                deviation = where(
                    valid_row(mask, position + row), load(x, start + row * width + column, lanes) - pivot, 0
                )
                first += deviation
                second += deviation * deviation
            store(tile.first, column, LANES, load(tile.first, column, LANES) + first)
            store(tile.second, column, LANES, load(tile.second, column, LANES) + second)
        position = following


@helper
def choose_pivots(tile: Tile, x: Pointer, mask: Pointer, begin: int, end: int, group_size: int) -> None:
    """The mean of each group over a few positions, spread through the tile."""
    step = max(1, (end - begin) // PIVOT_ROWS) | 1  # odd, so as not to follow one column of an image
    for column in range(0, tile.channels, LANES):
        sampled, count = narrow(0.0), 0
        for position in range(begin + step // 2, end, step):
            if read(mask, position, 1.0):
                sampled += load(x, position * tile.channels + column, tile.channels - column)
                count += 1
        store(tile.pivot, column, LANES, sampled * (1 / max(count, 1)))
    if group_size > 1:
        for first in range(0, tile.channels, group_size):
            pivot = 0.0
            for channel in range(first, first + group_size):
                pivot += tile.pivot[channel]
            for channel in range(first, first + group_size):
                tile.pivot[channel] = pivot / group_size


def moments(tile: Tile, args: Arguments) -> None:
    """The method is that of `sums.py`. If any group needs float64, all get it."""
    begin, end = rows_of(tile, args.positions)
    size = args.group_size
    tile.count[0] = count = count_valid(args.mask, begin, end - begin) * size
    choose_pivots(tile, args.x, args.mask, begin, end, size)

    for attempt in range(2):
        repeat_for_fold(tile.pivot, tile.channels, args.fold)
        clear_sums(tile, args.pitch)
        if attempt == 0:
            sum_deviations(tile, args.x, args.mask, begin, end, args.fold, narrow(0.0))
        else:
            sum_deviations(tile, args.x, args.mask, begin, end, args.fold, wide(0.0))
        fold_sums(tile, args.fold)

        all_accurate = True
        for group in range(tile.channels // size):
            first = second = 0.0
            for channel in range(group * size, (group + 1) * size):
                first += tile.first[channel]
                second += tile.second[channel]
            mean, squares, accurate = from_sums(np.float64(tile.pivot[group * size]), first, second, count)
            tile.first[group], tile.second[group] = mean, squares
            all_accurate &= accurate
        if all_accurate:
            break
        for channel in range(tile.channels):
            mean = tile.first[channel // size]
            tile.pivot[channel] = mean if math.isfinite(mean) else 0.0


def apply(tile: Tile, args: Arguments) -> None:
    position, end = rows_of(tile, args.positions)
    while position < end:
        rows, width, following = next_block(position, end, args.channels, args.fold, MAP_ROWS)
        start, ahead = position * args.channels, following * args.channels
        for column in range(0, width, LANES):
            lanes = width - column
            centre, scale = load(tile.centre, column, LANES), load(tile.scale, column, LANES)
            shift = load(tile.shift, column, LANES)
            for row in range(rows):
                index = start + row * width + column
                prefetch(args.x, ahead + column * rows + row * LANES)
                prefetch(args.skip, ahead + column * rows + row * LANES)
                prefetch(args.y, ahead + column * rows + row * LANES)
                z = (load(args.x, index, lanes) - centre) * scale + shift + load(args.skip, index, lanes)
                y = activate(args.act, z, z, args.slope)[0]
                store(args.y, index, lanes, where(valid_row(args.mask, position + row), y, 0.0))
        position = following


def gradient_sums(tile: Tile, args: Arguments) -> None:
    position, end = rows_of(tile, args.positions)
    clear_sums(tile, args.pitch)
    while position < end:
        rows, width, following = next_block(position, end, args.channels, args.fold, SUM_ROWS)
        start, ahead = position * args.channels, following * args.channels
        for column in range(0, width, LANES):
            lanes = width - column
            centre, scale = load(tile.centre, column, LANES), load(tile.scale, column, LANES)
            shift = load(tile.shift, column, LANES)
            gradients = products = narrow(0.0)
            for row in range(rows):
                index, valid = start + row * width + column, valid_row(args.mask, position + row)
                prefetch(args.x, ahead + column * rows + row * LANES)
                prefetch(args.dy, ahead + column * rows + row * LANES)
                prefetch(args.skip, ahead + column * rows + row * LANES)
                prefetch(args.gated, ahead + column * rows + row * LANES)
                deviation = where(valid, load(args.x, index, lanes) - centre, 0.0)
                z = deviation * scale + shift + load(args.skip, index, lanes)
                dz = where(valid, activate(args.act, z, load(args.dy, index, lanes), args.slope)[1], 0.0)
                store(args.gated, index, lanes, dz)
                gradients += dz
                products += dz * deviation
            exists = valid_lanes(None, 0, lanes)
            store(tile.first, column, LANES, load(tile.first, column, LANES) + where(exists, gradients, 0.0))
            store(tile.second, column, LANES, load(tile.second, column, LANES) + where(exists, products, 0.0))
        position = following
    fold_sums(tile, args.fold)


def input_gradient(tile: Tile, args: Arguments) -> None:
    """dx goes to `args.y`."""
    position, end = rows_of(tile, args.positions)
    while position < end:
        rows, width, following = next_block(position, end, args.channels, args.fold, MAP_ROWS)
        start, ahead = position * args.channels, following * args.channels
        for column in range(0, width, LANES):
            lanes = width - column
            centre, scale = load(tile.centre, column, LANES), load(tile.scale, column, LANES)
            shift, unit = load(tile.shift, column, LANES), load(tile.unit, column, LANES)
            slope, offset = load(tile.slope, column, LANES), load(tile.offset, column, LANES)
            for row in range(rows):
                index, valid = start + row * width + column, valid_row(args.mask, position + row)
                prefetch(args.x, ahead + column * rows + row * LANES)
                prefetch(args.y, ahead + column * rows + row * LANES)
                deviation = load(args.x, index, lanes) - centre
                if args.has_gated:
                    prefetch(args.gated, ahead + column * rows + row * LANES)
                    dz = load(args.gated, index, lanes)
                else:
                    prefetch(args.dy, ahead + column * rows + row * LANES)
                    z = deviation * scale + shift + load(args.skip, index, lanes)
                    dz = activate(args.act, z, load(args.dy, index, lanes), args.slope)[1]
                    store(args.dskip, index, lanes, where(valid, dz, 0.0))
                dx = dz * scale + (deviation * unit * slope + offset) if args.training else dz * scale
                store(args.y, index, lanes, where(valid, dx, 0.0))
        position = following
