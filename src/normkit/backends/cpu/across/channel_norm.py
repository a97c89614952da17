"""A rowwise norm over the channels of planar input. Vectors run along positions, so each lane has its own statistics.

A tile is all channels of some positions of one sample. The rowwise kernels serve channels-last input.
"""

from typing import Any

from normkit.backends.cpu.call.arguments import (
    DOUBLES,
    SLACK,
    Arguments,
    Signature,
    aligned,
    allocate_zeros,
    doubles_at,
    free,
    padded,
    share_of,
)
from normkit.backends.cpu.call.records import DONE, OUT_OF_MEMORY
from normkit.backends.cpu.divisors import STD, inverse_spread_of, mean_terms
from normkit.backends.cpu.epilogue import (
    Affine,
    applied,
    differentiate_modulation,
    differentiated,
    finished,
    modulated,
    weight_at,
)
from normkit.backends.cpu.simd.functions import each_vector, helper, parallel
from normkit.backends.cpu.simd.memory import (
    Pointer,
    advance,
    as_float32,
    is_null,
    load,
    prefetch,
    read,
    rounded_for,
    store,
    valid_lanes,
)
from normkit.backends.cpu.simd.record import WORD
from normkit.backends.cpu.simd.vector import LANES, Vector, like, narrow, total, where, wide
from normkit.backends.cpu.sums import count_in_range
from normkit.backends.cpu.tuning import CHANNEL_NORM_POSITIONS, MAP_ROWS

_TABLES = dict.fromkeys(("scratch", "totals", "carries"), DOUBLES)
SIGNATURE = Signature(dict.fromkeys(("tiles", "pitch", "scratch_size", "next_tile"), WORD) | _TABLES)

TILE = CHANNEL_NORM_POSITIONS

Statistics = tuple[Pointer, int]  # from a tile's first position on, and the step between their three tables
Channel = tuple[Any, Any, Any]  # its weight and bias after the modulation, and its negative slope

# A worker's scratch, in float64 elements: two tables of sums for the tile, its statistics, the channels' weights and
# biases, and then in backward the tile's dz.
_STATISTICS, _PARAMETERS = 2 * TILE, 4 * TILE


@helper
def locate(task: int, args: Arguments) -> tuple[int, int, int, int]:
    """The tile's sample, its first element, its number of positions, and its first row of statistics."""
    sample, position = task // args.tiles, task % args.tiles * TILE
    start = sample * args.features * args.positions + position
    return sample, start, min(TILE, args.positions - position), sample * args.positions + position


@helper
def write_parameters(args: Arguments, scratch: Pointer, sample: int) -> None:
    table = as_float32(advance(scratch, _PARAMETERS))
    for channel in range(0, args.features, LANES):
        lanes = args.features - channel
        weight, bias = modulated(args, weight_at(args.weight, args.unit_offset, channel, lanes), sample, channel, lanes)
        store(table, channel, LANES, weight)
        store(table, args.pitch + channel, LANES, bias)


@helper
def parameters_of(args: Arguments, scratch: Pointer, sample: int, channel: int) -> Channel:
    table = as_float32(advance(scratch, _PARAMETERS))
    negative_slope = read(args.prelu, sample * args.prelu_step_0 + channel, args.negative_slope)
    return table[channel], table[args.pitch + channel], narrow(negative_slope)


@helper
def accumulate(table: Pointer, column: int, is_first: bool, value: Vector) -> None:
    store(table, column, LANES, where(is_first, 0.0, load(table, column, LANES)) + value)


@helper
def affine_at(args: Arguments, statistics: Statistics, column: int, lanes: int) -> Affine:
    table, stride = statistics
    if args.divisor == STD:
        return load(table, stride + column, lanes), load(table, column, lanes), load(table, 2 * stride + column, lanes)
    return narrow(0.0), load(table, column, lanes), narrow(-0.0)


