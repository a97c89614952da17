"""Normalizing observations and targets by everything seen so far."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.types import Device

from normkit import recomputation
from normkit.errors import ArgumentError
from normkit.internals import is_watched
from normkit.ops.pooled import apply_pooling, plane_moments
from normkit.ops.ranks import gather
from normkit.ops.replay import may_be_replayed
from normkit.ops.snapshot import as_at_first_run
from normkit.reference.moments import Moments
from normkit.reference.pooled import Pooling
from normkit.spec import checks

_BUFFERS = "mean", "var", "remainders", "count"
_LEAST_FOR_KERNELS = 2**17  # values
_DTYPES = *checks.FLOAT_DTYPES, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool


def _add(values: Tensor, remainders: Tensor, addend: Tensor) -> tuple[Tensor, Tensor]:
    """Knuth's two-sum: what rounding takes from the sum goes into the remainder."""
    total = values + addend
    taken = total - values
    return total, remainders + ((values - (total - taken)) + (addend - taken))


def _as_planes(x: Tensor, features: int) -> Tensor | None:
    """One plane for each feature, if the kernels would be faster than torch's several passes."""
    is_large = not is_watched() and x.is_cpu and x.dtype is torch.float32 and x.numel() >= _LEAST_FOR_KERNELS
    return x.reshape(1, -1, features).mT if is_large else None


def _own_moments(rows: Tensor) -> list[Tensor]:
    """The mean as a pivot and what it lacks, and the variance."""
    if (planes := _as_planes(rows, rows.shape[1:].numel())) is not None:
        _, mean, variance = plane_moments(planes)
        return [part.view(rows.shape[1:]).float() for part in (mean, mean - mean.float(), variance)]
    divisor = max(rows.shape[0], 1)
    pivot = rows.sum(0) / divisor
    offsets = rows - pivot
    lacking = offsets.sum(0) / divisor
    return [pivot, lacking, (offsets - lacking).square().sum(0) / divisor]


def _moments_of(rows: Tensor, group: Any) -> tuple[Any, Tensor, Tensor, Tensor]:
    """The count, and those three, of all ranks' rows."""
    pivot, lacking, variance = _own_moments(rows)
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1):
        return rows.shape[0], pivot, lacking, variance
    own = torch.stack([torch.full_like(pivot, rows.shape[0]), pivot, lacking, variance])
    counts, pivots, lacks, variances = gather(own, group).unbind(1)
    pivot = (pivots * (counts / counts.sum(0).clamp_min(1))).sum(0)
    _, lacking, variance = Moments(counts, (pivots - pivot) + lacks, variances).pool(0)
    return counts.reshape(len(counts), -1)[:, 0].long().sum(), pivot, lacking[0], variance[0]


