"""The channelwise steps that work on a tile's tables and not on its data. They compute in float64.

`args.statistics` is (3, sets, groups): count, mean and biased variance.
"""

import math

import numpy as np

from normkit.kernels.cpu.helpers import helper
from normkit.kernels.cpu.memory import Pointer, advance, load, load_factor, read, store
from normkit.kernels.cpu.record import Arguments
from normkit.kernels.cpu.schedule import Tile
from normkit.kernels.cpu.vector import LANES, Vector, narrow, square_root, where, wide


@helper
def statistics_of(tile: Tile, args: Arguments) -> tuple[Pointer, Pointer, Pointer]:
    """The counts, means and variances, from the tile's first group on."""
    counts = advance(args.statistics, tile.set * args.groups + tile.first_channel // args.group_size)
    return counts, advance(counts, args.sets * args.groups), advance(counts, 2 * args.sets * args.groups)


@helper
def repeat_for_fold(table: Pointer, channels: int, fold: int) -> None:
    for column in range(channels, channels * fold):
        table[column] = table[column - channels]


def merge_moments(tile: Tile, args: Arguments) -> None:
    """Combine the parts' means (`first`) and centred sums of squares (`second`) of each group, as Chan et al. do."""
    groups, count = tile.channels // args.group_size, tile.count[0]
    for part in range(1, args.parts):
        other = part * tile.part_stride
        added = tile.count[other]
        if added > 0:
            share = added / (count + added)
            for group in range(groups):
                difference = tile.first[other + group] - tile.first[group]
                tile.first[group] += difference * share
                tile.second[group] += tile.second[other + group] + difference * difference * count * share
            count += added
    counts, means, variances = statistics_of(tile, args)
    for group in range(groups):
        counts[group], means[group], variances[group] = count, tile.first[group], tile.second[group] / (count or 1.0)


def adopt_moments(tile: Tile, args: Arguments) -> None:
    """Use the given mean and variance, which count as infinitely many values. Without a variance, it is 1."""
    counts, means, variances = statistics_of(tile, args)
    first = tile.set * args.parameter_stride + tile.first_channel
    for channel in range(tile.channels):
        counts[channel] = math.inf
        means[channel] = read(args.mean, first + channel, 0.0)
        variances[channel] = read(args.variance, first + channel, 1.0)


@helper
def repeat_for_groups(table: Pointer, channels: int, size: int) -> None:
    """From an entry for each group to one for each channel."""
    if size > 1:
        for group in range(channels // size - 1, -1, -1):
            value = table[group]
            for channel in range(group * size, (group + 1) * size):
                table[channel] = value


@helper
def standardization_at(tile: Tile, args: Arguments, group: int, lanes: int) -> tuple[Vector, Vector, Vector]:
    """The groups' counts, means and 1/√(variance + eps)."""
    counts, means, variances = statistics_of(tile, args)
    count, inverse_root = load(counts, group, lanes), 1.0 / square_root(load(variances, group, lanes) + args.eps)
    # A lone element has no spread; a zero scale makes its gradient exactly zero.
    return count, load(means, group, lanes), where(count > 1.0, inverse_root, 0.0)


def coefficients(tile: Tile, args: Arguments) -> None:
    """This leaves in `offset` what rounding the mean to float32 lost. The shift makes up for it."""
    groups, first = tile.channels // args.group_size, tile.set * args.parameter_stride + tile.first_channel
    for group in range(0, groups, LANES):
        _, mean, inverse_root = standardization_at(tile, args, group, groups - group)
        store(tile.centre, group, LANES, mean)
        store(tile.unit, group, LANES, inverse_root)
        store(tile.offset, group, LANES, narrow(mean) - mean)
    for table in (tile.centre, tile.unit, tile.offset):
        repeat_for_groups(table, tile.channels, args.group_size)

    for channel in range(0, tile.channels, LANES):
        lanes = tile.channels - channel
        scale = load_factor(args.weight, first + channel, lanes) * load(tile.unit, channel, LANES)
        store(tile.scale, channel, LANES, scale)
        store(
            tile.shift,
            channel,
            LANES,
            load(args.bias, first + channel, lanes) + load(tile.offset, channel, LANES) * scale,
        )
    for table in (tile.centre, tile.scale, tile.shift, tile.unit):
        repeat_for_fold(table, tile.channels, args.fold)


@helper
def merged_sums(tile: Tile, parts: int, channel: int) -> tuple[Vector, Vector]:
    """Σ dz and Σ dz·(x − mean), from the parts' Σ dz (`first`) and Σ dz·(x − centre) (`second`)."""
    gradient = product = wide(0.0)
    for part in range(parts):
        gradient += load(tile.first, part * tile.part_stride + channel, LANES)
        product += load(tile.second, part * tile.part_stride + channel, LANES)
    return gradient, product + load(tile.offset, channel, LANES) * gradient


@helper
def add_to_groups(table: Pointer, channels: int, size: int) -> None:
    if size > 1:
        for group in range(channels // size):
            added = 0.0
            for channel in range(group * size, (group + 1) * size):
                added += table[channel]
            table[group] = added


def differentiate_pooling(tile: Tile, args: Arguments) -> None:
    """Add the tile's share to the parameter gradients, and find how x acts through its group's mean and variance."""
    dweight = advance(args.totals, tile.worker * 2 * args.totals_pitch + tile.first_channel)
    dbias, groups = advance(dweight, args.totals_pitch), tile.channels // args.group_size
    for channel in range(0, tile.channels, LANES):
        lanes = tile.channels - channel
        gradient, product = merged_sums(tile, args.parts, channel)
        store(dweight, channel, lanes, load(dweight, channel, lanes) + product * load(tile.unit, channel, LANES))
        store(dbias, channel, lanes, load(dbias, channel, lanes) + gradient)
        weight = load_factor(args.weight, tile.first_channel + channel, lanes)
        store(tile.first, channel, LANES, weight * gradient)
        store(tile.second, channel, LANES, weight * product)
    for table in (tile.first, tile.second):
        add_to_groups(table, tile.channels, args.group_size)

    for group in range(0, groups, LANES):
        count, mean, inverse_root = standardization_at(tile, args, group, groups - group)
        share = inverse_root / where(count > 1.0, count, 1.0)
        slope = load(tile.second, group, LANES) * inverse_root * share * -1.0
        store(tile.slope, group, LANES, slope)
        store(
            tile.offset,
            group,
            LANES,
            (narrow(mean) - mean) * inverse_root * slope - load(tile.first, group, LANES) * share,
        )
    for table in (tile.slope, tile.offset):
        repeat_for_groups(table, tile.channels, args.group_size)
        repeat_for_fold(table, tile.channels, args.fold)


def export_sums(tile: Tile, args: Arguments) -> None:
    """Write Σ dz and Σ dz·(x − mean) to `args.sums`, (2, sets, channels), for a pooling rule to differentiate."""
    first = tile.set * args.channels + tile.first_channel
    for channel in range(0, tile.channels, LANES):
        gradient, product = merged_sums(tile, args.parts, channel)
        store(args.sums, first + channel, tile.channels - channel, gradient)
        store(args.sums, args.sets * args.channels + first + channel, tile.channels - channel, product)


def import_slopes(tile: Tile, args: Arguments) -> None:
    """Read the slope and offset of dx = dz·scale + (x − mean)·slope + offset from `args.sums`."""
    means = statistics_of(tile, args)[1]
    first = tile.set * args.channels + tile.first_channel
    for channel in range(tile.channels):
        slope, offset = args.sums[first + channel], args.sums[args.sets * args.channels + first + channel]
        unit = np.float32(math.sqrt(abs(slope)))
        tile.unit[channel], tile.slope[channel] = unit, 0.0 if unit == 0 else slope / unit
        tile.offset[channel] = offset + (tile.centre[channel] - means[channel]) * slope
    for table in (tile.unit, tile.slope, tile.offset):
        repeat_for_fold(table, tile.channels, args.fold)