@each_vector
def add_deviations(
    column: int, lanes: int, args: Arguments, start: int, block: int, sums: Pointer, zero: Vector
) -> None:
    """In the precision of `zero`. In float64, the first channel will do for a pivot whatever it holds."""
    pivot = like(zero, load(args.x, start + column, lanes)) if args.divisor == STD else zero
    first = second = zero
    for channel in range(block, min(args.features, block + MAP_ROWS)):
        deviation = load(args.x, start + channel * args.positions + column, lanes) - pivot
        first += deviation
        second += deviation * deviation
    if args.divisor == STD:
        accumulate(sums, column, block == 0, first)
    accumulate(sums, TILE + column, block == 0, second)


@helper
def has_squares_in_range(args: Arguments, start: int, count: int, sums: Pointer) -> bool:
    """Sums them in float32, and tells whether it could hold them."""
    for block in range(0, args.features, MAP_ROWS):
        add_deviations(0, count, args, start, block, sums, narrow(0.0))
    good = 0
    for column in range(0, count, LANES):
        good += count_in_range(load(sums, TILE + column, LANES), args.features)
    return good == count


@helper
def store_statistics(
    args: Arguments, statistics: Statistics, column: int, lanes: int, mean: Vector, inverse_spread: Vector
) -> None:
    table, stride = statistics
    store(table, column, lanes, inverse_spread)
    if args.divisor == STD:
        store(table, stride + column, lanes, mean)
        store(table, 2 * stride + column, lanes, (narrow(mean) - mean) * inverse_spread)


@helper
def write_statistics(args: Arguments, start: int, count: int, sums: Pointer, statistics: Statistics) -> None:
    if args.divisor == STD or not has_squares_in_range(args, start, count, sums):
        for block in range(0, args.features, MAP_ROWS):
            add_deviations(0, count, args, start, block, sums, wide(0.0))
    for column in range(0, count, LANES):
        lanes, first, squares = count - column, load(sums, column, LANES), load(sums, TILE + column, LANES)
        offset = first * (1 / args.features)
        if args.divisor == STD:
            squares -= first * offset
        inverse_spread = inverse_spread_of(args, where(squares < 0.0, 0.0, squares), args.features)
        store_statistics(args, statistics, column, lanes, load(args.x, start + column, lanes) + offset, inverse_spread)


@each_vector
def write_output(column: int, lanes: int, args: Arguments, start: int, statistics: Statistics, own: Channel) -> None:
    index, (weight, bias, negative_slope) = start + column, own
    prefetch(args.x, index + TILE)
    prefetch(args.skip, index + args.positions)
    prefetch(args.y, index + args.positions)
    normalized = applied(load(args.x, index, lanes), affine_at(args, statistics, column, lanes))
    z = rounded_for(args.rounded, normalized) * weight + bias
    store(args.y, index, lanes, finished(args, index, lanes, z, negative_slope))


@helper
def place_for_statistics(args: Arguments, scratch: Pointer, row: int) -> Statistics:
    if is_null(args.statistics):  # no backward pass will follow
        return as_float32(advance(scratch, _STATISTICS)), int(TILE)
    return advance(args.statistics, row), args.rows


@helper
def write_outputs(args: Arguments, scratch: Pointer, task: int, statistics: Statistics) -> None:
    sample, start, count, _ = locate(task, args)
    write_parameters(args, scratch, sample)
    for channel in range(args.features):
        own = parameters_of(args, scratch, sample, channel)
        write_output(0, count, args, start + channel * args.positions, statistics, own)


@parallel
def normalize_tiles(worker: int, args: Arguments) -> None:
    scratch = advance(args.scratch, worker * args.scratch_size)
    first_task, end_task = share_of(worker, args.workers, args.samples * args.tiles)
    for task in range(first_task, end_task):
        _, start, count, row = locate(task, args)
        statistics = place_for_statistics(args, scratch, row)
        write_statistics(args, start, count, scratch, statistics)
        write_outputs(args, scratch, task, statistics)


