"""The norm of `channel_norm.py`, with two running sums along time: forwards for the statistics, and back for dx.

A worker takes its tiles in order, and carries the sums in float64. Where workers share a sample, each first adds up
what the others will need of its part.
"""

from normkit.backends.cpu.across import channel_norm
from normkit.backends.cpu.across.channel_norm import (
    TILE,
    add_deviations,
    add_up,
    allocate_for_backward,
    allocate_scratch,
    locate,
    place_for_statistics,
    store_mean_terms,
    store_statistics,
    sum_gradients,
    write_input_gradients,
    write_outputs,
)
from normkit.backends.cpu.call.arguments import Arguments, free, share_of
from normkit.backends.cpu.call.records import DONE, OUT_OF_MEMORY
from normkit.backends.cpu.simd.functions import helper, parallel, routine
from normkit.backends.cpu.simd.memory import Pointer, advance, load, read, store
from normkit.backends.cpu.simd.vector import LANES, Vector, lane_numbers, square_root, where, wide
from normkit.backends.cpu.sums import Totals
from normkit.backends.cpu.tuning import MAP_ROWS

SIGNATURE = channel_norm.SIGNATURE


@helper
def tasks_of(worker: int, args: Arguments) -> tuple[int, int]:
    return share_of(worker, args.workers, args.samples * args.tiles)


@helper
def scan(scratch: Pointer, begin: int, end: int, step: int, sums: Totals) -> Totals:
    """Turns the scratch's two tables into running sums."""
    first, second = sums
    for column in range(begin, end, step):
        first = scratch[column] = first + scratch[column]
        second = scratch[TILE + column] = second + scratch[TILE + column]
    return first, second


@helper
def carried(args: Arguments, sample: int, begin: int, end: int, is_backward: bool) -> Totals:
    """What those workers have added up for the sample."""
    first = second = 0.0
    for worker in range(begin, end):
        first_task, end_task = tasks_of(worker, args)
        if (first_task if is_backward else end_task - 1) // args.tiles == sample:
            first, second = first + args.carries[2 * worker], second + args.carries[2 * worker + 1]
    return first, second


@helper
def pivot_of(args: Arguments, sample: int) -> float:
    if read(args.state, sample, 0.0) > 0:
        return read(args.state, args.samples + sample, 0.0)
    return read(args.x, sample * args.features * args.positions, 0.0)


@helper
def counts_at(args: Arguments, task: int, column: int) -> Vector:
    """The values so far, at each position of a vector."""
    sample, position = task // args.tiles, task % args.tiles * TILE + column
    return (lane_numbers() + (position + 1)) * args.features + read(args.state, sample, 0.0)


@routine
def sum_deviations(args: Arguments, scratch: Pointer, task: int, sums: Totals) -> Totals:
    """The running Σ(x − pivot) and Σ(x − pivot)² of a tile."""
    sample, start, count, _ = locate(task, args)
    for block in range(0, args.features, MAP_ROWS):
        add_deviations(0, count, args, start, block, scratch, wide(0.0))
    for column in range(0, count, LANES):  # each position has had a pivot of its own
        shift = wide(load(args.x, start + column, count - column)) - pivot_of(args, sample)
        first = load(scratch, column, LANES)
        moved = first + shift * args.features
        store(scratch, column, LANES, moved)
        store(scratch, TILE + column, LANES, load(scratch, TILE + column, LANES) + shift * (first + moved))
    return scan(scratch, 0, count, 1, sums)


@parallel
def sum_last_parts(worker: int, args: Arguments) -> None:
    (first_task, end_task), sums = tasks_of(worker, args), (0.0, 0.0)
    for task in range(max(first_task, end_task - end_task % args.tiles), end_task):
        sums = sum_deviations(args, advance(args.scratch, worker * args.scratch_size), task, sums)
    args.carries[2 * worker], args.carries[2 * worker + 1] = sums


@helper
def write_next_state(args: Arguments, sample: int, sums: Totals) -> None:
    (first, second), count = sums, read(args.state, sample, 0.0) + args.features * args.positions
    variance = (second - first * first / count) / count
    args.next_state[sample] = count
    args.next_state[args.samples + sample] = pivot_of(args, sample) + first / count
    args.next_state[2 * args.samples + sample] = 0.0 if variance < 0 else variance


