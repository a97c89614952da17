"""Batch Renormalization."""

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.types import Device

from normkit import extend
from normkit.extend import Act, Modulation, Moments, Pooling


@extend.pooling_rule
def renormalize(
    planes: Moments,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    batches: Tensor,
    momentum: float | None,
    eps: float,
    r_max: float,
    d_max: float,
    warmup_steps: int,
) -> Pooling:
    batch = planes.pool(0)
    count, batch_mean, batch_variance = (moment.detach() for moment in batch)
    spread, running_spread = (batch_variance + eps).sqrt(), (variance + eps).sqrt()
    r = (spread / running_spread).clamp(1 / r_max, r_max)
    d = ((batch_mean - mean) / running_spread).clamp(-d_max, d_max)
    if warmup_steps:
        is_warm = batches >= warmup_steps
        r, d = torch.where(is_warm, r, 1.0), torch.where(is_warm, d, 0.0)
    # The method averages standard deviations. Averaging this in place of the unbiased variance comes to the same.
    share = 1 / (batches + 1) if momentum is None else momentum
    target = batch_variance - (1 - share) * (spread - running_spread).square()
    tracked = Moments(count, batch_mean, target * (count - 1) / count.clamp_min(1))
    return Pooling(batch.mean, r * batch.inverse_spread(eps), d, tracked).affine(weight, bias)


def _limit(name: str, value: Any, lowest: float) -> Any:
    """In compiled code a schedule's tensor stays one, so that one graph serves all its values."""
    if isinstance(value, Tensor) and torch.compiler.is_compiling():
        return value.detach().clamp_min(lowest)
    value = float(value) if isinstance(value, Tensor) else value
    extend.check_number(name, value, lowest)
    return value


class BatchRenorm(extend.TrackingLayer):
    """Batch Norm that is corrected towards its running statistics, for small or correlated batches. Ioffe, 2017.

    In training, y = weight·(r·(x − μ_B)/s_B + d) + bias, with r = s_B/s and d = (μ_B − μ)/s. Here μ_B and s_B are
    the batch's mean and standard deviation, and μ and s the running ones. r and d are clipped, and get no gradient.
    In eval mode it is Batch Norm, whose state dict it has: `running_var` holds s² − eps.

    Args:
        num_features: C, for input of shape (N, C, ...).
        r_max: r is clipped to [1/r_max, r_max]. A schedule may set this attribute, starting from 1.
        d_max: d is clipped to [−d_max, d_max]. A schedule may set this attribute, starting from 0.
        warmup_steps: For so many updates, counted by `num_batches_tracked`, r is 1 and d is 0, as CrossQ needs.
        eps: Added to the variance, inside the root.
        momentum: The weight of each new batch in the running statistics. None averages over all batches.
        affine: Whether to learn a weight and a bias for each channel.
        device: Where to create the layer's tensors.
        dtype: The dtype of the parameters.
        bias: False leaves out the learned bias.

    Example:
        >>> norm = normkit.BatchRenorm(16, r_max=1, d_max=0)  # Batch Norm, at first
        >>> norm.r_max, norm.d_max = 3, 5
        >>> y = norm(torch.randn(2, 16, 12, 12), act="relu")
    """

    warmup_steps = 0

    def __init__(
        self,
        num_features: int,
        r_max: float = 3.0,
        d_max: float = 5.0,
        *,
        warmup_steps: int = 0,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, True, device, dtype, bias=bias)
        extend.check_integer("warmup_steps", warmup_steps, lowest=0)
        self.r_max, self.d_max, self.warmup_steps = r_max, d_max, warmup_steps
        self._limits()

    def _limits(self) -> tuple[Any, Any]:
        return _limit("r_max", self.r_max, 1), _limit("d_max", self.d_max, 0)

    def normalize(
        self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None, **modulation: Unpack[Modulation]
    ) -> Tensor:
        running = self.running()  # None also while `track_running_stats` is off, which stops only the updates
        if not self.training or self.running_mean is None:
            return super().normalize(input, act, skip, mask, **modulation)
        extend.check_channels(input, self.num_features)
        extend.check_number("eps", self.eps)
        if mask is None:
            extend.check_spread(input, per_sample=False)
        tensors = self.weight, self.bias, self.running_mean, self.running_var, self.num_batches_tracked
        constants = 0.0 if running is None else running.momentum, self.eps, *self._limits(), self.warmup_steps
        return extend.run_rule(renormalize, input, tensors, constants, act, skip, mask, running, **modulation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, r_max={self.r_max}, d_max={self.d_max}, warmup_steps={self.warmup_steps}"
