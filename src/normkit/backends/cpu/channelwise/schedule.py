"""Dividing channelwise work into tiles, and running a plan's steps on each.

A *set* is the samples that share statistics: all of them for Batch Norm, the rows of a segment, or else one. A *unit*
is one set and a range of whole groups. With enough units to go round, one launch takes each through all its steps while
it is in the cache. With too few, each is split into *parts* along its samples or positions, and every step is a launch
of its own.

A step is a kernel `step(tile, args)`. Steps are compiled separately, so each has few variants: the moments do not
depend on the activation, nor the pooling on the layout.
"""

from typing import Any

from normkit.backends.cpu.call.arguments import (
    DOUBLES,
    FLOATS,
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
from normkit.backends.cpu.call.records import DONE, OUT_OF_MEMORY, REFUSED
from normkit.backends.cpu.channelwise.segments import first_segment_of, sort_rows, words_to_sort
from normkit.backends.cpu.simd.functions import helper, parallel
from normkit.backends.cpu.simd.memory import advance, as_float32
from normkit.backends.cpu.simd.record import WORD, WORDS, RecordType, address_of, call_at, in_order, on_stack
from normkit.backends.cpu.simd.vector import HAS_AVX512, LANES
from normkit.backends.cpu.tuning import (
    FEW_SEGMENTS,
    MANY_SHORT_RUNS,
    MAP_ROWS,
    MASKED_TAIL_COST,
    PART_SAMPLES,
    PIECEWISE_TAIL_COST,
    PREFETCH_AHEAD,
    PREFETCHED_TILE_ELEMENTS,
    SHORT_PLANE_ELEMENTS,
    TILE_ELEMENTS,
    TOLERATED_WASTE,
)

Tile = Any  # for annotations in kernels

# Each table has `pitch` entries, one for each channel of the tile. With d = x − centre:
#   z = d·gain + offset        dx = dz·gain + (d·unit)·dx_factor + dx_offset
# `unit` is 1/√(variance + eps). It is kept apart from dx_factor because for large x their product underflows float32.
# `rounding` is centre − mean. The three adjacent sums and `pivot` belong to a part, and the rest to the unit.
_TABLES = "pivot", "centre", "gain", "offset", "unit", "rounding", "dx_factor", "dx_offset", "prelu"
_PLACE = "set first_sample end_sample first_channel channels first_position end_position worker part_stride"
_TILE = RecordType(
    in_order(
        dict.fromkeys(("first", "second", "third", "count"), DOUBLES)
        | dict.fromkeys(_TABLES, FLOATS)
        | dict.fromkeys(_PLACE.split(), WORD)
    )
)
_new_tile = on_stack(_TILE, len(_TILE.fields))
_PITCHES = 3 + (len(_TABLES) + 1) // 2  # float64 tables in one part's scratch

_SCHEDULE = """
    near ahead group_size fold pitch tile_channels tiles parts splits_samples
    first_step end_step leads_only launched
"""
_POINTERS = {"scratch": DOUBLES, "totals": DOUBLES, "order": WORDS, "starts": WORDS}
SIGNATURE = Signature(dict.fromkeys(_SCHEDULE.split(), WORD) | _POINTERS, _TILE)

_TAIL_COST = MASKED_TAIL_COST if HAS_AVX512 else PIECEWISE_TAIL_COST


@helper
def part_size(args: Arguments) -> int:
    """Of one part's scratch, in float64 elements."""
    return _PITCHES * args.pitch + padded(1)


@helper
def place(tile: Tile, args: Arguments, unit: int, part: int) -> None:
    index, first_channel, parts = unit // args.tiles, unit % args.tiles * args.tile_channels, args.parts
    tile.set, tile.first_channel = index, first_channel
    tile.channels, samples = min(args.tile_channels, args.features - first_channel), args.samples // args.sets
    if args.num_segments:  # its positions are places in `args.order`
        first, end = share_of(part, parts, args.starts[index + 1] - args.starts[index])
        tile.first_sample, tile.end_sample = 0, 1
        tile.first_position, tile.end_position = args.starts[index] + first, args.starts[index] + end
    elif args.splits_samples:
        tile.first_sample, tile.end_sample = share_of(part, parts, samples)
        tile.first_position, tile.end_position = 0, args.positions
    else:
        tile.first_sample, tile.end_sample = index, index + samples
        tile.first_position, tile.end_position = share_of(part, parts, args.positions)


@helper
def give_tables(tile: Tile, args: Arguments, owner: int, part: int) -> None:
    pitch, size = args.pitch, part_size(args)
    own = advance(args.scratch, owner * size)
    tile.part_stride, tile.first, tile.second, tile.third = size, own, advance(own, pitch), advance(own, 2 * pitch)
    tile.count, tile.pivot = advance(own, _PITCHES * pitch), as_float32(advance(own, 3 * pitch))
    shared = advance(tile.pivot, pitch - 2 * part * size)
    tile.centre, tile.gain, tile.offset = shared, advance(shared, pitch), advance(shared, 2 * pitch)
    tile.unit, tile.rounding = advance(shared, 3 * pitch), advance(shared, 4 * pitch)
    tile.dx_factor, tile.dx_offset = advance(shared, 5 * pitch), advance(shared, 6 * pitch)
    tile.prelu = advance(shared, 7 * pitch)


@parallel
def run_steps(worker: int, args: Arguments) -> None:
    tile, parts = _new_tile(), args.parts
    tile.worker = worker
    first, end = share_of(worker, args.launched, args.sets * args.tiles * parts)
    if args.num_segments and parts == 1:
        first, end = first_segment_of(worker, args), first_segment_of(worker + 1, args)
    for task in range(first, end):
        if task % parts == 0 or not args.leads_only:
            place(tile, args, task // parts, task % parts)
            give_tables(tile, args, worker if parts == 1 else task, task % parts)
            for step in range(args.first_step, args.end_step):
                call_at(args.plan.steps[step], tile, args)


@helper
def waste(width: int) -> float:
    """What the tail of a row costs beyond its elements, as a share of the row."""
    return (width // LANES + _TAIL_COST * (width % LANES > 0)) * LANES / width - 1


@helper
def choose_tiles(args: Arguments) -> None:
    channels, sets, workers, fold, least_parts = args.features, args.sets, args.workers, 1, 1
    args.groups = args.groups or channels
    args.group_size, args.tile_channels = channels // args.groups, channels
    if args.num_segments:
        args.fold, args.pitch, args.tiles = 1, padded(channels), 1
        is_shared = workers > 1 and sets < FEW_SEGMENTS * workers and args.elements >= sets * workers * TILE_ELEMENTS
        args.parts = workers if is_shared else 1
        return
    if args.channels_last or args.positions == 1:
        if sets == 1:
            args.samples, args.positions = 1, args.rows
        while args.mask_data == 0 and waste(fold * channels) > TOLERATED_WASTE and fold * MAP_ROWS < args.positions:
            fold += 1
    elif sets == 1 and args.positions < PREFETCH_AHEAD and args.samples >= MANY_SHORT_RUNS:
        least_parts = args.samples // PART_SAMPLES
    else:
        group_elements = args.elements // (sets * args.groups)
        tile_groups = max(1, min(TILE_ELEMENTS // group_elements, sets * args.groups // (4 * workers), args.groups))
        args.tile_channels = tile_groups * args.group_size
    args.fold, args.pitch = fold, padded(args.tile_channels * fold)
    args.tiles = (channels + args.tile_channels - 1) // args.tile_channels
    choose_parts(args, least_parts)
    choose_prefetches(args)


@helper
def goes_round(items: int, takers: int) -> bool:
    """Whether few of the takers are idle in the last round."""
    return (items + takers - 1) // takers * takers <= items * (1 + TOLERATED_WASTE)


@helper
def choose_parts(args: Arguments, parts: int) -> None:
    units, samples, workers = args.sets * args.tiles, args.samples // args.sets, args.workers
    args.splits_samples = samples >= max(workers, 2) and samples * LANES >= args.positions // LANES
    if parts > 1 or not goes_round(units, workers):
        while units * parts % workers != 0:
            parts += 1
    args.parts = min(parts, samples if args.splits_samples else args.positions)


@helper
def choose_prefetches(args: Arguments) -> None:
    """How far the planar steps look: `near` while they wait for memory, and `ahead` while they write a tile."""
    run = args.tile_channels * args.positions
    args.near = args.ahead = PREFETCH_AHEAD
    if args.parts == 1 and args.elements <= args.sets * args.tiles * PREFETCHED_TILE_ELEMENTS:
        args.ahead = run  # the tile's input is in the cache, which leaves memory free to fetch the next one
    elif args.sets == 1 and args.tiles > 1 and run <= SHORT_PLANE_ELEMENTS:
        args.near = args.ahead = args.features * args.positions  # the next channel would be evicted before its turn


def run(args: Arguments) -> int:
    plan = args.plan
    if args.groups == 0 and args.rows // args.sets < plan.least_values:
        return REFUSED
    if (args.segments_data != 0) != (args.num_segments != 0):
        return REFUSED
    if args.num_segments and (args.positions != 1 or args.mask_data):
        return REFUSED
    choose_tiles(args)
    # The tiles' tables, each worker's sums of dweight and dbias, and the statistics if nobody else wants them.
    units = args.sets * args.tiles
    tables = (args.workers if args.parts == 1 else units * args.parts) * part_size(args)
    totals = args.workers * 2 * padded(args.features) if args.dy_data else 0
    statistics = 0 if args.statistics_data else 3 * args.sets * args.groups
    memory = allocate_zeros(8 * (tables + totals + statistics + words_to_sort(args)) + SLACK, 1)
    if memory == 0:
        return OUT_OF_MEMORY
    args.scratch = doubles_at(aligned(memory))
    args.totals = advance(args.scratch, tables)
    args.statistics_data = args.statistics_data or address_of(advance(args.totals, totals))
    if args.num_segments and not sort_rows(args, address_of(advance(args.totals, totals + statistics))):
        free(memory)
        return REFUSED

    args.end_step = 0
    while args.end_step < plan.step_count:
        args.first_step, args.end_step = args.end_step, plan.step_count if args.parts == 1 else args.end_step + 1
        args.leads_only = args.parts > 1 and not plan.sweeping_steps >> args.first_step & 1
        args.launched = 1 if args.leads_only else args.workers
        run_steps(args.launched, args)
    if plan.last_step:
        call_at(plan.last_step, _new_tile(), args)
    free(memory)
    return DONE
