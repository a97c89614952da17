"""Summing the gradient of an operand that several rows share: a weight, or one sample's modulation.

A *segment* is the `span` consecutive rows that share one set of values. Each worker adds its rows to a float32 table,
and that to a float64 one before it grows long. A segment that lies within one worker's rows is written out at its end.
Of any other, a worker keeps its *head*, the part of a segment that began before its rows, and its *tail*, the part of
one that goes on after them. Those are merged when all workers are done.
"""

from normkit.backends.cpu.call.arguments import share_of
from normkit.backends.cpu.rowwise.cursor import Row, each_reduced_gradient
from normkit.backends.cpu.simd.functions import helper
from normkit.backends.cpu.simd.memory import Pointer, advance, as_float64, load, store
from normkit.backends.cpu.simd.vector import LANES
from normkit.backends.cpu.sums import add_to, clear
from normkit.backends.cpu.tuning import SHORT_SUM


@helper
def totals_of(sums: Pointer, pitch: int, is_head: bool) -> Pointer:
    return as_float64(advance(sums, pitch if is_head else 3 * pitch))


@each_reduced_gradient
def begin_sums(_: Pointer, sums: Pointer, span: int, row: Row, first: int, end: int) -> None:
    """For the worker with the rows from `first` to `end`."""
    clear(sums, row.pitch)
    if first % span != 0:
        clear(totals_of(sums, row.pitch, True), row.pitch)
    if (span > SHORT_SUM or end % span != 0) and (end - 1) // span * span >= first:
        clear(totals_of(sums, row.pitch, False), row.pitch)


@each_reduced_gradient
def move_sums(
    gradient: Pointer, sums: Pointer, span: int, row: Row, first: int, done: int, is_due: bool, end: int
) -> None:
    """After each block, with `done` the number of the row after it. `is_due` comes every SHORT_SUM rows at most."""
    start, is_short = 0 if span == row.rows else (done - 1) // span * span, span <= SHORT_SUM
    closes, totals = done == start + span, totals_of(sums, row.pitch, start < first)
    if closes and start >= first:
        for column in range(0, row.features, LANES):
            if is_short:
                store(gradient, column, row.features - column, load(sums, column, LANES))
            else:
                store(gradient, column, row.features - column, load(totals, column, LANES) + load(sums, column, LANES))
                store(totals, column, LANES, 0.0)
            store(sums, column, LANES, 0.0)
    elif closes or done == end or (is_due and not is_short):
        for column in range(0, row.features, LANES):
            add_to(totals, column, load(sums, column, LANES))
            store(sums, column, LANES, 0.0)


@each_reduced_gradient
def merge_head(gradient: Pointer, sums: Pointer, span: int, row: Row, worker: int) -> None:
    """Adds the worker's head to the tail of the one that began the segment. Call it for each worker in order."""
    first, end = share_of(worker, row.workers, row.rows)
    start = first // span * span
    if start < first:
        opener = ((start + 1) * row.workers - 1) // row.rows
        head = totals_of(sums, row.pitch, True)
        tail = totals_of(advance(sums, (opener - worker) * row.scratch_size), row.pitch, False)
        for column in range(0, row.features, LANES):
            add_to(tail, column, load(head, column, LANES))
            if start + span <= end:
                store(gradient, column, row.features - column, load(tail, column, LANES))