@helper
def kept_dz(args: Arguments, scratch: Pointer, channel: int) -> Pointer:
    return advance(as_float32(advance(scratch, _PARAMETERS + args.pitch)), channel * TILE)


@each_vector
def add_gradients(
    column: int,
    lanes: int,
    args: Arguments,
    tile: tuple[int, int],
    statistics: Statistics,
    block: int,
    scratch: Pointer,
) -> None:
    """Adds a block of channels to each position's Σ g and Σ g·normalized, where g = dz·weight."""
    (sample, start), affine = tile, affine_at(args, statistics, column, lanes)
    gradients = products = narrow(0.0)
    for channel in range(block, min(args.features, block + MAP_ROWS)):
        index = start + channel * args.positions + column
        weight, bias, negative_slope = parameters_of(args, scratch, sample, channel)
        normalized = applied(load(args.x, index, lanes), affine)
        z = rounded_for(args.rounded, normalized) * weight + bias
        dz, _ = differentiated(args, index, lanes, z, negative_slope)
        if args.has_staged:
            store(kept_dz(args, scratch, channel), column, LANES, dz)
        gradients += dz * weight
        products += dz * weight * normalized
    accumulate(scratch, column, block == 0, gradients)
    accumulate(scratch, TILE + column, block == 0, products)


@each_vector
def write_input_gradient(
    column: int,
    lanes: int,
    sums: tuple[Vector, Vector, Vector],
    args: Arguments,
    start: int,
    statistics: Statistics,
    tables: tuple[Pointer, Pointer],
    own: Channel,
) -> tuple[Vector, Vector, Vector]:
    """Also adds to the channel's Σ dz·normalized, its Σ dz, and the gradient of its negative slope."""
    index, (means, kept), (weight, bias, negative_slope) = start + column, tables, own
    _, inverse_spread, _ = affine = affine_at(args, statistics, column, lanes)
    prefetch(args.x, index + args.next_tile)
    prefetch(args.dy, index + args.next_tile)
    prefetch(args.skip, index + args.next_tile)
    prefetch(args.dx, index + args.positions)
    dz = load(kept, column, LANES) if args.has_staged else load(args.dy, index, lanes)
    normalized = applied(load(args.x, index, lanes), affine)
    rounded = rounded_for(args.rounded, normalized)
    centred = dz * weight - load(means, column, LANES) - normalized * load(means, TILE + column, LANES)
    store(args.dx, index, lanes, centred * inverse_spread)
    store(args.dskip, index, lanes, dz)
    products, gradients, slopes = sums
    if args.has_dprelu:
        _, dprelu = differentiated(args, index, lanes, rounded * weight + bias, negative_slope)
        slopes += where(valid_lanes(None, 0, lanes), dprelu, 0.0)
    return products + dz * rounded, gradients + dz, slopes


@helper
def is_modulated(args: Arguments) -> bool:
    return args.has_scale or args.has_shift or args.has_prelu


@helper
def totals_of(args: Arguments, worker: int, sample: int) -> Pointer:
    """Three sums for each channel. Workers take the samples in order, so no two pairs have the same worker + sample."""
    return advance(args.totals, (worker + sample * is_modulated(args)) * 3 * args.pitch)


@helper
def sum_gradients(args: Arguments, scratch: Pointer, task: int) -> None:
    sample, start, count, row = locate(task, args)
    write_parameters(args, scratch, sample)
    for block in range(0, args.features, MAP_ROWS):
        add_gradients(0, count, args, (sample, start), (advance(args.statistics, row), args.rows), block, scratch)


@helper
def store_mean_terms(scratch: Pointer, column: int, terms: tuple[Vector, Vector]) -> None:
    means, (mean_gradient, mean_product) = as_float32(advance(scratch, _STATISTICS)), terms
    store(means, column, LANES, mean_gradient)
    store(means, TILE + column, LANES, mean_product)


