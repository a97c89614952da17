"""The rules for running statistics. The kernels of every backend follow these functions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit.internals import is_recorded
from normkit.reference.moments import Moments, widened
from normkit.spec.operands import RUNNING, Operands

_NAMES = [row.name for row in RUNNING]


class Running(NamedTuple):
    """The running statistics that a training call updates in place. `TrackingLayer.running` gives a layer's own.

    Args:
        mean: Of shape (C,).
        variance: Of shape (C,), and unbiased.
        batches: An int64 scalar that counts the updates.
        skipped: Two int64 counts of skipped updates: in all, and since the last one that was made.
        momentum: The weight of each new batch. None averages over all batches, and needs `batches`. In compiled code it
            may be a tensor.

    Example:
        >>> extend.TrackingLayer(3).running().variance
        tensor([1., 1., 1.])
    """

    mean: Tensor
    variance: Tensor
    batches: Tensor | None
    skipped: Tensor | None
    momentum: Any

    def operands(self) -> dict[str, Tensor | None]:
        return {
            "running_mean": self.mean,
            "running_var": self.variance,
            "num_batches_tracked": self.batches,
            "skipped_updates": self.skipped,
        }

    def stacked(self) -> Tensor:
        """A copy of the mean and the variance, as (2, C)."""
        return torch.stack([self.mean, self.variance])


def targets_of(moments: Moments) -> Tensor:
    """The mean and the unbiased variance, averaged over the rows of `moments`, as (2, C).

    Rows of fewer than two values have no variance and are left out. If no row remains, the result is NaN.
    """
    usable = moments.count > 1
    values = torch.stack([moments.mean, moments.unbiased_variance()]).detach()
    return torch.where(usable, values, 0.0).sum(1) / usable.sum(0)


def moved_towards(running: Running, targets: Tensor) -> Tensor:
    """Where one update would take the statistics, as (2, C)."""
    old, momentum = widened(running.stacked()), running.momentum
    if momentum is None:
        assert running.batches is not None
        return torch.addcdiv(old, targets - old, running.batches + 1)
    return (1 - momentum) * old + momentum * targets


def takes_shortcuts(tensor: Tensor) -> bool:
    """Whether to save launches by writing through views and `out=`, and by finding NaN with a norm.

    A graph gains nothing by that, and other devices' operators are not known to allow it.
    """
    return (tensor.is_cuda or tensor.is_cpu) and not is_recorded()


def accept(running: Running, moved: Tensor) -> None:
    """Store the (2, C) statistics. If any would not be finite, nothing changes but the count of skipped updates.

    No value is read on the host. On a GPU each operator is a launch, so outside a graph there are only eight.
    """
    buffers = running.mean, running.variance
    rows = moved.unbind()
    if not running.mean.dtype == running.variance.dtype == moved.dtype:
        rows = tuple(row.to(buffer.dtype) for row, buffer in zip(rows, buffers, strict=True))
        moved = torch.stack(rows)
    is_eager = takes_shortcuts(moved) and moved.numel() > 0
    accepted = torch.linalg.vector_norm(moved, torch.inf) < torch.inf if is_eager else moved.isfinite().all()
    for row, buffer in zip(rows, buffers, strict=True):
        if is_eager:
            torch.where(accepted, row, buffer, out=buffer)
        else:
            buffer.copy_(torch.where(accepted, row, buffer))
    if running.batches is not None:
        running.batches.add_(accepted if is_eager else accepted.to(running.batches.dtype))
    if running.skipped is not None:
        refused = ~accepted
        running.skipped.add_(refused)
        running.skipped[1].mul_(refused)


def update(running: Running, moments: Moments) -> None:
    accept(running, moved_towards(running, targets_of(moments)))


def separated(options: Any, operands: Operands) -> tuple[Operands, Running | None]:
    """The operands that are only read, and those to update."""
    if operands.get("running_mean") is None:
        return operands, None
    fields: Any = [*[operands.get(name) for name in _NAMES], options.momentum]
    return {name: t for name, t in operands.items() if name not in _NAMES}, Running(*fields)
