"""The channelwise steps for the channels-last layout. Vectors run along the channels, so each lane has its own sums.

A tile is a matrix with a row for each position, or for `args.fold` positions where a single one would leave lanes
idle. It is visited in blocks of a few rows, column by column, which keeps a column's sums or coefficients in
registers. Meanwhile the next block is prefetched in address order. A segment's rows are reached through `args.order`.
"""

import numpy as np

from normkit.backends.cpu.call.arguments import Arguments
from normkit.backends.cpu.channelwise import schedule
from normkit.backends.cpu.channelwise.pointwise import (
    Coefficients,
    add_gradient,
    learns_activation,
    write_input_gradient,
    write_output,
)
from normkit.backends.cpu.channelwise.pooling import repeat_for_fold
from normkit.backends.cpu.channelwise.schedule import Tile
from normkit.backends.cpu.simd.functions import each_vector, helper
from normkit.backends.cpu.simd.memory import (
    Pointer,
    advance,
    load,
    prefetch,
    prefetch_result,
    read,
    store,
    valid_lanes,
    valid_row,
)
from normkit.backends.cpu.simd.vector import LANES, Vector, like, narrow, where, wide
from normkit.backends.cpu.sums import WIDE_ATTEMPTS, add_to, clear, count_valid, from_sums, is_settled, next_pivot
from normkit.backends.cpu.tuning import MAP_ROWS, PIVOT_ROWS, SUM_ROWS

SIGNATURE = schedule.SIGNATURE

Block = tuple[int, int, int, int]  # its first position, its number of rows, their width, and the position after it


@helper
def rows_of(tile: Tile, positions: int) -> tuple[int, int]:
    """The tile's first position and its end, counted through all samples."""
    return tile.first_sample * positions + tile.first_position, tile.first_sample * positions + tile.end_position


@helper
def next_block(position: int, end: int, channels: int, fold: int, most_rows: int) -> Block:
    """Leftover positions make one short row."""
    rows = most_rows if end - position >= most_rows * fold else (end - position) // fold
    if rows == 0:
        return position, 1, (end - position) * channels, end
    return position, rows, fold * channels, position + rows * fold


@helper
def start_of(args: Arguments, position: int) -> int:
    """The position's first element."""
    return (args.order[position] if args.has_segments else position) * args.features


@helper
def element_at(args: Arguments, block: Block, row: int, column: int) -> int:
    position, _, width, _ = block
    if args.has_segments:
        return start_of(args, position + row) + column
    return position * args.features + column + row * width


@helper
def ahead_of(block: Block, column: int, channels: int) -> int:
    """The start of the column's share of the next block, which it prefetches."""
    _, rows, _, following = block
    return following * channels + column * rows


@helper
def coefficients_at(tile: Tile, column: int) -> Coefficients:
    centre, gain = load(tile.centre, column, LANES), load(tile.gain, column, LANES)
    return centre, gain, load(tile.offset, column, LANES), load(tile.prelu, column, LANES)


@helper
def add_lanes(sums: Pointer, column: int, lanes: int, values: Vector) -> None:
    add_to(sums, column, where(valid_lanes(None, 0, lanes), values, 0.0))


@helper
def fold_sums(sums: Pointer, channels: int, fold: int) -> None:
    for copy in range(1, fold):
        for channel in range(channels):
            sums[channel] += sums[copy * channels + channel]


@each_vector
def add_deviations(column: int, lanes: int, tile: Tile, args: Arguments, block: Block, zero: Vector) -> None:
    position, rows, _, _ = block
    ahead = ahead_of(block, column, args.features)
    pivot = like(zero, load(tile.pivot, column, LANES))
    first = second = zero
    for row in range(rows):
        prefetch(args.x, ahead + row * LANES)
        x = load(args.x, element_at(args, block, row, column), lanes)
        deviation = where(valid_row(args.mask, position + row), x - pivot, 0)
        first += deviation
        second += deviation * deviation
    add_lanes(tile.first, column, lanes, first)
    add_lanes(tile.second, column, lanes, second)


