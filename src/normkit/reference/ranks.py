"""Pooling moments over the ranks of a process group, differentiably."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from normkit.reference.moments import Moments


def pool_over_ranks(local: Moments, group_name: str) -> Moments:
    """The moments of all ranks' data, from each rank's (1, C) moments. One collective forward, one backward."""
    everyone = _Gather.apply(torch.cat(local), group_name)
    return Moments(*everyone.unbind(1)).pool(0)


def sum_over_ranks(values: Tensor, group_name: str) -> Tensor:
    total: Tensor = _Sum.apply(values, group_name)
    return total


def _group(name: str) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group_name: str) -> Tensor:
        ctx.group_name = group_name
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=_group(group_name))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(gradient, ctx.group_name), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group_name: str) -> Tensor:
        group = _group(group_name)
        ctx.group_name, ctx.rank = group_name, group.rank()
        everyone = values.new_empty(group.size(), *values.shape)
        dist.all_gather(list(everyone.unbind()), values.contiguous(), group=group)
        return everyone

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(gradient, ctx.group_name)[ctx.rank], None
