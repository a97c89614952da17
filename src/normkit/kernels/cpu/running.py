"""The update of running statistics, by the rules of `normkit.reference.running`."""

import functools
import math

import torch
from torch import Tensor

from normkit.kernels.cpu.launch import Launch, address, dtype_of, zeroed_scratch
from normkit.kernels.cpu.memory import advance, load, read, rounded_for, store, valid_lanes, write
from normkit.kernels.cpu.record import Arguments, Record
from normkit.kernels.cpu.totals import padded
from normkit.kernels.cpu.vector import LANES, total, where, wide
from normkit.reference.running import Running

RECORD = Record("statistics mean variance batches skipped proposed", sizes="sets channels pitch", reals="momentum")

_CUMULATIVE = math.nan


def move_statistics(_first_worker: int, _end_worker: int, args: Arguments) -> None:
    momentum = args.momentum
    if math.isnan(momentum):
        momentum = 1 / (read(args.batches, 0, 0.0) + 1)
    channels, table = args.channels, args.sets * args.channels
    poison = wide(0.0)  # stays zero while everything is finite
    for column in range(0, channels, LANES):
        lanes = channels - column
        rows = means = variances = wide(0.0)
        for row in range(args.sets):
            statistics = advance(args.statistics, row * channels + column)
            count = load(statistics, 0, lanes)
            usable = count > 1.0
            rows += where(usable, 1.0, 0.0)
            means += where(usable, load(statistics, table, lanes), 0.0)
            variances += where(usable, load(statistics, 2 * table, lanes) * count / (count - 1.0), 0.0)
        share = momentum / rows
        mean = rounded_for(args.mean, wide(load(args.mean, column, lanes)) * (1 - momentum) + means * share)
        variance = wide(load(args.variance, column, lanes)) * (1 - momentum) + variances * share
        variance = rounded_for(args.variance, variance)
        store(args.proposed, column, LANES, mean)
        store(args.proposed, args.pitch + column, LANES, variance)
        poison += where(valid_lanes(None, 0, lanes), mean * 0.0 + variance * 0.0, 0.0)

    if total(poison) == 0:
        for column in range(0, channels, LANES):
            store(args.mean, column, channels - column, load(args.proposed, column, LANES))
            store(args.variance, column, channels - column, load(args.proposed, args.pitch + column, LANES))
        write(args.batches, 0, read(args.batches, 0, 0.0) + 1)
        write(args.skipped, 1, 0)
    else:
        write(args.skipped, 0, read(args.skipped, 0, 0.0) + 1)
        write(args.skipped, 1, read(args.skipped, 1, 0.0) + 1)


@functools.lru_cache(maxsize=1024)
def _launch(sets: int, channels: int, momentum: float | None, *dtypes: torch.dtype | None) -> Launch:
    variant = dict(zip(("mean", "variance", "batches", "skipped"), dtypes, strict=True))
    values = {"sets": sets, "channels": channels, "pitch": padded(channels)}
    return Launch(
        move_statistics,
        RECORD,
        {**variant, "statistics": torch.float64, "proposed": torch.float32},
        {**values, "momentum": _CUMULATIVE if momentum is None else momentum},
        workers=1,
    )


def update(running: Running, statistics: Tensor) -> None:
    """`statistics` is (3, sets, channels) in float64. All tensors are contiguous."""
    mean, variance, batches, skipped, momentum = running
    _, sets, channels = statistics.shape
    launch = _launch(sets, channels, momentum, mean.dtype, variance.dtype, dtype_of(batches), dtype_of(skipped))
    _owner, proposed = zeroed_scratch(8 * (channels + LANES))
    pointers = statistics.data_ptr(), mean.data_ptr(), variance.data_ptr(), address(batches), address(skipped)
    launch(RECORD.pack_pointers(*pointers, proposed))
