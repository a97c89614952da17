"""Channelwise norms whose pooling is a rule in plain torch. The tensors are x, skip, mask and those of the rule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.kernels.shapes import ChannelShape, contiguous
from normkit.ops import checks
from normkit.ops.backend import kernels
from normkit.ops.engine import run
from normkit.ops.family import Family, Outputs, Tensors
from normkit.ops.library import register
from normkit.reference import pooled as reference
from normkit.reference.activation import Act, parse
from normkit.reference.channelwise import Channelwise, output_dtype
from normkit.reference.moments import Moments
from normkit.reference.pooled import Planes, Pooled, Pooling, pool
from normkit.reference.ranks import pool_over_ranks, sum_over_ranks
from normkit.reference.running import Running


class _NoData:
    """The passes over an empty input, whose rank must still join the collectives."""

    def __init__(self, x: Tensor, skip: Tensor | None) -> None:
        self.shape, self.y_dtype = ChannelShape(x), output_dtype(x, skip)

    def moments(self, x: Tensor, mask: Any) -> Tensor:
        return x.new_zeros((3, 1, x.shape[1]), dtype=torch.float64)

    def apply(self, x: Tensor, *_: Any) -> Tensor:
        return self.shape.fresh(x, self.y_dtype)

    def gradient_sums(self, dy: Tensor, x: Tensor, *_: Any) -> Tensor:
        return self.moments(x, None)[:2]

    def input_gradient(self, dy: Tensor, x: Tensor, skip: Any, *_: Any) -> Tensors:
        return self.shape.fresh_gradients((x, skip), like_input=(0, 1))


def _stacked(pooling: Pooling, statistics: Tensor) -> Tensor:
    return torch.stack([table.expand(statistics.shape[1:]) for table in pooling[:3]])


class PooledPlan:
    """Kernels take the moments and apply the result. The rule between them runs in float64 torch operators."""

    def __init__(self, backend: str, options: Pooled, x: Tensor, skip: Any, mask: Any) -> None:
        self.options, self.shape = options, ChannelShape(x)
        passes = Channelwise(bool(options.process_group), 0, 0.0, options.act, options.slope)
        self.passes = (
            kernels(backend, "channelwise").PlanesPlan(passes, x, skip, mask) if x.numel() else _NoData(x, skip)
        )
        self.update = kernels(backend, "running").update

    def forward(self, for_backward: bool, x: Tensor, skip: Any, mask: Any, *tensors: Any) -> Outputs:
        """`tensors` may end with the running statistics."""
        running = tensors[-1] if tensors and isinstance(tensors[-1], Running) else None
        x, skip, (mask,) = self.shape.dense(x), self.shape.dense(skip), contiguous(mask)
        statistics = self.passes.moments(x, mask)
        if self.options.process_group:
            statistics = torch.stack(pool_over_ranks(Moments(*statistics), self.options.process_group))
        pooling = pool(self.options, Moments(*statistics), tensors if running is None else tensors[:-1])
        y = self.passes.apply(x, skip, mask, _stacked(pooling, statistics))
        tracked = statistics.new_zeros(3, 1, x.shape[1]) if pooling.tracked is None else torch.stack(pooling.tracked)
        if running is not None:
            self.update(running, tracked)
        return y, statistics, tracked

    def backward(
        self, needs: Sequence[bool], dy: Tensor, statistics: Tensor, x: Tensor, skip: Any, mask: Any, *tensors: Any
    ) -> Tensors:
        x, skip, dy, (mask,) = self.shape.dense(x), self.shape.dense(skip), self.shape.dense(dy), contiguous(mask)
        # Leaving inference mode also switches autograd back on inside an operator.
        with torch.inference_mode(False), torch.enable_grad():
            count, moments = statistics[0], statistics[1:].detach().requires_grad_()
            leaves = [t if t is None else t.detach().requires_grad_(n) for t, n in zip(tensors, needs[3:], strict=True)]
            differentiable = _stacked(pool(self.options, Moments(count, *moments), tuple(leaves)), statistics)
            affine = differentiable.detach()
            gradient, product = self.passes.gradient_sums(dy, x, skip, mask, affine)
            wanted: list[Any] = [moments, *[leaf for leaf, need in zip(leaves, needs[3:], strict=True) if need]]
            daffine = torch.stack([-affine[1] * gradient, product, gradient])
            dmoments, *found = torch.autograd.grad(differentiable, wanted, daffine, materialize_grads=True)

        dx = dskip = None
        if needs[0] or needs[1]:
            if self.options.process_group:
                dmoments = sum_over_ranks(dmoments, self.options.process_group)
            dmean, dvariance = dmoments / count.clamp_min(1)
            slope = 2 * dvariance
            slopes = torch.stack([slope, dmean + slope * (affine[0] - statistics[1])])
            dx, dskip = self.passes.input_gradient(dy, x, skip, mask, affine, slopes)
        return dx, dskip, None, *[found.pop(0).contiguous() if need else None for need in needs[3:]]


class _Pooled(Family):
    name = "pooled"
    options_type = Pooled

    def check(self, options: Pooled, x: Any, skip: Any, mask: Any, *tensors: Any) -> None:
        """The shapes of the rule's tensors are the caller's to check. No kernel reads them."""
        checks.channels_first("input", x)
        checks.addend("skip", skip, x)
        checks.mask(mask, x)

    def reference(self, options: Pooled, *tensors: Any) -> Outputs:
        return reference.normalize(options, *tensors)

    def plan(self, backend: str, options: Pooled, x: Tensor, skip: Any, mask: Any, *_: Any) -> PooledPlan:
        return PooledPlan(backend, options, x, skip, mask)

    def allocate(self, options: Pooled, x: Tensor, skip: Any, *_: Any) -> Outputs:
        sets = 1 if options.process_group else x.shape[0]
        statistics, tracked = (x.new_empty((3, rows, x.shape[1]), dtype=torch.float64) for rows in (sets, 1))
        return ChannelShape(x).fresh(x, output_dtype(x, skip)), statistics, tracked

    def allocate_gradients(self, *tensors: Any) -> Tensors:
        return ChannelShape(tensors[0]).fresh_gradients(tensors, like_input=(0, 1))

    def dtype(self, options: Pooled, x: Tensor, skip: Any, *_: Any) -> torch.dtype:
        return output_dtype(x, skip)

    def is_collective(self, options: Pooled) -> bool:
        return options.process_group != ""


class PlaneMomentsPlan:
    def __init__(self, backend: str, x: Tensor, mask: Any) -> None:
        self.shape = ChannelShape(x)
        self.passes = kernels(backend, "channelwise").PlanesPlan(
            Channelwise(False, 0, 0.0, "identity", 0.0), x, None, mask
        )

    def forward(self, for_backward: bool, x: Tensor, mask: Any) -> Outputs:
        moments = self.passes.moments(self.shape.dense(x), *contiguous(mask))
        return moments, moments.clone()

    def backward(self, needs: Sequence[bool], dmoments: Tensor, moments: Tensor, x: Tensor, mask: Any) -> Tensors:
        """dx is affine in x − mean, so the forward pass's kernel computes it."""
        _, dmean, dvariance = dmoments / moments[0].clamp_min(1)
        affine = torch.stack([moments[1], 2 * dvariance, dmean])
        return self.passes.apply(self.shape.dense(x), None, *contiguous(mask), affine), None