@helper
def choose_pivots(tile: Tile, args: Arguments, begin: int, end: int, group_size: int) -> None:
    """The mean of each group over a few positions, spread through the tile."""
    step = max(1, (end - begin) // PIVOT_ROWS) | 1  # odd, so as not to follow one column of an image
    for column in range(0, tile.channels, LANES):
        sampled, count = narrow(0.0), 0
        for position in range(begin + step // 2, end, step):
            if read(args.mask, position, 1.0):
                sampled += load(args.x, start_of(args, position) + column, tile.channels - column)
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
    choose_pivots(tile, args, begin, end, size)

    for attempt in range(1 + WIDE_ATTEMPTS):
        repeat_for_fold(tile.pivot, tile.channels, args.fold)
        clear(tile.first, 2 * args.pitch)  # and `second`
        position = begin
        while position < end:
            _, _, width, position = block = next_block(position, end, args.features, args.fold, SUM_ROWS)
            if attempt == 0:
                add_deviations(0, width, tile, args, block, narrow(0.0))
            else:
                add_deviations(0, width, tile, args, block, wide(0.0))
        fold_sums(tile.first, tile.channels, args.fold)
        fold_sums(tile.second, tile.channels, args.fold)

        all_accurate = True
        for group in range(tile.channels // size):
            first = second = 0.0
            for channel in range(group * size, (group + 1) * size):
                first += tile.first[channel]
                second += tile.second[channel]
            pivot = np.float64(tile.pivot[group * size])
            mean, squares, accurate = from_sums(pivot, first, second, count)
            tile.first[group], tile.second[group] = mean, squares
            all_accurate &= accurate if attempt == 0 else is_settled(pivot, mean, second, squares)
        if all_accurate:
            break
        for channel in range(tile.channels):
            tile.pivot[channel] = next_pivot(tile.first[channel // size])


@each_vector
def apply_to_block(column: int, lanes: int, tile: Tile, args: Arguments, block: Block) -> None:
    position, rows, _, _ = block
    ahead = ahead_of(block, column, args.features)
    coefficients = coefficients_at(tile, column)
    for row in range(rows):
        prefetch(args.x, ahead + row * LANES)
        prefetch(args.skip, ahead + row * LANES)
        prefetch_result(args.y, ahead + row * LANES, args.streams)
        valid = valid_row(args.mask, position + row)
        write_output(args, element_at(args, block, row, column), lanes, valid, coefficients)


def apply(tile: Tile, args: Arguments) -> None:
    position, end = rows_of(tile, args.positions)
    while position < end:
        _, _, width, position = block = next_block(position, end, args.features, args.fold, MAP_ROWS)
        apply_to_block(0, width, tile, args, block)


@each_vector
def add_block(column: int, lanes: int, tile: Tile, args: Arguments, block: Block) -> None:
    position, rows, _, _ = block
    ahead = ahead_of(block, column, args.features)
    coefficients, sums = coefficients_at(tile, column), (narrow(0.0), narrow(0.0), narrow(0.0))
    for row in range(rows):
        prefetch(args.x, ahead + row * LANES)
        prefetch(args.dy, ahead + row * LANES)
        prefetch(args.skip, ahead + row * LANES)
        prefetch(args.dz, ahead + row * LANES)
        valid = valid_row(args.mask, position + row)
        sums = add_gradient(sums, args, element_at(args, block, row, column), lanes, valid, coefficients)
    first, second, third = sums
    add_lanes(tile.first, column, lanes, first)
    add_lanes(tile.second, column, lanes, second)
    if learns_activation(args):
        add_lanes(tile.third, column, lanes, third)


def gradient_sums(tile: Tile, args: Arguments) -> None:
    (position, end), tables = rows_of(tile, args.positions), 3 if learns_activation(args) else 2
    clear(tile.first, tables * args.pitch)
    while position < end:
        _, _, width, position = block = next_block(position, end, args.features, args.fold, SUM_ROWS)
        add_block(0, width, tile, args, block)
    for table in range(tables):
        fold_sums(advance(tile.first, table * args.pitch), tile.channels, args.fold)


@each_vector
def differentiate_block(column: int, lanes: int, tile: Tile, args: Arguments, block: Block) -> None:
    position, rows, _, _ = block
    ahead = ahead_of(block, column, args.features)
    coefficients = coefficients_at(tile, column)
    terms = load(tile.unit, column, LANES), load(tile.dx_factor, column, LANES), load(tile.dx_offset, column, LANES)
    for row in range(rows):
        prefetch(args.x, ahead + row * LANES)
        prefetch_result(args.dx, ahead + row * LANES, args.streams)
        if args.has_dz:
            prefetch(args.dz, ahead + row * LANES)
        else:
            prefetch(args.dy, ahead + row * LANES)
        valid = valid_row(args.mask, position + row)
        write_input_gradient(args, element_at(args, block, row, column), lanes, valid, coefficients, terms)


def input_gradient(tile: Tile, args: Arguments) -> None:
    position, end = rows_of(tile, args.positions)
    while position < end:
        _, _, width, position = block = next_block(position, end, args.features, args.fold, MAP_ROWS)
        differentiate_block(0, width, tile, args, block)
