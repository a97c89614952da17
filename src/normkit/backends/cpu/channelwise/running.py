"""The update of running statistics, by the rules of `normkit.reference.running`."""

import math

from normkit.backends.cpu.call.arguments import Arguments
from normkit.backends.cpu.call.records import DONE
from normkit.backends.cpu.channelwise import schedule
from normkit.backends.cpu.channelwise.schedule import Tile
from normkit.backends.cpu.simd.functions import helper
from normkit.backends.cpu.simd.memory import Pointer, load, read, rounded_for, store, valid_lanes, write
from normkit.backends.cpu.simd.vector import LANES, Vector, total, where, wide

SIGNATURE = schedule.SIGNATURE


@helper
def moved(args: Arguments, moments: Pointer, sets: int, momentum: float, channel: int) -> tuple[Vector, Vector]:
    """The new mean and variance, in the buffers' own dtypes, since it is there that they must be finite."""
    table, lanes = sets * args.features, args.features - channel
    rows = means = variances = wide(0.0)
    for cell in range(channel, table, args.features):
        count = load(moments, cell, lanes)
        rows += where(count > 1.0, 1.0, 0.0)
        means += where(count > 1.0, load(moments, table + cell, lanes), 0.0)
        variances += where(count > 1.0, load(moments, 2 * table + cell, lanes) * (count / (count - 1.0)), 0.0)
    share = momentum / rows
    mean = wide(load(args.running_mean, channel, lanes)) * (1 - momentum) + means * share
    variance = wide(load(args.running_var, channel, lanes)) * (1 - momentum) + variances * share
    return rounded_for(args.running_mean, mean), rounded_for(args.running_var, variance)


@helper
def move_statistics(args: Arguments, moments: Pointer, sets: int) -> None:
    """`moments` is (3, sets, channels)."""
    batches, skipped, accepted = args.num_batches_tracked, args.skipped_updates, True
    momentum = 1 / (read(batches, 0, 0.0) + 1) if math.isnan(args.momentum) else args.momentum
    for is_trial in (True, False):  # all or nothing; computing twice is cheaper than allocating scratch
        for channel in range(0, args.features if accepted else 0, LANES):
            lanes = args.features - channel
            mean, variance = moved(args, moments, sets, momentum, channel)
            if is_trial:
                accepted &= total(where(valid_lanes(None, 0, lanes), mean * 0.0 + variance * 0.0, 0.0)) == 0
            else:
                store(args.running_mean, channel, lanes, mean)
                store(args.running_var, channel, lanes, variance)
    write(batches, 0, read(batches, 0, 0.0) + accepted)
    write(skipped, 0, read(skipped, 0, 0.0) + (not accepted))
    write(skipped, 1, 0.0 if accepted else read(skipped, 1, 0.0) + 1)


def after_norm(_: Tile, args: Arguments) -> None:
    move_statistics(args, args.statistics, args.sets)


def run(args: Arguments) -> int:
    """The update alone, with the moments as x."""
    move_statistics(args, args.x, args.samples // 3)
    return DONE
