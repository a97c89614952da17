"""Any other channelwise method: the moments of each plane, a pooling rule, and one affine map for each plane."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from normkit.reference.channelwise import centre_groups, finish, unpadded
from normkit.reference.layout import per_channel
from normkit.reference.moments import Moments
from normkit.reference.ranks import pool_over_ranks


class Pooling(NamedTuple):
    """What a rule decides: y = (x − centre)·scale + shift, each broadcastable to (N, C)."""

    centre: Tensor
    scale: Tensor
    shift: Tensor
    tracked: Moments | None = None  # (1, C) moments for the running statistics

    def affine(self, weight: Tensor | None, bias: Tensor | None) -> "Pooling":
        """This map, followed by a weight and a bias."""
        scale, shift = (self.scale, self.shift) if weight is None else (self.scale * weight, self.shift * weight)
        return Pooling(self.centre, scale, shift if bias is None else shift + bias, self.tracked)


class Pooled(NamedTuple):
    rule: str
    constants: tuple[float, ...]
    act: str
    slope: float
    process_group: str = ""  # if named, the rule sees (1, C) moments of all samples on all ranks


Rule = TypeVar("Rule", bound=Callable[..., Pooling])

RULES: dict[str, Callable[..., Pooling]] = {}


def pooling_rule(rule: Rule) -> Rule:
    """Register `rule(planes, *tensors, *constants) -> Pooling`, a differentiable function in plain torch.

    Rules are known by name because a compiled graph can hold a string but not a function.
    """
    RULES[rule.__name__] = rule
    return rule


def pool(options: Pooled, planes: Moments, tensors: tuple[Tensor | None, ...]) -> Pooling:
    """Run the rule in the dtype of the moments."""
    cast = [None if tensor is None else tensor.to(planes.mean.dtype) for tensor in tensors]
    return RULES[options.rule](planes, *cast, *options.constants)


def normalize(
    options: Pooled, x: Tensor, skip: Tensor | None, mask: Tensor | None, *tensors: Tensor | None
) -> tuple[Tensor, Moments | None]:
    values = unpadded(x, mask)  # widened once, so that its gradient is rounded once
    _, planes = centre_groups(values, mask, across_samples=bool(options.process_group))
    if options.process_group:
        planes = pool_over_ranks(planes, options.process_group)
    centre, scale, shift, tracked = pool(options, planes, tensors)
    y = (values - per_channel(centre, x)) * per_channel(scale, x) + per_channel(shift, x)
    return finish(y, x, skip, mask, options.act, options.slope), tracked


class Planes(NamedTuple):
    """Taking the moments of each plane has no options."""


def plane_moments(options: Planes, x: Tensor, mask: Tensor | None) -> tuple[Tensor]:
    """Count, mean and variance, stacked to (3, N, C)."""
    return (torch.stack(centre_groups(x, mask, across_samples=False)[1]),)
