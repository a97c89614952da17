"""Moments in one read, for planes and for wide rows: float32 while the data streams, and float64 to merge the parts.

A tile has four axes. The first holds the loads of one thread, and the last the values of one load. `ACROSS` tells that
those values belong to different channels; then axis 1 holds the lanes that share a channel, and otherwise axis 2.

A lane's moments are its count, a pivot that is one of its values, its mean's distance from that, and its squared
deviations. `partial` is (4, cells, entries): the count, a centre, the mean's distance from that, and the variance.
"""

import triton
import triton.language as tl

from normkit.backends.triton import tuning
from normkit.backends.triton.memory import Block, Pointer, Size, load_wide

# A lane holds its squares divided by this, so that they overflow no sooner than those of one step.
_STEPS = tl.constexpr(float(tuning.MOST_STEPS))


@triton.jit
def thread_sum(values: Block, valid: Block, ACROSS: tl.constexpr) -> Block:
    """Over the valid values that one thread holds of one channel, so that no threads exchange any."""
    if ACROSS:
        values = tl.where(valid, values, 0.0)
    elif valid.shape[3] == 1:
        values = tl.where(valid, tl.sum(values, 3, keep_dims=True), 0.0)
    else:
        values = tl.sum(tl.where(valid, values, 0.0), 3, keep_dims=True)
    return tl.sum(values, 0, keep_dims=True)


@triton.jit
def lane_sum(values: Block, ACROSS: tl.constexpr) -> Block:
    return tl.sum(values, 1 if ACROSS else 2, keep_dims=True)


@triton.jit
def _inverse(count: Block) -> Block:
    """Without a division: the hardware's estimate of the inverse root, squared, and a step of Newton's method."""
    root = tl.rsqrt(count)
    estimate = root * root
    return estimate + estimate * (1 - count * estimate)


@triton.jit
def absorbed(
    moments: tl.tuple, values: Block, valid: Block, counts: Block, pivots: Block, ACROSS: tl.constexpr
) -> tl.tuple:
    """The lanes' moments with one more tile, whose deviations are taken from the new mean so that nothing cancels.

    `counts` has the number of valid values in each load. `pivots` marks some of them, at least one for each lane.
    """
    before, pivot, mean, squares = moments
    added = tl.sum(counts, 0, keep_dims=True).to(tl.float32)
    largest = tl.max(tl.where(pivots, values, -float("inf")), 0, keep_dims=True)
    pivot = tl.where(before == 0, largest if ACROSS else tl.max(largest, 3, keep_dims=True), pivot)
    values -= pivot
    move = (thread_sum(values, valid, ACROSS) - added * mean) * _inverse(tl.maximum(before + added, 1.0))
    mean += move
    values -= mean
    squares += (thread_sum(values * values, valid, ACROSS) + before * move * move) * (1 / _STEPS)
    return before + added, pivot, mean, squares


@triton.jit
def leave_moments(
    partial: Pointer, entry: Block, exists: Block, table: Size, moments: tl.tuple, ACROSS: tl.constexpr
) -> None:
    """Merges the lanes of each channel. `table` is the length of one row of `partial`."""
    counts, pivot, mean, squares = moments
    count = lane_sum(counts, ACROSS)
    share = 1 / tl.maximum(count, 1.0)
    centre = tl.max(tl.where(counts > 0, pivot + mean, -float("inf")), 1 if ACROSS else 2, keep_dims=True)
    means = tl.where(counts > 0, pivot - centre + mean, 0.0)
    rest = lane_sum(counts * share * means, ACROSS)
    variance = lane_sum(squares * (share * _STEPS) + counts * share * (means - rest) * (means - rest), ACROSS)
    tl.store(partial + entry, count, exists)
    tl.store(partial + table + entry, tl.where(count > 0, centre, 0.0), exists)
    tl.store(partial + 2 * table + entry, rest, exists)
    tl.store(partial + 3 * table + entry, variance, exists)


@triton.jit
def table_cells(program: Block, cells: Size, TABLE: tl.tuple) -> tuple[Block, Block]:
    """A program's cells, as a column, and which of them exist."""
    cell = program * TABLE.cells + tl.arange(0, TABLE.cells)[:, None]
    return cell, cell < cells


@triton.jit
def _entries(partial: Pointer, offsets: Block, inside: Block, table: Size) -> tuple[Block, Block]:
    """Their counts and means."""
    mean = load_wide(partial + table, offsets, inside) + load_wide(partial + 2 * table, offsets, inside)
    return load_wide(partial, offsets, inside), mean


@triton.jit
def merged(
    partial: Pointer, cell: Block, exists: Block, cells: Size, entries: Size, TABLE: tl.tuple
) -> tuple[Block, Block, Block]:
    """The count, mean and biased variance of each cell."""
    table, entry = cells * entries, tl.arange(0, TABLE.entries)[None, :]
    counts = tl.zeros((TABLE.cells, TABLE.entries), tl.float64)
    totals, squares = counts, counts
    for start in range(0, entries, TABLE.entries):
        added, means = _entries(partial, cell * entries + start + entry, exists & (start + entry < entries), table)
        counts += added
        totals += added * means
    count = tl.sum(counts, 1, keep_dims=True)
    mean = tl.sum(totals, 1, keep_dims=True) / tl.maximum(count, 1.0)
    for start in range(0, entries, TABLE.entries):
        offsets, inside = cell * entries + start + entry, exists & (start + entry < entries)
        added, means = _entries(partial, offsets, inside, table)
        squares += added * (load_wide(partial + 3 * table, offsets, inside) + (means - mean) * (means - mean))
    return count, mean, tl.sum(squares, 1, keep_dims=True) / tl.maximum(count, 1.0)
