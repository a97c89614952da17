"""The channelwise steps that work on a tile's tables and not on its data. They compute in float64.

`args.statistics` is (3, sets, groups): count, mean and biased variance.
"""

import math

from normkit.backends.cpu.call.arguments import Arguments, padded
from normkit.backends.cpu.channelwise import schedule
from normkit.backends.cpu.channelwise.schedule import Tile
from normkit.backends.cpu.epilogue import differentiate_modulation, modulated
from normkit.backends.cpu.simd.functions import helper
from normkit.backends.cpu.simd.memory import Pointer, advance, load, load_factor, store
from normkit.backends.cpu.simd.vector import LANES, Vector, absolute, narrow, square_root, where, wide

SIGNATURE = schedule.SIGNATURE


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
    """Use the given mean and variance, which count as infinitely many values."""
    counts, means, variances = statistics_of(tile, args)
    for channel in range(0, tile.channels, LANES):
        lanes = tile.channels - channel
        store(counts, channel, lanes, math.inf)
        store(means, channel, lanes, load(args.mean, tile.first_channel + channel, lanes))
        store(variances, channel, lanes, load(args.variance, tile.first_channel + channel, lanes))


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
    # A lone element has no spread; a zero here makes its gradient exactly zero.
    return count, load(means, group, lanes), where(count > 1.0, inverse_root, 0.0)


@helper
def set_affine(tile: Tile, args: Arguments, channel: int, gain: Vector, bias: Vector) -> None:
    """The offset makes up for what rounding the mean to float32 lost."""
    first, lanes = tile.first_channel + channel, tile.channels - channel
    store(tile.gain, channel, LANES, gain)
    store(tile.offset, channel, LANES, bias + load(tile.rounding, channel, LANES) * gain)
    if args.has_prelu:
        store(tile.prelu, channel, LANES, load(args.prelu, tile.set * args.prelu_step_0 + first, lanes))
    if args.has_floor:  # which takes the table of a PReLU
        floor = load(args.floor, tile.set * args.floor_step_0 + first, lanes)
        store(tile.prelu, channel, LANES, floor)
        store(tile.gain, channel, LANES, where(floor <= math.inf, gain, math.nan))  # a comparison would hide a NaN


@helper
def fold_affine(tile: Tile, args: Arguments) -> None:
    for table in (tile.centre, tile.gain, tile.offset, tile.unit, tile.prelu):
        repeat_for_fold(table, tile.channels, args.fold)


def coefficients(tile: Tile, args: Arguments) -> None:
    groups = tile.channels // args.group_size
    for group in range(0, groups, LANES):
        _, mean, inverse_root = standardization_at(tile, args, group, groups - group)
        store(tile.centre, group, LANES, mean)
        store(tile.unit, group, LANES, inverse_root)
        store(tile.rounding, group, LANES, narrow(mean) - mean)
    for table in (tile.centre, tile.unit, tile.rounding):
        repeat_for_groups(table, tile.channels, args.group_size)

    for channel in range(0, tile.channels, LANES):
        own, lanes = tile.first_channel + channel, tile.channels - channel
        weight, bias = modulated(args, load_factor(args.weight, own, lanes), tile.set, own, lanes)
        set_affine(tile, args, channel, weight * load(tile.unit, channel, LANES), bias)
    fold_affine(tile, args)


def adopt_tables(tile: Tile, args: Arguments) -> None:
    """Use the centre, scale and shift that a pooling rule decided."""
    for channel in range(0, tile.channels, LANES):
        own, lanes = tile.first_channel + channel, tile.channels - channel
        centre = load(args.centre, tile.set * args.centre_step_0 + own, lanes)
        store(tile.centre, channel, LANES, centre)
        store(tile.rounding, channel, LANES, narrow(centre) - centre)
        scale, shift = modulated(args, narrow(1.0), tile.set, own, lanes)
        set_affine(tile, args, channel, scale, shift)
    fold_affine(tile, args)


@helper
def merged_sums(tile: Tile, parts: int, channel: int) -> tuple[Vector, Vector]:
    """Σ dz and Σ dz·(x − mean), from the parts' Σ dz (`first`) and Σ dz·(x − centre) (`second`)."""
    gradient = product = wide(0.0)
    for part in range(parts):
        gradient += load(tile.first, part * tile.part_stride + channel, LANES)
        product += load(tile.second, part * tile.part_stride + channel, LANES)
    return gradient, product + load(tile.rounding, channel, LANES) * gradient


