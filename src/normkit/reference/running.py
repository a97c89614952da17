"""The rules for running statistics. The kernels of every backend follow this one function."""

from typing import NamedTuple

import torch
from torch import Tensor

from normkit.reference.moments import Moments, widened


class Running(NamedTuple):
    """The tensors that a training call updates in place."""

    mean: Tensor
    variance: Tensor
    batches: Tensor | None  # updates made
    skipped: Tensor | None  # updates skipped: in all, and since the last one that was made
    momentum: float | None  # None: the cumulative average, which needs `batches`

    def operands(self) -> dict[str, Tensor | None]:
        return {
            "running_mean": self.mean,
            "running_var": self.variance,
            "num_batches_tracked": self.batches,
            "skipped_updates": self.skipped,
        }


@torch.no_grad()
def update(running: Running, moments: Moments) -> None:
    """Move the statistics towards the mean and unbiased variance in `moments`, averaged over its rows.

    Rows of fewer than two values have no variance and are left out. If no row remains, or any new value would not be
    finite, nothing changes but the count of skipped updates. No value is read on the host.
    """
    moments = Moments(*[moment.detach() for moment in moments])
    usable = moments.count > 1
    rows = usable.sum(0)
    if running.momentum is not None:
        momentum: Tensor | float = running.momentum
    else:
        assert running.batches is not None
        momentum = 1 / (running.batches + 1).to(moments.mean.dtype)

    def moved(old: Tensor, values: Tensor) -> Tensor:
        target = torch.where(usable, values, 0.0).sum(0) / rows  # NaN without rows
        return ((1 - momentum) * widened(old) + momentum * target).to(old.dtype)

    mean, variance = moved(running.mean, moments.mean), moved(running.variance, moments.unbiased_variance())
    accepted = (mean.isfinite() & variance.isfinite()).all()
    running.mean.copy_(torch.where(accepted, mean, running.mean))
    running.variance.copy_(torch.where(accepted, variance, running.variance))
    if running.batches is not None:
        running.batches.add_(accepted.to(running.batches.dtype))
    if running.skipped is not None:
        running.skipped.add_(~accepted)
        running.skipped[1:].mul_(~accepted)
