"""Mean and variance in one pass: fast in float32 where that is provably accurate, again in float64 where not.

Deviations from a pivot, and their squares, are summed in short float32 runs that are merged in float64, so the error
does not grow with length. The two sums show afterwards whether the pivot was near the mean. If it was not (it was an
outlier, or the data is constant) or a square overflowed, the same code runs once more on float64 vectors.
"""

import math

from normkit.kernels.cpu.compiler import helper
from normkit.kernels.cpu.memory import Pointer, advance, load, prefetch, valid_lanes
from normkit.kernels.cpu.tuning import PREFETCH_AHEAD, RUN
from normkit.kernels.cpu.vector import LANES, Vector, like, narrow, total, where, wide


@helper
def from_sums(pivot: float, first: float, second: float, count: int) -> tuple[float, float, bool]:
    """The mean, the centred sum of squares, and whether that kept all but two bits of its precision."""
    offset = first / count if count > 0 else 0.0
    squares = second - first * offset
    return pivot + offset, 0.0 if squares < 0 else squares, second <= 4 * squares and second < math.inf


@helper
def deviations(
    x: Pointer, mask: Pointer, pivot: Vector, length: int, runs: int, stride: int, mask_stride: int
) -> tuple[float, float]:
    """Σ(x − pivot) and Σ(x − pivot)² over `runs` runs of `length` elements, in the precision of `pivot`."""
    first = second = wide(0.0)
    sum_a = sum_b = squares_a = squares_b = zero = like(pivot, 0.0)
    pending = 0
    for _ in range(runs):
        index = 0
        while index < length:
            end = min(length, index + RUN)
            pending += end - index + LANES
            while index < end:
                prefetch(x, index + PREFETCH_AHEAD)
                lanes = end - index
                deviation = where(valid_lanes(mask, index, lanes), load(x, index, lanes) - pivot, 0.0)
                # Two accumulators take turns, which hides the latency of the addition.
                sum_a, sum_b = sum_b, sum_a + deviation
                squares_a, squares_b = squares_b, squares_a + deviation * deviation
                index += LANES
            if pending >= RUN:
                first += sum_a + sum_b
                second += squares_a + squares_b
                sum_a = sum_b = squares_a = squares_b = zero
                pending = 0
        x, mask = advance(x, stride), advance(mask, mask_stride)
    return total(first + (sum_a + sum_b)), total(second + (squares_a + squares_b))


@helper
def measure(
    x: Pointer, mask: Pointer, count: int, length: int, runs: int, stride: int, mask_stride: int
) -> tuple[float, float]:
    """The mean and the centred sum of squares of the `count` valid elements in the runs."""
    valid = valid_lanes(mask, 0, length)
    pivot = total(where(valid, load(x, 0, length), 0.0)) / total(where(valid, 1.0, 0.0))
    if math.isnan(pivot):  # the first elements are padding
        pivot = total(narrow(0.0))
    first, second = deviations(x, mask, narrow(pivot), length, runs, stride, mask_stride)
    mean, squares, accurate = from_sums(pivot, first, second, count)
    if not accurate:
        better = mean if math.isfinite(mean) else 0.0
        first, second = deviations(x, mask, wide(better), length, runs, stride, mask_stride)
        mean, squares, accurate = from_sums(better, first, second, count)
    return mean, squares


@helper
def sum_of_squares(x: Pointer, length: int) -> float:
    squares = deviations(x, None, narrow(0.0), length, 1, 0, 0)[1]
    return squares if squares < math.inf else deviations(x, None, wide(0.0), length, 1, 0, 0)[1]
