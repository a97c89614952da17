"""Pooling moments over the ranks of a process group, differentiably: one collective forward, and one backward.

Ranks may take different paths, as one with a mask and one without do. So all paths send the same, in float64:

- forward, three rows: the count, the mean and s = 1/√(variance + eps) of the rank's own data;
- backward, two rows: the gradients of the pooled mean and variance, divided by `_units`. For Batch Norm those are
  weight·Σdy and weight·Σdy·(x − mean), which torch's fused operators give and take.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from normkit.reference.moments import Moments

# torch has renamed it. A build without distributed support has neither.
_all_gather_flat: Any = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)


def gather(own: Tensor, group: Any) -> Tensor:
    """Each rank's rows, along a new first axis."""
    ranks = dist.get_world_size(group)
    everyone = own.new_empty(ranks * own.numel())
    _all_gather_flat(everyone, own.view(-1), group=group)
    return everyone.view(ranks, *own.shape)


def variance_from(inverse_spread: Tensor, eps: float) -> Tensor:
    return (inverse_spread.pow(-2) - eps).clamp_min(0)


def pool_over_ranks(local: Moments, eps: float, group: Any) -> Moments:
    """The moments of all ranks' data, from each rank's (1, C) moments."""
    device = "cpu" if local.mean.is_mps else local.mean.device  # Apple's GPU has neither float64 nor collectives
    pooled = _Pool.apply(*[moment.to(device).double() for moment in local], eps, group)
    return Moments(*[moment.to(local.mean.dtype).to(local.mean.device) for moment in pooled])


def _units(variance: Tensor, eps: float) -> Tensor:
    inverse_spread = (variance.detach().double() + eps).rsqrt().clamp(1e-30, 1e30)
    return torch.stack([-inverse_spread, -0.5 * inverse_spread**3])


def sum_gradients(dmean: Tensor, dvariance: Tensor, variance: Tensor, eps: float, group: Any) -> Tensor:
    """All ranks' gradients of the pooled mean and variance, as two rows in float64."""
    units = _units(variance, eps)
    return _Sum.apply(torch.stack([dmean, dvariance]) / units, group) * units


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.group), None


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: Tensor, mean: Tensor, variance: Tensor, eps: float, group: Any) -> Any:
        counts, means, inverse_spreads = gather(torch.cat([count, mean, (variance + eps).rsqrt()]), group).unbind(1)
        pooled = Moments(counts, means, variance_from(inverse_spreads, eps)).pool(0)
        ctx.eps, ctx.group = eps, group
        ctx.save_for_backward(count / pooled.count.clamp_min(1), mean, pooled.mean, pooled.variance)
        ctx.mark_non_differentiable(pooled.count)
        return tuple(pooled)

    @staticmethod
    def backward(ctx: Any, _: Tensor, dmean: Tensor, dvariance: Tensor) -> Any:
        share, own_mean, mean, variance = ctx.saved_tensors
        dmean, dvariance = (share * sum_gradients(dmean, dvariance, variance, ctx.eps, ctx.group)).unbind()
        return None, dmean + 2 * dvariance * (own_mean - mean), dvariance, None, None
