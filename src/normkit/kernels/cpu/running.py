"""The update of running statistics, by the rules of `normkit.reference.running`."""

import functools
import math

import torch
from torch import Tensor

from normkit.kernels.cpu.helpers import helper
from normkit.kernels.cpu.launch import Launch, address, dtype_of
from normkit.kernels.cpu.memory import load, read, rounded_for, store, valid_lanes, write
from normkit.kernels.cpu.record import Arguments, Record
from normkit.kernels.cpu.vector import LANES, Vector, total, where, wide
from normkit.reference.running import Running

RECORD = Record("statistics mean variance batches skipped", "sets channels", "momentum")

_CUMULATIVE = math.nan


@helper
def moved(args: Arguments, momentum: float, channel: int, lanes: int) -> tuple[Vector, Vector]:
    """The new mean and variance, in the buffers' own dtypes, since it is there that they must be finite."""
    table = args.sets * args.channels
    rows = means = variances = wide(0.0)
    for cell in range(channel, table, args.channels):
        count = load(args.statistics, cell, lanes)
        rows += where(count > 1.0, 1.0, 0.0)
        means += where(count > 1.0, load(args.statistics, table + cell, lanes), 0.0)
        variances += where(count > 1.0, load(args.statistics, 2 * table + cell, lanes) * (count / (count - 1.0)), 0.0)
    share = momentum / rows
    mean = wide(load(args.mean, channel, lanes)) * (1 - momentum) + means * share
    variance = wide(load(args.variance, channel, lanes)) * (1 - momentum) + variances * share
    return rounded_for(args.mean, mean), rounded_for(args.variance, variance)


def move_statistics(_first_worker: int, _end_worker: int, args: Arguments) -> None:
    momentum = 1 / (read(args.batches, 0, 0.0) + 1) if math.isnan(args.momentum) else args.momentum
    accepted = True
    for is_trial in (True, False):  # all or nothing; computing twice is cheaper than allocating scratch
        for channel in range(0, args.channels if accepted else 0, LANES):
            lanes = args.channels - channel
            mean, variance = moved(args, momentum, channel, lanes)
            if is_trial:
                accepted &= total(where(valid_lanes(None, 0, lanes), mean * 0.0 + variance * 0.0, 0.0)) == 0
            else:
                store(args.mean, channel, lanes, mean)
                store(args.variance, channel, lanes, variance)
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
        {**variant, "statistics": torch.float64},
        {**values, "momentum": _CUMULATIVE if momentum is None else momentum},
        workers=1,
    )


def update(running: Running, statistics: Tensor) -> None:
    """`statistics` is (3, sets, channels) in float64. All tensors are contiguous."""
    mean, variance, batches, skipped, momentum = running
    _, sets, channels = statistics.shape
    launch = _launch(sets, channels, momentum, mean.dtype, variance.dtype, dtype_of(batches), dtype_of(skipped))
    pointers = statistics.data_ptr(), mean.data_ptr(), variance.data_ptr(), address(batches), address(skipped)
    launch(RECORD.pack_pointers(*pointers))
