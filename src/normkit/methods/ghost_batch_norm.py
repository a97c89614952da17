"""Ghost Batch Norm."""

import math
from typing import Unpack

import torch
from torch import Tensor
from torch.types import Device

from normkit import extend
from normkit.extend import Act, Modulation, Moments, Pooling

# On the CPU one rule for all runs is faster than a Batch Norm for each, unless a run has many small planes.
_LARGE_PLANE, _FEW_PLANES = 64, 4096


def _even_runs(planes: Moments, size: int, eps: float) -> list[Tensor]:
    """The centre and the scale of each plane, and the moments of each run."""
    runs = Moments(*[moment.unflatten(0, (-1, size)) for moment in planes]).pool(1)
    tables = [table.expand(-1, size, -1).flatten(0, 1) for table in (runs.mean, runs.inverse_spread(eps))]
    return tables + [moment.squeeze(1) for moment in runs]


@extend.pooling_rule
def by_runs(planes: Moments, weight: Tensor | None, bias: Tensor | None, size: int, last: int, eps: float) -> Pooling:
    if last == size:
        centre, scale, *runs = _even_runs(planes, size, eps)
    else:
        most, rest = Moments(*[part[:-last] for part in planes]), Moments(*[part[-last:] for part in planes])
        centre, scale, *runs = map(
            torch.cat, zip(_even_runs(most, size, eps), _even_runs(rest, last, eps), strict=True)
        )
    return Pooling(centre, scale, tracked=Moments(*runs)).affine(weight, bias)


class GhostBatchNorm(extend.TrackingLayer):
    """Batch Norm on each run of `ghost_size` samples in turn, which regularizes large batches. Hoffer et al., 2017.

    The running statistics get one update for each run. A last run may be shorter; if it would hold a single value for
    each channel, it joins the one before. In eval mode this is Batch Norm, whose state dict it has.

    Args:
        num_features: C, for input of shape (N, C, ...).
        ghost_size: The samples in a run.
        eps: Added to the variance, inside the root.
        momentum: The weight of each run in the running statistics. None averages over all runs.
        affine: Whether to learn a weight and a bias for each channel.
        track_running_stats: Whether to keep running statistics for eval mode.
        device: Where to create the layer's tensors.
        dtype: The dtype of the parameters.
        bias: False leaves out the learned bias.

    Example:
        >>> y = normkit.GhostBatchNorm(16, ghost_size=128)(torch.randn(1024, 16))
    """

    def __init__(
        self,
        num_features: int,
        ghost_size: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        extend.check_integer("ghost_size", ghost_size)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.ghost_size = ghost_size

    def _sizes(self, input: Tensor) -> list[int]:
        runs, rest = len(input) // self.ghost_size, len(input) % self.ghost_size
        if rest * math.prod(input.shape[2:]) == 1:
            runs, rest = runs - 1, rest + self.ghost_size
        return [self.ghost_size] * runs + ([rest] if rest else [])

    def normalize(
        self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None, **modulation: Unpack[Modulation]
    ) -> Tensor:
        batch_norm = super().normalize
        extend.check_channels(input, self.num_features)
        if (not self.training and self.running_mean is not None) or len(input) <= self.ghost_size:
            return batch_norm(input, act, skip, mask, **modulation)
        positions, planes = math.prod(input.shape[2:]), self.ghost_size * self.num_features
        is_rule_faster = input.is_cpu and (positions >= _LARGE_PLANE or (positions > 1 and planes <= _FEW_PLANES))
        if is_rule_faster and modulation.get("segments") is None:
            extend.check_number("eps", self.eps)
            last = len(input) % self.ghost_size or self.ghost_size
            arguments = by_runs, input, (self.weight, self.bias), (self.ghost_size, last, self.eps)
            return extend.run_rule(*arguments, act, skip, mask, self.running(), in_turn=True, **modulation)
        calls = extend.split_samples(input, self._sizes(input), act=act, skip=skip, mask=mask, **modulation)
        return extend.join_samples([batch_norm(run, **keywords) for run, keywords in calls])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, ghost_size={self.ghost_size}"
