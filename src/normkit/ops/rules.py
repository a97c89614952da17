"""A pooling rule with its arguments, and the tables that the second pass makes of its decision."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.internals import behind_expansion, is_watched
from normkit.ops.privacy import MIXES_SAMPLES, collects_per_sample_gradients
from normkit.reference.moments import Moments
from normkit.reference.pooled import Pooling
from normkit.spec import checks

Decide = Callable[[Moments], Pooling]
NEUTRAL = {"centre": 0.0, "scale": 1.0, "shift": 0.0}  # each table's value that changes nothing


@dataclasses.dataclass
class BoundRule:
    """The rule gets the tensors in the dtype of the moments."""

    rule: Callable[..., Pooling]
    tensors: Sequence[Tensor | None]
    constants: Sequence[Any]

    def __call__(self, planes: Moments) -> Pooling:
        if any(behind_expansion(tensor) is not tensor for tensor in self.tensors):
            raise ArgumentError("a pooling rule cannot take ExpandedWeights; use Opacus's hooks, or torch.func")
        cast = [t if t is None else t.to(planes.mean.dtype, copy=_may_change(t)) for t in self.tensors]
        pooling = self.rule(planes, *cast, *self.constants)
        if collects_per_sample_gradients(self.tensors) and _mixes_samples(self.rule, planes, [*cast, *self.constants]):
            raise ArgumentError(MIXES_SAMPLES)
        return pooling


def unstacked(moments: Tensor) -> Moments:
    count, mean, variance = moments.unbind()
    return Moments(count.detach(), mean, variance)  # which keeps a third of a rule's operators out of backward


def decision_of(decide: Decide, planes: Moments, tracks: bool) -> tuple[Pooling, Tensor | None]:
    """The rule's checked result, and the moments to track, as (3, sets, C)."""
    pooling = decide(planes)
    if not isinstance(pooling, Pooling):
        raise ArgumentError(f"a rule must return a Pooling, got {type(pooling).__name__}")
    if not tracks:
        return pooling, None
    tracked = pooling.tracked
    if tracked is None or any(part.dim() != 2 or part.shape[1] != planes.mean.shape[1] for part in tracked):
        raise ArgumentError("with running statistics, a rule must return the (1, C) moments to track as `tracked`")
    return pooling, torch.stack(torch.broadcast_tensors(*map(Tensor.detach, tracked)))


def tables_of(pooling: Pooling, like: Tensor, shape: Sequence[int]) -> dict[str, Tensor | None]:
    """In the dtype of `like`. None for one that changes nothing."""
    return {name: _table(name, value, like, shape) for name, value in zip(NEUTRAL, pooling, strict=False)}


def through_moments(moments: Tensor, dmoments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, factor and offset by which dx gains (x − mean)·factor + offset."""
    count, mean, _ = moments.unbind()
    _, dmean, dvariance = dmoments.unbind()
    share = count.clamp_min(1).reciprocal()
    return mean, (dvariance + dvariance) * share, dmean * share


def around_centre(centre: Tensor | None, mean: Tensor, factor: Tensor, offset: Tensor) -> dict[str, Tensor]:
    """The same as operands of the second pass's backward, which knows x − centre."""
    return {"dx_factor": factor, "dx_offset": torch.addcmul(offset, factor, -mean if centre is None else centre - mean)}


def _may_change(tensor: Tensor) -> bool:
    """Whether it could be a buffer, which a later call may update before this one's backward."""
    return not torch.jit.is_tracing() and torch.is_grad_enabled() and not tensor.requires_grad


def _table(name: str, value: Any, like: Tensor, shape: Sequence[int]) -> Tensor | None:
    if not isinstance(value, Tensor):
        checks.number(f"a rule's {name}", value, -torch.inf)
        return None if value == NEUTRAL[name] else like.new_full(shape, value)
    if not is_watched() and value.shape == shape and value.dtype is like.dtype and not _may_change(value):
        return value
    if value.dim() > 2 or (
        not torch.jit.is_tracing()
        and any(own != 1 and own != size for own, size in zip(value.shape[::-1], shape[::-1], strict=False))
    ):
        raise ArgumentError(f"a rule's {name} must broadcast to {tuple(shape)}, got shape {tuple(value.shape)}")
    table = value.to(like.dtype, copy=_may_change(value))
    return table.expand(shape)


def _mixes_samples(rule: Callable[..., Pooling], planes: Moments, arguments: Sequence[Any]) -> bool:
    """Whether a change in the other samples' moments changes what the rule decides for the first."""
    if len(planes.mean) < 2 or is_watched():
        return False
    change = (torch.arange(len(planes.mean), device=planes.mean.device) > 0).unsqueeze(1)
    with torch.no_grad():
        first, second = (
            rule(Moments(planes.count, planes.mean + by, planes.variance + by), *arguments) for by in (0, change)
        )
    rows = [[torch.as_tensor(part).expand_as(planes.mean)[0] for part in pooling[:3]] for pooling in (first, second)]
    return not all(torch.allclose(old, new, equal_nan=True) for old, new in zip(*rows, strict=True))