class RunningNorm(nn.Module):
    """y = (x − mean)/√(var + eps), by the exact mean and biased variance of everything seen in training.

    It is for the observations and targets of reinforcement learning. In training each call first adds its batch, with
    those of all other ranks, which must call it too. A batch that is not finite is left out. Gradients do not flow
    through the statistics. Those are pairs of float32 numbers, which a billion samples do not wear out.

    Args:
        shape: That of one sample. Any axes before it count samples.
        eps: Added to the variance.
        clip: The result is limited to [−clip, clip].
        process_group: The ranks to pool over. By default, all.
        device: Where to create the statistics.

    Example:
        >>> norm, returns = normkit.RunningNorm(()), torch.tensor([10.0, 30.0])
        >>> norm(returns), norm.invert(torch.zeros(1))
        (tensor([-1.,  1.]), tensor([20.]))
    """

    mean: Tensor
    var: Tensor
    remainders: Tensor  # what float32 cannot hold of the two
    count: Tensor

    def __init__(
        self,
        shape: int | Sequence[int],
        eps: float = 1e-8,
        clip: float | None = None,
        *,
        process_group: "dist.ProcessGroup | None" = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        for size in self.shape:
            checks.integer("each size in shape", size)
        checks.number("eps", eps)
        checks.number("clip", 0 if clip is None else clip)
        self.eps, self.clip, self.process_group = eps, clip, process_group
        self.register_buffer("mean", torch.zeros(self.shape, dtype=torch.float32, device=device))
        self.register_buffer("var", torch.ones_like(self.mean))
        self.register_buffer("remainders", self.mean.new_zeros(2, *self.shape))
        self.register_buffer("count", self.mean.new_zeros((), dtype=torch.int64))

    def reset_parameters(self) -> None:
        """Forget all that it has seen."""
        for name in _BUFFERS:
            getattr(self, name).fill_(name == "var")

    def forward(self, input: Tensor) -> Tensor:
        """The result has the input's dtype, or float32 for integers."""
        return _normalize(self, input)

    def invert(self, input: Tensor) -> Tensor:
        """From normalized values back to the data's scale, in at least float32. It changes no statistics."""
        return _invert(self, input)

    @torch.no_grad()
    def _add_batch(self, x: Tensor) -> None:
        """No value is read on the host."""
        added, pivot, lacking, variance = _moments_of(x.reshape(-1, *self.shape), self.process_group)
        old, (mean_lacks, variance_lacks) = torch.stack([self.mean, self.var]), self.remainders.unbind()
        total = (self.count + added).clamp_min(1)
        share, rest = (added / total.to(x.dtype)), self.count / total.to(x.dtype)
        # The mean's step is in two parts, since a first batch may lie far from zero. So is the variance's.
        far, near = pivot - self.mean, lacking - mean_lacks
        steps = (far, -self.var), (near, torch.addcmul(variance, rest * (far + near), far + near) - variance_lacks)
        new, remainders = old.to(x.dtype), self.remainders.to(x.dtype)
        for step in steps:
            new, remainders = _add(new, remainders, share * torch.stack(step))
        rounded = (new + remainders).to(old.dtype)
        remainders = (new - rounded) + remainders
        is_finite = rounded.isfinite().all()
        for buffer, values in ((self.mean, rounded[0]), (self.var, rounded[1]), (self.remainders, remainders)):
            buffer.copy_(torch.where(is_finite, values, buffer))
        self.count.add_(is_finite * added)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The statistics follow the model to its device, and keep their dtypes."""
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        for name in _BUFFERS:
            if (old := before[name]) is not None and (new := getattr(self, name)).dtype is not old.dtype:
                self._buffers[name] = old.to(new.device)
        return self

    def extra_repr(self) -> str:
        return f"{self.shape}, eps={self.eps}, clip={self.clip}"


def _widened(layer: RunningNorm, x: Tensor) -> Tensor:
    checks.tensor("input", x, _DTYPES)
    if not torch.jit.is_tracing() and tuple(x.shape[max(0, x.dim() - len(layer.shape)) :]) != layer.shape:
        raise ArgumentError(f"the input's shape must end in {layer.shape}, got {tuple(x.shape)}")
    checks.companion("the layer's mean", layer.mean, x, None)
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _spread(layer: RunningNorm, variance: Tensor, lacking: Tensor, dtype: torch.dtype) -> Tensor:
    return (variance.to(dtype) + lacking + layer.eps).sqrt()


def _normalize(layer: RunningNorm, input: Tensor) -> Tensor:
    x, statistics = _widened(layer, input), [layer.mean, layer.var, layer.remainders]
    if layer.training:
        if torch.compiler.is_dynamo_compiling() and (recomputation.is_in_play or recomputation.is_inside_graph()):
            raise ArgumentError("compiled, a RunningNorm in training must lie outside activation checkpoints")
        if torch.compiler.is_compiling() or not recomputation.is_recomputing():
            layer._add_batch(x.detach())
        if not torch.compiler.is_compiling() and may_be_replayed():
            statistics = as_at_first_run(statistics)
    mean, variance, remainders = statistics
    mean_lacks, variance_lacks = remainders.unbind()
    spread = _spread(layer, variance, variance_lacks, x.dtype)
    if (planes := _as_planes(x, mean.numel())) is None:
        y = ((x - mean) - mean_lacks) / spread
    else:
        y = apply_pooling(planes, Pooling((mean.double() + mean_lacks).view(-1), 1 / spread.view(-1))).mT.reshape(
            x.shape
        )
    y = y if layer.clip is None else y.clamp(-layer.clip, layer.clip)
    return y.to(input.dtype) if input.is_floating_point() else y


def _invert(layer: RunningNorm, input: Tensor) -> Tensor:
    y, (mean_lacks, variance_lacks) = _widened(layer, input), layer.remainders.unbind()
    return torch.addcmul(mean_lacks, y, _spread(layer, layer.var, variance_lacks, y.dtype)) + layer.mean


# They read shapes, so torch.fx must record each as one call.
torch.fx.wrap("_normalize")
torch.fx.wrap("_invert")
