"""The channelwise steps for the planar layout. Vectors run along the positions of one channel."""

from normkit.kernels.cpu.activation import activate
from normkit.kernels.cpu.memory import advance, load, prefetch, store, valid_lanes
from normkit.kernels.cpu.record import Arguments
from normkit.kernels.cpu.schedule import Tile
from normkit.kernels.cpu.sums import count_valid, measure
from normkit.kernels.cpu.tuning import PREFETCH_AHEAD, SHORT_SUM
from normkit.kernels.cpu.vector import LANES, narrow, total, where


def moments(tile: Tile, args: Arguments) -> None:
    samples, size = tile.end_sample - tile.first_sample, args.group_size
    length = tile.end_position - tile.first_position
    mask = advance(args.mask, tile.first_sample * args.positions + tile.first_position)
    count = 0
    for sample in range(samples):
        count += count_valid(mask, sample * args.positions, length)
    tile.count[0] = count * size

    # A group is one channel of several samples, or several channels of one sample.
    runs, stride, mask_stride = samples, args.channels * args.positions, args.positions
    if size > 1:
        runs, stride, mask_stride = size, args.positions, 0
        if length == args.positions and not args.has_mask:
            runs, length = 1, length * size
    for group in range(tile.channels // size):
        plane = tile.first_sample * args.channels + tile.first_channel + group * size
        x = advance(args.x, plane * args.positions + tile.first_position)
        tile.first[group], tile.second[group] = measure(x, mask, count * size, length, runs, stride, mask_stride)


def apply(tile: Tile, args: Arguments) -> None:
    end = tile.end_position
    for sample in range(tile.first_sample, tile.end_sample):
        mask = advance(args.mask, sample * args.positions)
        for channel in range(tile.channels):
            centre, scale, shift = tile.centre[channel], tile.scale[channel], tile.shift[channel]
            start = (sample * args.channels + tile.first_channel + channel) * args.positions
            for position in range(tile.first_position, end, LANES):
                index, lanes = start + position, end - position
                prefetch(args.skip, index + PREFETCH_AHEAD)
                prefetch(args.y, index + PREFETCH_AHEAD)
                z = (load(args.x, index, lanes) - centre) * scale + shift + load(args.skip, index, lanes)
                y = activate(args.act, z, z, args.slope)[0]
                store(args.y, index, lanes, where(valid_lanes(mask, position, lanes), y, 0.0))


def gradient_sums(tile: Tile, args: Arguments) -> None:
    end = tile.end_position
    for channel in range(tile.channels):
        centre, scale, shift = tile.centre[channel], tile.scale[channel], tile.shift[channel]
        first = second = 0.0
        gradients = products = zero = narrow(0.0)
        pending = 0
        for sample in range(tile.first_sample, tile.end_sample):
            mask = advance(args.mask, sample * args.positions)
            start = (sample * args.channels + tile.first_channel + channel) * args.positions
            for position in range(tile.first_position, end, LANES):
                index, lanes = start + position, end - position
                prefetch(args.x, index + PREFETCH_AHEAD)
                prefetch(args.dy, index + PREFETCH_AHEAD)
                prefetch(args.skip, index + PREFETCH_AHEAD)
                prefetch(args.gated, index + PREFETCH_AHEAD)
                valid = valid_lanes(mask, position, lanes)
                deviation = where(valid, load(args.x, index, lanes) - centre, 0.0)
                z = deviation * scale + shift + load(args.skip, index, lanes)
                dz = where(valid, activate(args.act, z, load(args.dy, index, lanes), args.slope)[1], 0.0)
                store(args.gated, index, lanes, dz)
                gradients += dz
                products += dz * deviation
                pending += 1
                if pending == SHORT_SUM:
                    first, second = first + total(gradients), second + total(products)
                    gradients, products, pending = zero, zero, 0
        tile.first[channel], tile.second[channel] = first + total(gradients), second + total(products)


def input_gradient(tile: Tile, args: Arguments) -> None:
    """dx goes to `args.y`."""
    end = tile.end_position
    for sample in range(tile.first_sample, tile.end_sample):
        mask = advance(args.mask, sample * args.positions)
        for channel in range(tile.channels):
            centre, scale, shift = tile.centre[channel], tile.scale[channel], tile.shift[channel]
            unit, slope, offset = tile.unit[channel], tile.slope[channel], tile.offset[channel]
            start = (sample * args.channels + tile.first_channel + channel) * args.positions
            for position in range(tile.first_position, end, LANES):
                index, lanes = start + position, end - position
                prefetch(args.y, index + PREFETCH_AHEAD)
                valid = valid_lanes(mask, position, lanes)
                deviation = load(args.x, index, lanes) - centre
                if args.has_gated:
                    dz = load(args.gated, index, lanes)
                else:
                    z = deviation * scale + shift + load(args.skip, index, lanes)
                    dz = activate(args.act, z, load(args.dy, index, lanes), args.slope)[1]
                    store(args.dskip, index, lanes, where(valid, dz, 0.0))
                dx = dz * scale + (deviation * unit * slope + offset) if args.training else dz * scale
                store(args.y, index, lanes, where(valid, dx, 0.0))
