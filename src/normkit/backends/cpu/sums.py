"""Mean and variance in one pass: fast in float32 where that is provably accurate, again in float64 where not.

Deviations from a pivot, and their squares, are summed in short float32 runs that are merged in float64, so the error
does not grow with length. The two sums show afterwards whether the pivot was near the mean. If it was not (it was an
outlier, or the data is constant) or the squares left float32's range, the same code runs again on float64 vectors.
"""

import math
from typing import Any

import numpy as np

from normkit.backends.cpu.simd.functions import each_vector, helper
from normkit.backends.cpu.simd.memory import Pointer, advance, load, prefetch, read, store, valid_lanes
from normkit.backends.cpu.simd.vector import LANES, Vector, count_lanes, like, narrow, total, where, wide
from normkit.backends.cpu.tuning import SHORT_SUM

SHORT_RUN = SHORT_SUM * LANES
_LEAST_SQUARE = 1e-30  # a mean square below this has lost digits to underflow

Sums = tuple[Vector, Vector]
Totals = tuple[float, float]
# The length of each, their number, the steps between them in x and in the mask, and how far ahead to prefetch.
Runs = tuple[int, int, int, int, int]

WIDE_ATTEMPTS = 2  # the first has no pivot if float32 overflowed


@helper
def clear(table: Pointer, pitch: int) -> None:
    for column in range(0, pitch, LANES):
        store(table, column, LANES, 0.0)


@helper
def add_to(table: Pointer, column: int, values: Vector) -> None:
    """Lanes beyond the row must hold zero."""
    store(table, column, LANES, load(table, column, LANES) + values)


@helper
def count_valid(mask: Pointer, start: int, length: int) -> int:
    if mask is None:
        return length
    count = 0
    for index in range(0, length, LANES):
        count += count_lanes(valid_lanes(mask, start + index, length - index))
    return count


@helper
def is_in_range(pivot: float, first: float, second: float, count: int) -> bool:
    """Whether float32 could hold the squares. Data that is all zero, as padding is, needs no second look."""
    return count * _LEAST_SQUARE <= second < math.inf or pivot == first == second == 0


@helper
def count_in_range(squares: Vector, count: int) -> int:
    """The lanes whose sum of `count` squares float32 could hold."""
    return count_lanes(squares + squares * 0.0 >= count * _LEAST_SQUARE)


@helper
def is_accurate(pivot: float, first: float, second: float, count: int) -> bool:
    """Whether the centred sum of squares keeps all but two bits of its precision."""
    return first * first <= 0.75 * count * second and is_in_range(pivot, first, second, count)


@helper
def from_sums(pivot: float, first: float, second: float, count: int) -> tuple[float, float, bool]:
    """The mean, the centred sum of squares, and whether that is accurate."""
    offset = first * (1 / count) if count > 0 else 0.0
    squares = second - first * offset
    return pivot + offset, 0.0 if squares < 0 else squares, is_accurate(pivot, first, second, count)


@helper
def flushed(totals: Totals, sums: Sums) -> Totals:
    (first, second), (firsts, seconds) = totals, sums
    return first + total(firsts), second + total(seconds)


@helper
def flush_if_due(totals: Totals, sums: Sums, pending: int, length: int) -> tuple[Totals, Sums, int]:
    """Call after each run of `length` elements. The sums move to the totals if another would make them too long."""
    vectors = (length + LANES - 1) // LANES
    if pending + 2 * vectors <= SHORT_SUM:
        return totals, sums, pending + vectors
    first, second = sums
    return flushed(totals, sums), (like(first, 0.0), like(second, 0.0)), 0


@each_vector
def _add_deviations(index: int, lanes: int, sums: Any, x: Pointer, mask: Pointer, pivot: Vector, ahead: int) -> Any:
    prefetch(x, index + ahead)
    deviation = where(valid_lanes(mask, index, lanes), load(x, index, lanes) - pivot, 0.0)
    first, second, spare = sums
    return first + deviation, spare, second + deviation * deviation


@helper
def add_deviations(begin: int, end: int, sums: Sums, x: Pointer, mask: Pointer, pivot: Vector, ahead: int) -> Sums:
    """The squares go to two sums in turn, since each addition to one would have to wait for the last."""
    first, second = sums
    first, second, spare = _add_deviations(begin, end, (first, second, like(second, 0.0)), x, mask, pivot, ahead)
    return first, second + spare


@helper
def deviations(x: Pointer, mask: Pointer, pivot: Vector, runs: Runs) -> Totals:
    """Σ(x − pivot) and Σ(x − pivot)², in the precision of `pivot`."""
    length, count, stride, mask_stride, ahead = runs
    totals, sums, pending = (0.0, 0.0), (like(pivot, 0.0), like(pivot, 0.0)), 0
    for run in range(count):
        values, valid = advance(x, run * stride), advance(mask, run * mask_stride)
        for begin in range(0, length, SHORT_RUN):
            end = min(length, begin + SHORT_RUN)
            sums = add_deviations(begin, end, sums, values, valid, pivot, ahead)
            totals, sums, pending = flush_if_due(totals, sums, pending, end - begin)
    return flushed(totals, sums)


@helper
def next_pivot(mean: float) -> float:
    """In float32, like the data, so that constant data ends with deviations of exactly zero."""
    return np.float64(np.float32(mean)) if math.isfinite(mean) else 0.0


@helper
def measure(x: Pointer, mask: Pointer, count: int, runs: Runs) -> tuple[float, float]:
    """The mean and the centred sum of squares of the `count` valid elements in the runs."""
    length, _, _, _, _ = runs
    sampled = min(length, LANES)
    sample, _ = add_deviations(0, sampled, (narrow(0.0), narrow(0.0)), x, mask, narrow(0.0), 0)
    pivot: float = np.float64(total(sample) * np.float32(1 / max(1, count_valid(mask, 0, sampled))))
    first, second = deviations(x, mask, narrow(pivot), runs)
    mean, squares, accurate = from_sums(pivot, first, second, count)
    for _ in range(WIDE_ATTEMPTS):
        if accurate:
            break
        pivot = next_pivot(mean)
        first, second = deviations(x, mask, wide(pivot), runs)
        mean, squares, _ = from_sums(pivot, first, second, count)
        accurate = is_settled(pivot, mean, second, squares)
    return mean, squares


@helper
def is_settled(pivot: float, mean: float, second: float, squares: float) -> bool:
    """After a pass in float64: whether its sums have digits to spare, or no better pivot exists."""
    return second <= 1024 * squares or next_pivot(mean) == pivot


@helper
def _squares_of(x: Pointer, length: int, ahead: int, zero: Vector) -> float:
    """In the precision of `zero`."""
    squares = 0.0
    for begin in range(0, length, 2 * SHORT_RUN):
        _, sums = add_deviations(begin, min(length, begin + 2 * SHORT_RUN), (zero, zero), x, None, zero, ahead)
        squares += total(sums)
    return squares


@helper
def sum_of_squares(x: Pointer, length: int, ahead: int) -> float:
    squares = _squares_of(x, length, ahead, narrow(0.0))
    if not is_in_range(read(x, 0, 0.0), 0.0, squares, length):  # one element stands in for the unused first sum
        squares = _squares_of(x, length, ahead, wide(0.0))
    return squares