@helper
def write_input_gradients(args: Arguments, scratch: Pointer, task: int, worker: int) -> None:
    (sample, start, count, row), zeros = locate(task, args), (narrow(0.0), narrow(0.0), narrow(0.0))
    statistics, totals = (advance(args.statistics, row), args.rows), totals_of(args, worker, sample)
    for channel in range(args.features):
        first, own = start + channel * args.positions, parameters_of(args, scratch, sample, channel)
        tables = as_float32(advance(scratch, _STATISTICS)), kept_dz(args, scratch, channel)
        product, gradient, slope = write_input_gradient(0, count, zeros, args, first, statistics, tables, own)
        totals[channel] += total(product)
        totals[args.pitch + channel] += total(gradient)
        if args.has_dprelu:
            totals[2 * args.pitch + channel] += total(slope)


@parallel
def differentiate_tiles(worker: int, args: Arguments) -> None:
    scratch = advance(args.scratch, worker * args.scratch_size)
    first_task, end_task = share_of(worker, args.workers, args.samples * args.tiles)
    for task in range(first_task, end_task):
        _, _, count, row = locate(task, args)
        sum_gradients(args, scratch, task)
        for column in range(0, count, LANES):
            inverse_spread = load(args.statistics, row + column, count - column)
            gradients, products = load(scratch, column, LANES), load(scratch, TILE + column, LANES)
            store_mean_terms(scratch, column, mean_terms(args, inverse_spread, gradients, products, args.features))
        write_input_gradients(args, scratch, task, worker)


@helper
def add_up(args: Arguments) -> None:
    for channel in range(0, args.features, LANES):
        lanes = args.features - channel
        weight, dweight, dbias = weight_at(args.weight, args.unit_offset, channel, lanes), wide(0.0), wide(0.0)
        for sample in range(args.samples if is_modulated(args) else 1):
            product = gradient = slope = wide(0.0)
            for worker in range(args.workers):
                first, end = share_of(worker, args.workers, args.samples * args.tiles)
                if not is_modulated(args) or max(first, sample * args.tiles) < min(end, (sample + 1) * args.tiles):
                    totals = totals_of(args, worker, sample)
                    product += load(totals, channel, LANES)
                    gradient += load(totals, args.pitch + channel, LANES)
                    slope += load(totals, 2 * args.pitch + channel, LANES)
            store(args.dprelu, sample * args.features + channel, lanes, slope)
            for_weight, for_bias = differentiate_modulation(args, weight, sample, channel, lanes, gradient, product)
            dweight, dbias = dweight + for_weight, dbias + for_bias
        store(args.dweight, channel, lanes, dweight)
        store(args.dbias, channel, lanes, dbias)


@helper
def allocate_scratch(args: Arguments, kept_size: int, tables: int) -> int:
    args.tiles, args.pitch = (args.positions + TILE - 1) // TILE, padded(args.features)
    args.scratch_size, args.next_tile = _PARAMETERS + args.pitch + kept_size, TILE
    memory = allocate_zeros(8 * (args.workers * (args.scratch_size + 2) + tables * 3 * args.pitch) + SLACK, 1)
    args.scratch = doubles_at(aligned(memory))
    args.totals = advance(args.scratch, args.workers * args.scratch_size)
    args.carries = advance(args.totals, tables * 3 * args.pitch)  # two for each worker, in `cumulative.py`
    return memory


@helper
def allocate_for_backward(args: Arguments) -> int:
    kept_size = args.features * TILE // 2 if args.has_staged else 0
    return allocate_scratch(args, kept_size, args.workers + args.samples * is_modulated(args))


def forward(args: Arguments) -> int:
    memory = allocate_scratch(args, 0, 0)
    if memory == 0:
        return OUT_OF_MEMORY
    normalize_tiles(args.workers, args)
    free(memory)
    return DONE


def backward(args: Arguments) -> int:
    memory = allocate_for_backward(args)
    if memory == 0:
        return OUT_OF_MEMORY
    differentiate_tiles(args.workers, args)
    add_up(args)
    free(memory)
    return DONE