def write_prelu_gradient(tile: Tile, args: Arguments) -> None:
    for channel in range(0, tile.channels, LANES):
        gradient = wide(0.0)
        for part in range(args.parts):
            gradient += load(tile.third, part * tile.part_stride + channel, LANES)
        index, lanes = tile.set * args.features + tile.first_channel + channel, tile.channels - channel
        store(args.dprelu, index, lanes, gradient)
        store(args.dfloor, index, lanes, gradient)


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
    dweight = advance(args.totals, tile.worker * 2 * padded(args.features))
    dbias, groups = advance(dweight, padded(args.features)), tile.channels // args.group_size
    for channel in range(0, tile.channels, LANES):
        own, lanes = tile.first_channel + channel, tile.channels - channel
        (gradient, product), weight = merged_sums(tile, args.parts, channel), load_factor(args.weight, own, lanes)
        normalized = product * load(tile.unit, channel, LANES)
        for_weight, for_bias = differentiate_modulation(args, weight, tile.set, own, lanes, gradient, normalized)
        store(dweight, own, lanes, load(dweight, own, lanes) + for_weight)
        store(dbias, own, lanes, load(dbias, own, lanes) + for_bias)
        weight, _ = modulated(args, weight, tile.set, own, lanes)
        store(tile.first, channel, LANES, weight * gradient)
        store(tile.second, channel, LANES, weight * product)
    for table in (tile.first, tile.second):
        add_to_groups(table, tile.channels, args.group_size)

    for group in range(0, groups, LANES):
        count, mean, inverse_root = standardization_at(tile, args, group, groups - group)
        share = inverse_root / where(count > 1.0, count, 1.0)
        factor = load(tile.second, group, LANES) * inverse_root * share * -1.0
        offset = (narrow(mean) - mean) * inverse_root * factor - load(tile.first, group, LANES) * share
        store(tile.dx_factor, group, LANES, factor)
        store(tile.dx_offset, group, LANES, offset)
    for table in (tile.dx_factor, tile.dx_offset):
        repeat_for_groups(table, tile.channels, args.group_size)
        repeat_for_fold(table, tile.channels, args.fold)


def add_up_parameters(_: Tile, args: Arguments) -> None:
    """The last step of a backward pass: the sum of the workers' totals."""
    pitch = padded(args.features)
    for channel in range(0, args.features, LANES):
        weights = biases = wide(0.0)
        for worker in range(args.workers):
            weights += load(args.totals, 2 * worker * pitch + channel, LANES)
            biases += load(args.totals, (2 * worker + 1) * pitch + channel, LANES)
        store(args.dweight, channel, args.features - channel, weights)
        store(args.dbias, channel, args.features - channel, biases)


def write_table_gradients(tile: Tile, args: Arguments) -> None:
    """Those of a pooling rule's centre, scale and shift."""
    for channel in range(0, tile.channels, LANES):
        own, lanes = tile.first_channel + channel, tile.channels - channel
        gradient, product = merged_sums(tile, args.parts, channel)
        _, scaled = differentiate_modulation(args, narrow(1.0), tile.set, own, lanes, gradient, product)
        store(args.dcentre, tile.set * args.features + own, lanes, scaled * -1.0)


def adopt_dx_terms(tile: Tile, args: Arguments) -> None:
    """Use the terms that differentiating a pooling rule gave. The root of the factor serves as the unit."""
    for channel in range(0, tile.channels, LANES):
        own, lanes = tile.first_channel + channel, tile.channels - channel
        factor = load(args.dx_factor, tile.set * args.dx_factor_step_0 + own, lanes)
        offset = load(args.dx_offset, tile.set * args.dx_offset_step_0 + own, lanes)
        unit = narrow(square_root(absolute(factor)))
        store(tile.unit, channel, LANES, unit)
        store(tile.dx_factor, channel, LANES, where(unit <= 0.0, 0.0, factor / unit))
        store(tile.dx_offset, channel, LANES, offset + load(tile.rounding, channel, LANES) * factor)
    for table in (tile.unit, tile.dx_factor, tile.dx_offset):
        repeat_for_fold(table, tile.channels, args.fold)