class _PlaneMoments(Family):
    """The count, mean and variance of each plane of x, differentiably. The tensors are x and mask."""

    name = "plane_moments"
    options_type = Planes

    def check(self, options: Planes, x: Any, mask: Any) -> None:
        checks.channels_first("input", x)
        checks.mask(mask, x)

    def reference(self, options: Planes, *tensors: Any) -> Outputs:
        return reference.plane_moments(options, *tensors)

    def plan(self, backend: str, options: Planes, x: Tensor, mask: Any) -> PlaneMomentsPlan:
        return PlaneMomentsPlan(backend, x, mask)

    def allocate(self, options: Planes, x: Tensor, mask: Any) -> Outputs:
        return tuple(x.new_empty((3, *x.shape[:2]), dtype=torch.float64) for _ in range(2))

    def allocate_gradients(self, *tensors: Any) -> Tensors:
        return ChannelShape(tensors[0]).fresh_gradients(tensors, like_input=(0,))


POOLED, PLANE_MOMENTS = _Pooled(), _PlaneMoments()
register(POOLED)
register(PLANE_MOMENTS)


def run_rule(
    rule: Callable[..., Pooling],
    x: Tensor,
    tensors: Sequence[Tensor | None],
    constants: Sequence[float],
    act: Act,
    skip: Tensor | None,
    mask: Tensor | None,
    running: Running | None = None,
    process_group: str = "",
) -> Tensor:
    """Normalize `x` by `rule(planes, *tensors, *constants)`, a function marked with `@pooling_rule`."""
    options = Pooled(rule.__name__, tuple([float(constant) for constant in constants]), *parse(act), process_group)
    return run(POOLED, options, (x, skip, mask, *tensors), running)
