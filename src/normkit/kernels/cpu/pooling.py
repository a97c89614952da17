"""The channelwise steps that work on a tile's tables and not on its data. They compute in float64.

`args.statistics` is (3, sets, groups): count, mean and biased variance.
"""

import math

import numpy as np

from normkit.kernels.cpu.helpers import helper
from normkit.kernels.cpu.memory import Pointer, advance, read
from normkit.kernels.cpu.record import Arguments
from normkit.kernels.cpu.schedule import Tile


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
        counts[group], means[group], variances[group] = count, tile.first[group], tile.second[group] / max(count, 1)


def adopt_moments(tile: Tile, args: Arguments) -> None:
    """Use the given mean and variance, which count as infinitely many values. Without a variance, it is 1."""
    counts, means, variances = statistics_of(tile, args)
    first = tile.set * args.parameter_stride + tile.first_channel
    for channel in range(tile.channels):
        counts[channel] = math.inf
        means[channel] = read(args.mean, first + channel, 0.0)
        variances[channel] = read(args.variance, first + channel, 1.0)


def coefficients(tile: Tile, args: Arguments) -> None:
    counts, means, variances = statistics_of(tile, args)
    first, size = tile.set * args.parameter_stride + tile.first_channel, args.group_size
    for group in range(tile.channels // size):
        # A lone element has no spread; a zero scale makes its gradient exactly zero.
        inverse_root = 1 / math.sqrt(variances[group] + args.eps) if counts[group] > 1 else 0.0
        centre = np.float32(means[group])
        for channel in range(group * size, (group + 1) * size):
            scale = read(args.weight, first + channel, 1.0) * inverse_root
            tile.centre[channel], tile.scale[channel], tile.unit[channel] = centre, scale, inverse_root
            # The shift makes up for what rounding the mean to float32 lost.
            tile.shift[channel] = read(args.bias, first + channel, 0.0) + (centre - means[group]) * scale
    for table in (tile.centre, tile.scale, tile.shift, tile.unit):
        repeat_for_fold(table, tile.channels, args.fold)


@helper
def merged_sums(tile: Tile, parts: int, channel: int, mean: float) -> tuple[float, float]:
    """Σ dz and Σ dz·(x − mean) of one channel, from the parts' Σ dz (`first`) and Σ dz·(x − centre) (`second`)."""
    gradient = product = 0.0
    for part in range(parts):
        gradient += tile.first[part * tile.part_stride + channel]
        product += tile.second[part * tile.part_stride + channel]
    return gradient, product + (tile.centre[channel] - mean) * gradient


def differentiate_pooling(tile: Tile, args: Arguments) -> None:
    """Add the tile's share to the parameter gradients, and find how x acts through its group's mean and variance."""
    counts, means, variances = statistics_of(tile, args)
    dweight = advance(args.totals, tile.worker * 2 * args.totals_pitch + tile.first_channel)
    dbias, size = advance(dweight, args.totals_pitch), args.group_size
    for group in range(tile.channels // size):
        inverse_root = 1 / math.sqrt(variances[group] + args.eps) if counts[group] > 1 else 0.0
        gradients = products = 0.0
        for channel in range(group * size, (group + 1) * size):
            gradient, product = merged_sums(tile, args.parts, channel, means[group])
            dweight[channel] += product * inverse_root
            dbias[channel] += gradient
            weight = read(args.weight, tile.first_channel + channel, 1.0)
            gradients += weight * gradient
            products += weight * product
        share = inverse_root / max(counts[group], 1)
        slope = -products * inverse_root * share
        offset = (tile.centre[group * size] - means[group]) * inverse_root * slope - gradients * share
        for channel in range(group * size, (group + 1) * size):
            tile.slope[channel], tile.offset[channel] = slope, offset
    for table in (tile.slope, tile.offset):
        repeat_for_fold(table, tile.channels, args.fold)


def export_sums(tile: Tile, args: Arguments) -> None:
    """Write Σ dz and Σ dz·(x − mean) to `args.sums`, (2, sets, channels), for a pooling rule to differentiate."""
    means = statistics_of(tile, args)[1]
    first = tile.set * args.channels + tile.first_channel
    for channel in range(tile.channels):
        gradient, product = merged_sums(tile, args.parts, channel, means[channel])
        args.sums[first + channel], args.sums[args.sets * args.channels + first + channel] = gradient, product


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
