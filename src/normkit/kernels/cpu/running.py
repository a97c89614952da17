"""The update of running statistics, by the rules of `normkit.reference.running`."""

import functools
import math

import torch
from torch import Tensor

from normkit.kernels.cpu.launch import Launch, address, dtype_of, zeroed_scratch
from normkit.kernels.cpu.memory import read, write
from normkit.kernels.cpu.record import Arguments, Record
from normkit.reference.running import Running

RECORD = Record("statistics mean variance batches skipped new_mean new_variance", "sets channels", "momentum")

_CUMULATIVE = math.nan


def move_statistics(_first_worker: int, _end_worker: int, args: Arguments) -> None:
    momentum = args.momentum
    if math.isnan(momentum):
        momentum = 1 / (read(args.batches, 0, 0.0) + 1)
    channels, table, accepted = args.channels, args.sets * args.channels, True
    for channel in range(channels):
        rows = means = variances = 0.0
        for cell in range(channel, table, channels):
            count = args.statistics[cell]
            if count > 1:
                rows += 1
                means += args.statistics[table + cell]
                variances += args.statistics[2 * table + cell] * (count / (count - 1))
        share = momentum / rows
        # They are tried out in scratch of the buffers' own dtypes, since it is there that they must be finite.
        write(args.new_mean, channel, read(args.mean, channel, 0.0) * (1 - momentum) + means * share)
        write(args.new_variance, channel, read(args.variance, channel, 0.0) * (1 - momentum) + variances * share)
        accepted &= math.isfinite(read(args.new_mean, channel, 0.0) + read(args.new_variance, channel, 0.0))

    if accepted:
        for channel in range(channels):
            args.mean[channel], args.variance[channel] = args.new_mean[channel], args.new_variance[channel]
    write(args.batches, 0, read(args.batches, 0, 0.0) + accepted)
    write(args.skipped, 0, read(args.skipped, 0, 0.0) + (not accepted))
    write(args.skipped, 1, 0.0 if accepted else read(args.skipped, 1, 0.0) + 1)


@functools.lru_cache(maxsize=1024)
def _launch(sets: int, channels: int, momentum: float | None, *dtypes: torch.dtype | None) -> Launch:
    variant = dict(zip(("mean", "variance", "batches", "skipped"), dtypes, strict=True))
    values = {"sets": sets, "channels": channels}
    return Launch(
        move_statistics,
        RECORD,
        {**variant, "statistics": torch.float64, "new_mean": dtypes[0], "new_variance": dtypes[1]},
        {**values, "momentum": _CUMULATIVE if momentum is None else momentum},
        workers=1,
    )


def update(running: Running, statistics: Tensor) -> None:
    """`statistics` is (3, sets, channels) in float64. All tensors are contiguous."""
    mean, variance, batches, skipped, momentum = running
    _, sets, channels = statistics.shape
    launch = _launch(sets, channels, momentum, mean.dtype, variance.dtype, dtype_of(batches), dtype_of(skipped))
    _owner, scratch = zeroed_scratch(8 * channels)
    pointers = statistics.data_ptr(), mean.data_ptr(), variance.data_ptr(), address(batches), address(skipped)
    launch(RECORD.pack_pointers(*pointers, scratch, scratch + 4 * channels))
