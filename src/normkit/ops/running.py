"""Moving running statistics towards the moments that a call has found."""

from typing import Any

import torch
from torch import Tensor

from normkit.backends.backend import Backend
from normkit.backends.library import define
from normkit.backends.native.running import BUFFERS_IN_SCHEMA, accept, needs_standard_operators
from normkit.errors import ArgumentError
from normkit.internals import assert_when_run, is_watched
from normkit.ops.select import BACKENDS
from normkit.recomputation import is_recomputing
from normkit.reference import running as reference
from normkit.reference.moments import Moments
from normkit.reference.running import Running
from normkit.spec import checks
from normkit.spec.families import UPDATE
from normkit.spec.options import Channelwise


def momentum_of(momentum: Any, batches: Tensor | None) -> Any:
    """A schedule may give a tensor. It becomes a number, unless a graph would then be compiled for each value."""
    if isinstance(momentum, Tensor) and momentum.dim() == 0:
        if not torch.compiler.is_compiling():
            return float(momentum)
        assert_when_run((momentum >= 0) & (momentum <= 1), "momentum must be a finite number in [0, 1]")
        return momentum.detach()
    if momentum is None and batches is None:
        raise ArgumentError("momentum=None averages over all batches, so it needs num_batches_tracked=")
    return momentum


def is_scheduled(momentum: object) -> bool:
    """Whether `momentum_of` has left it a tensor, which no kernel takes."""
    return isinstance(momentum, Tensor) and momentum.dim() == 0


def has_buffers(mean: Tensor | None, variance: Tensor | None, training: bool) -> bool:
    if (mean is None) != (variance is None):
        raise ArgumentError("running_mean and running_var must be given together")
    if mean is None and not training:
        raise ArgumentError("running_mean and running_var must be given outside training")
    return mean is not None


def update(backend: Backend, running: Running, moments: Tensor) -> None:
    """`moments` is (3, sets, C)."""
    if backend.implementation != "kernel" or needs_standard_operators(running) or is_scheduled(running.momentum):
        accept(running, reference.moved_towards(running, reference.targets_of(Moments(*moments))))
    else:
        (torch.ops.normkit.update_running if is_watched() else _update_now)(moments.detach(), *running, backend.name)


def _update_now(
    moments: Tensor,
    mean: Tensor,
    variance: Tensor,
    batches: Tensor | None,
    skipped: Tensor | None,
    momentum: float | None,
    backend: str,
) -> None:
    if is_recomputing():
        return
    running = Running(mean, variance, batches, skipped, momentum)
    if moments.dtype == torch.float64:
        call = Channelwise(per_sample=False, momentum=momentum), {"x": moments.flatten(0, 1), **running.operands()}
        if BACKENDS[backend].forward[UPDATE](*call, ()) is not None:
            return
        checks.call(UPDATE, *call)
    reference.update(running, Moments(*moments))


_SCHEMA = f"(Tensor moments, {BUFFERS_IN_SCHEMA}, float? momentum, str backend) -> ()"
define("update_running", _SCHEMA, _update_now, lambda *_: None)
