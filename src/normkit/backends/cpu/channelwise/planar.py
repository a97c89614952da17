"""The channelwise steps for the planar layout. Vectors run along the positions of one channel."""

from normkit.backends.cpu.call.arguments import Arguments
from normkit.backends.cpu.channelwise import schedule
from normkit.backends.cpu.channelwise.pointwise import (
    Coefficients,
    DxTerms,
    GradientSums,
    add_gradient,
    learns_activation,
    write_input_gradient,
    write_output,
)
from normkit.backends.cpu.channelwise.schedule import Tile
from normkit.backends.cpu.simd.functions import each_vector, helper
from normkit.backends.cpu.simd.memory import Pointer, advance, prefetch, prefetch_far, prefetch_result, valid_lanes
from normkit.backends.cpu.simd.vector import narrow, total
from normkit.backends.cpu.sums import SHORT_RUN, count_valid, flush_if_due, flushed, measure

SIGNATURE = schedule.SIGNATURE


@helper
def coefficients_of(tile: Tile, channel: int) -> Coefficients:
    return tile.centre[channel], tile.gain[channel], tile.offset[channel], tile.prelu[channel]


def moments(tile: Tile, args: Arguments) -> None:
    samples, size = tile.end_sample - tile.first_sample, args.group_size
    length = tile.end_position - tile.first_position
    mask = advance(args.mask, tile.first_sample * args.positions + tile.first_position)
    count = 0
    for sample in range(samples):
        count += count_valid(mask, sample * args.positions, length)
    tile.count[0] = count * size

    # A group is one channel of several samples, or several channels of one sample.
    runs, stride, mask_stride = samples, args.features * args.positions, args.positions
    if size > 1:
        runs, stride, mask_stride = size, args.positions, 0
        if length == args.positions and not args.has_mask:
            runs, length = 1, length * size
    pattern = length, runs, stride, mask_stride, args.near
    for group in range(tile.channels // size):
        plane = tile.first_sample * args.features + tile.first_channel + group * size
        x = advance(args.x, plane * args.positions + tile.first_position)
        tile.first[group], tile.second[group] = measure(x, mask, count * size, pattern)


@each_vector
def apply_to_plane(
    position: int, lanes: int, args: Arguments, start: int, mask: Pointer, coefficients: Coefficients
) -> None:
    index = start + position
    prefetch_far(args.x, index + args.ahead)
    prefetch(args.skip, index + args.near)
    prefetch_result(args.y, index + args.near, args.streams)
    write_output(args, index, lanes, valid_lanes(mask, position, lanes), coefficients)


def apply(tile: Tile, args: Arguments) -> None:
    for sample in range(tile.first_sample, tile.end_sample):
        mask = advance(args.mask, sample * args.positions)
        for channel in range(tile.channels):
            coefficients = coefficients_of(tile, channel)
            start = (sample * args.features + tile.first_channel + channel) * args.positions
            apply_to_plane(tile.first_position, tile.end_position, args, start, mask, coefficients)


@each_vector
def add_plane(
    position: int,
    lanes: int,
    sums: GradientSums,
    args: Arguments,
    start: int,
    mask: Pointer,
    coefficients: Coefficients,
) -> GradientSums:
    index = start + position
    prefetch(args.x, index + args.near)
    prefetch(args.dy, index + args.near)
    prefetch(args.skip, index + args.near)
    prefetch(args.dz, index + args.near)
    return add_gradient(sums, args, index, lanes, valid_lanes(mask, position, lanes), coefficients)


def gradient_sums(tile: Tile, args: Arguments) -> None:
    for channel in range(tile.channels):
        coefficients = coefficients_of(tile, channel)
        totals, (first, second), third, pending = (0.0, 0.0), (narrow(0.0), narrow(0.0)), 0.0, 0
        for sample in range(tile.first_sample, tile.end_sample):
            mask = advance(args.mask, sample * args.positions)
            start = (sample * args.features + tile.first_channel + channel) * args.positions
            for begin in range(tile.first_position, tile.end_position, SHORT_RUN):
                end = min(tile.end_position, begin + SHORT_RUN)
                first, second, learned = add_plane(
                    begin, end, (first, second, narrow(0.0)), args, start, mask, coefficients
                )
                totals, (first, second), pending = flush_if_due(totals, (first, second), pending, end - begin)
                third += total(learned)
        tile.first[channel], tile.second[channel] = flushed(totals, (first, second))
        if learns_activation(args):
            tile.third[channel] = third


@each_vector
def differentiate_plane(
    position: int, lanes: int, args: Arguments, start: int, mask: Pointer, coefficients: Coefficients, terms: DxTerms
) -> None:
    prefetch_far(args.x, start + position + args.ahead)
    prefetch_far(args.dy, start + position + args.ahead)
    prefetch_result(args.dx, start + position + args.near, args.streams)
    write_input_gradient(args, start + position, lanes, valid_lanes(mask, position, lanes), coefficients, terms)


def input_gradient(tile: Tile, args: Arguments) -> None:
    for sample in range(tile.first_sample, tile.end_sample):
        mask = advance(args.mask, sample * args.positions)
        for channel in range(tile.channels):
            coefficients = coefficients_of(tile, channel)
            terms = tile.unit[channel], tile.dx_factor[channel], tile.dx_offset[channel]
            start = (sample * args.features + tile.first_channel + channel) * args.positions
            differentiate_plane(tile.first_position, tile.end_position, args, start, mask, coefficients, terms)
