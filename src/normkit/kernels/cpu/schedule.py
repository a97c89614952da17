"""Dividing channelwise work into tiles, and running a sequence of steps on each.

A *set* is the samples that share statistics: all of them for Batch Norm, otherwise one. A *unit* is one set and a
range of whole groups. With enough units to go round, one launch takes each through all its steps while it is in the
cache. With too few, each is split into *parts* along its samples or positions, and every step is a launch of its own.

A step is a kernel `step(tile, args)`. Steps are compiled separately, so each has few variants: the moments do not
depend on the activation, nor the pooling on the layout.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from normkit.kernels.cpu.compiler import compile_kernel
from normkit.kernels.cpu.launch import Launch, count_workers
from normkit.kernels.cpu.memory import advance, as_float32
from normkit.kernels.cpu.record import Arguments, Record, Variant, call_kernel, stack_allocator
from normkit.kernels.cpu.totals import padded
from normkit.kernels.cpu.tuning import MAP_ROWS, TAIL_COST, TILE_ELEMENTS, TOLERATED_WASTE
from normkit.kernels.cpu.vector import LANES
from normkit.kernels.shapes import ChannelShape

RECORD = Record(
    "x weight bias skip mask mean variance statistics y dy dskip gated sums totals scratch",
    sizes="samples channels positions sets groups group_size parameter_stride totals_pitch fold pitch "
    "tile_channels tiles parts splits_samples units workers leads_only step_0 step_1 step_2 step_3",
    reals="eps slope",
)

# Each table has `pitch` entries, one for each channel of the tile. The sums and `pivot` belong to one part; the
# others to the whole unit. With d = x − centre: z = d·scale + shift, and dx = dz·scale + (d·unit)·slope + offset.
# The slope has two factors because for large x their product is too small for float32.
_SUMS = {"first": torch.float64, "second": torch.float64, "count": torch.float64}
_TABLES = dict.fromkeys(("pivot", "centre", "scale", "shift", "unit", "slope", "offset"), torch.float32)
_TILE = Record(
    " ".join([*_SUMS, *_TABLES]),
    sizes="set first_sample end_sample first_channel channels first_position end_position worker part_stride",
).typed({**_SUMS, **_TABLES})
_new_tile = stack_allocator(_TILE)

Tile = Arguments


def run_steps(first_worker: int, end_worker: int, args: Arguments) -> None:
    tile, pitch, parts = _new_tile(), args.pitch, args.parts
    slot_size = 6 * pitch + LANES  # in float64 elements
    tile.part_stride = slot_size
    tasks = args.units * parts
    for worker in range(first_worker, end_worker):
        tile.worker = worker
        for task in range(tasks * worker // args.workers, tasks * (worker + 1) // args.workers):
            unit, part = task // parts, task % parts
            if args.leads_only and part > 0:
                continue
            index, first_channel = unit // args.tiles, unit % args.tiles * args.tile_channels
            tile.set, tile.first_channel = index, first_channel
            tile.channels = min(args.tile_channels, args.channels - first_channel)
            first_sample, samples = index, args.samples // args.sets
            if args.splits_samples:
                tile.first_sample, tile.end_sample = samples * part // parts, samples * (part + 1) // parts
                tile.first_position, tile.end_position = 0, args.positions
            else:
                tile.first_sample, tile.end_sample = first_sample, first_sample + samples
                tile.first_position = args.positions * part // parts
                tile.end_position = args.positions * (part + 1) // parts

            own = advance(args.scratch, (worker if parts == 1 else task) * slot_size)
            tile.first, tile.second, tile.count = own, advance(own, pitch), advance(own, 6 * pitch)
            tile.pivot = as_float32(advance(own, 2 * pitch))
            shared = as_float32(advance(own, 3 * pitch - part * slot_size))
            tile.centre, tile.scale, tile.shift = shared, advance(shared, pitch), advance(shared, 2 * pitch)
            tile.unit, tile.slope = advance(shared, 3 * pitch), advance(shared, 4 * pitch)
            tile.offset = advance(shared, 5 * pitch)

            for step in (args.step_0, args.step_1, args.step_2, args.step_3):
                if step != 0:
                    call_kernel(step, tile, args)


class Step(NamedTuple):
    kernel: Callable[[Tile, Arguments], None]
    sweeps: bool  # runs over the data of every part; otherwise it runs once for each unit, on tables alone


def _waste(width: int) -> float:
    """What the tail of a row costs beyond its elements, as a share of the row."""
    whole, leftover = divmod(width, LANES)
    return (whole + TAIL_COST * (leftover > 0)) * LANES / width - 1


class Schedule:
    def __init__(self, shape: ChannelShape, across_samples: bool, groups: int, masked: bool) -> None:
        samples, channels, positions = shape.samples, shape.channels, shape.positions
        sets, group_size = 1 if across_samples else samples, channels // groups
        self.workers = workers = count_workers(samples * channels * positions)
        fold = 1
        if shape.interleaved:
            if across_samples:
                samples, positions = 1, samples * positions
            tile_channels = channels
            while not masked and _waste(fold * channels) > TOLERATED_WASTE and fold * MAP_ROWS < positions:
                fold += 1
        else:
            group_elements = samples // sets * group_size * positions
            tile_groups = max(1, min(TILE_ELEMENTS // group_elements, sets * groups // (4 * workers), groups))
            tile_channels = tile_groups * group_size

        tiles = -(-channels // tile_channels)
        units = sets * tiles
        splits_samples = samples // sets >= max(workers, 2) and samples // sets * LANES >= positions // LANES
        self.parts = 1
        if -(-units // workers) * workers > units * (1 + TOLERATED_WASTE):
            self.parts = min(workers // math.gcd(units, workers), samples if splits_samples else positions)

        pitch = padded(tile_channels * fold)
        self.scratch_bytes = (workers if self.parts == 1 else units * self.parts) * (6 * pitch + LANES) * 8
        self._values = {
            "samples": samples,
            "channels": channels,
            "positions": positions,
            "sets": sets,
            "groups": groups,
            "group_size": group_size,
            "totals_pitch": padded(channels),
            "fold": fold,
            "pitch": pitch,
            "tile_channels": tile_channels,
            "tiles": tiles,
            "parts": self.parts,
            "splits_samples": splits_samples,
            "units": units,
        }

    def launches(self, steps: Sequence[Step], variant: Variant, values: Mapping[str, float]) -> list[Launch]:
        """The launches that take every tile through the steps."""
        launches = []
        for stage in [steps] if self.parts == 1 else [[step] for step in steps]:
            addresses = [compile_kernel(step.kernel, (_TILE,), RECORD, variant) for step in stage] + [0] * 3
            leads_only = self.parts > 1 and not stage[0].sweeps
            workers = 1 if leads_only else self.workers
            fixed = {**self._values, **values, "workers": workers, "leads_only": leads_only}
            fixed.update({f"step_{index}": addresses[index] for index in range(4)})
            launches.append(Launch(run_steps, RECORD, {"scratch": torch.float64}, fixed, workers))
        return launches
