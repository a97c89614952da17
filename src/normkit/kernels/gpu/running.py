"""The update of running statistics, by the rules of `normkit.reference.running`. One program does it all."""

from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from normkit.kernels.gpu.launch import Device
from normkit.kernels.gpu.memory import Block, Pointer, Size, is_finite, load_wide, rounded_for, store
from normkit.spec.families import Family
from normkit.spec.operands import RUNNING
from normkit.spec.options import Channelwise

CHANNELS = tl.constexpr(256)


@triton.jit
def _proposed(
    statistics: Pointer, mean: Pointer, variance: Pointer, channel: Block, sets: Size, channels: Size, momentum: Block
) -> tuple[Block, Block]:
    inside, table = channel < channels, tl.cast(sets, tl.int64) * channels
    rows, means, variances = (
        tl.zeros((CHANNELS,), tl.float64),
        tl.zeros((CHANNELS,), tl.float64),
        tl.zeros((CHANNELS,), tl.float64),
    )
    for row in range(sets):
        offsets = tl.cast(row, tl.int64) * channels + channel
        count = load_wide(statistics, offsets, inside)
        rows += tl.where(count > 1, 1.0, 0.0)
        means += tl.where(count > 1, load_wide(statistics, table + offsets, inside), 0.0)
        variances += tl.where(count > 1, load_wide(statistics, 2 * table + offsets, inside) * count / (count - 1), 0.0)
    new_mean = (1 - momentum) * load_wide(mean, channel, inside) + momentum * means / rows
    new_variance = (1 - momentum) * load_wide(variance, channel, inside) + momentum * variances / rows
    return rounded_for(mean, new_mean), rounded_for(variance, new_variance)


@triton.jit
def move_statistics(
    statistics: Pointer, mean: Pointer, variance: Pointer, batches: Pointer, skipped: Pointer, momentum: Block,
    sets: Size, channels: Size,
) -> None:  # fmt: skip
    if batches is not None:
        made = tl.load(batches)
    weight = 1 / (made.to(tl.float64) + 1) if momentum is None else tl.cast(momentum, tl.float64)
    broken = tl.zeros((CHANNELS,), tl.int32)
    for start in range(0, channels, CHANNELS):
        channel = start + tl.arange(0, CHANNELS)
        new_mean, new_variance = _proposed(statistics, mean, variance, channel, sets, channels, weight)
        broken += tl.where((channel >= channels) | (is_finite(new_mean) & is_finite(new_variance)), 0, 1)
    accepted = tl.sum(broken) == 0
    for start in range(0, channels, CHANNELS):
        channel = start + tl.arange(0, CHANNELS)
        new_mean, new_variance = _proposed(statistics, mean, variance, channel, sets, channels, weight)
        tl.debug_barrier()  # several threads may hold one channel, and all must have read it before one writes
        store(mean, channel, accepted & (channel < channels), new_mean)
        store(variance, channel, accepted & (channel < channels), new_variance)
    if batches is not None:
        tl.store(batches, made + 1, accepted)
    if skipped is not None:
        tl.store(skipped, tl.load(skipped) + tl.where(accepted, 0, 1))
        tl.store(skipped + 1, tl.where(accepted, 0, tl.load(skipped + 1) + 1))


class UpdatePlan:
    """The update alone, with the moments as x."""

    def __init__(self, family: Family, options: Channelwise, tensors: Mapping[str, Tensor]) -> None:
        self.device, self.momentum = Device(tensors["x"].device), options.momentum

    def forward(self, tensors: Mapping[str, Tensor]) -> None:
        moments, buffers = tensors["x"], [tensors.get(row.name) for row in RUNNING]
        momentum = None if self.momentum is None else float(self.momentum)
        self.device.launch(move_statistics, 1, moments, *buffers, momentum, len(moments) // 3, moments.shape[1])
