"""Pooling moments over the ranks of a process group, differentiably."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from normkit.reference.moments import Moments


def pool_over_ranks(local: Moments, group: Any) -> Moments:
    """The moments of all ranks' data, from each rank's (1, C) moments. One collective forward, one backward."""
    # In one dtype, since a rank with an empty batch has its moments from the formula.
    everyone = _Gather.apply(torch.cat(local).double(), group)
    return Moments(*[moment.to(local.mean.dtype) for moment in Moments(*everyone.unbind(1)).pool(0)])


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


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, ctx.rank = group, dist.get_rank(group)
        everyone = [torch.empty_like(values) for _ in range(dist.get_world_size(group))]
        dist.all_gather(everyone, values, group=group)
        return torch.stack(everyone)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.group)[ctx.rank], None