@parallel
def normalize_tiles(worker: int, args: Arguments) -> None:
    scratch, (first_task, end_task) = advance(args.scratch, worker * args.scratch_size), tasks_of(worker, args)
    sums = 0.0, 0.0
    for task in range(first_task, end_task):
        sample, _, count, row = locate(task, args)
        if task == first_task or task % args.tiles == 0:
            first, second = carried(args, sample, 0, worker, False)
            sums = first, second + read(args.state, sample, 0.0) * read(args.state, 2 * args.samples + sample, 0.0)
        sums, statistics = sum_deviations(args, scratch, task, sums), place_for_statistics(args, scratch, row)
        for column in range(0, count, LANES):
            share = 1.0 / counts_at(args, task, column)
            offset = load(scratch, column, LANES) * share
            variance = load(scratch, TILE + column, LANES) * share - offset * offset
            inverse_spread = 1.0 / square_root(where(variance < 0.0, 0.0, variance) + args.eps)
            store_statistics(args, statistics, column, count - column, offset + pivot_of(args, sample), inverse_spread)
        write_outputs(args, scratch, task, statistics)
        if (task + 1) % args.tiles == 0:
            write_next_state(args, sample, sums)


@helper
def standardization_at(args: Arguments, row: int, lanes: int) -> tuple[Vector, Vector]:
    """The mean, with what its rounding lost, and the inverse spread."""
    inverse_spread = wide(load(args.statistics, row, lanes))
    correction = load(args.statistics, 2 * args.rows + row, lanes)
    return load(args.statistics, args.rows + row, lanes) - correction / inverse_spread, inverse_spread


@routine
def sum_later_gradients(args: Arguments, scratch: Pointer, task: int, sums: Totals) -> Totals:
    """A value x acts on the statistics of its own and all later positions, by −(first + second·x)."""
    _, _, count, row = locate(task, args)
    sum_gradients(args, scratch, task)
    for column in range(0, count, LANES):
        mean, inverse_spread = standardization_at(args, row + column, count - column)
        share = inverse_spread / counts_at(args, task, column)
        second = load(scratch, TILE + column, LANES) * inverse_spread * share
        store(scratch, column, LANES, load(scratch, column, LANES) * share - second * mean)
        store(scratch, TILE + column, LANES, second)
    return scan(scratch, count - 1, -1, -1, sums)


@parallel
def sum_first_parts(worker: int, args: Arguments) -> None:
    (first_task, end_task), sums = tasks_of(worker, args), (0.0, 0.0)
    for task in range(min(end_task, first_task + -first_task % args.tiles) - 1, first_task - 1, -1):
        sums = sum_later_gradients(args, advance(args.scratch, worker * args.scratch_size), task, sums)
    args.carries[2 * worker], args.carries[2 * worker + 1] = sums


@parallel
def differentiate_tiles(worker: int, args: Arguments) -> None:
    scratch, (first_task, end_task) = advance(args.scratch, worker * args.scratch_size), tasks_of(worker, args)
    sums = 0.0, 0.0
    for task in range(end_task - 1, first_task - 1, -1):
        sample, _, count, row = locate(task, args)
        if task == end_task - 1 or (task + 1) % args.tiles == 0:
            sums = carried(args, sample, worker + 1, args.workers, True)
        sums = sum_later_gradients(args, scratch, task, sums)
        for column in range(0, count, LANES):
            mean, inverse_spread = standardization_at(args, row + column, count - column)
            first, second, spread = (
                load(scratch, column, LANES),
                load(scratch, TILE + column, LANES),
                1.0 / inverse_spread,
            )
            store_mean_terms(scratch, column, ((first + second * mean) * spread, second * spread * spread))
        write_input_gradients(args, scratch, task, worker)


def forward(args: Arguments) -> int:
    memory = allocate_scratch(args, 0, 0)
    if memory == 0:
        return OUT_OF_MEMORY
    if args.samples % args.workers:
        sum_last_parts(args.workers, args)
    normalize_tiles(args.workers, args)
    free(memory)
    return DONE


def backward(args: Arguments) -> int:
    memory = allocate_for_backward(args)
    if memory == 0:
        return OUT_OF_MEMORY
    args.next_tile = -TILE
    if args.samples % args.workers:
        sum_first_parts(args.workers, args)
    differentiate_tiles(args.workers, args)
    add_up(args)
    free(memory)
    return DONE
