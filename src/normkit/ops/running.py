"""Applying the update of running statistics exactly once, whoever records or repeats the forward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normkit.errors import ArgumentError
from normkit.internals import current_backward_pass, is_transformed, is_watched
from normkit.ops import recomputation
from normkit.ops.backend import FORWARD, KERNEL_BACKENDS, has_own_dispatch, is_exported
from normkit.ops.library import define
from normkit.reference import running as reference
from normkit.reference.moments import Moments
from normkit.reference.running import Running
from normkit.spec import checks
from normkit.spec.families import UPDATE
from normkit.spec.operands import RUNNING, Operands
from normkit.spec.options import Channelwise

_NAMES = [row.name for row in RUNNING]


def is_recomputing() -> bool:
    """A forward pass that runs during backward is a repeat, made by activation checkpointing or its like."""
    return current_backward_pass() != -1


def momentum_of(momentum: Any, batches: Tensor | None) -> float | None:
    """As a number. A schedule may give a tensor, as torch's layers allow."""
    if isinstance(momentum, Tensor) and momentum.dim() == 0:
        return float(momentum)
    if momentum is None and batches is None:
        raise ArgumentError("momentum=None averages over all batches, so it needs num_batches_tracked=")
    return momentum


def has_buffers(mean: Tensor | None, variance: Tensor | None, training: bool) -> bool:
    if (mean is None) != (variance is None):
        raise ArgumentError("running_mean and running_var must be given together")
    if mean is None and not training:
        raise ArgumentError("running_mean and running_var must be given outside training")
    return mean is not None


def separated(options: Any, operands: Operands) -> tuple[Operands, Running | None]:
    """The operands that are only read, and those to update."""
    if operands.get("running_mean") is None:
        return operands, None
    fields: Any = [*[operands.get(name) for name in _NAMES], options.momentum]
    return {name: t for name, t in operands.items() if name not in _NAMES}, Running(*fields)


def update(backend: str, running: Running, moments: Tensor) -> None:
    """`moments` is (3, sets, C)."""
    if backend not in KERNEL_BACKENDS or _needs_standard_operators(running):
        accept(running, reference.moved_towards(running, reference.targets_of(Moments(*moments))))
    else:
        (torch.ops.normkit.update_running if is_watched() else _update_now)(moments.detach(), *running, backend)


def accept(running: Running, moved: Tensor) -> None:
    """`moved` is the (2, C) statistics after the update."""
    if _needs_standard_operators(running):
        # The count of skipped updates is no buffer, so it cannot be part of such a graph.
        reference.accept(running._replace(skipped=None), moved.detach())
    elif is_dynamo_compiling() and not (recomputation.is_in_play or recomputation.is_inside_graph()):
        reference.accept(running, moved)  # which a compiler can fuse
    else:
        (torch.ops.normkit.accept_running if is_watched() else _accept_now)(moved, *running[:-1])


def _needs_standard_operators(running: Running) -> bool:
    return is_exported() or is_transformed() or has_own_dispatch(running.mean)


# Whether a call is a repeat can only be asked while it runs, so what may be recorded and repeated is an operator.


def _accept_now(moved: Tensor, mean: Tensor, variance: Tensor, batches: Tensor | None, skipped: Tensor | None) -> None:
    if not is_recomputing():
        reference.accept(Running(mean, variance, batches, skipped, None), moved)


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
    operands = running.operands()
    if moments.dtype == torch.float64:
        options = Channelwise(per_sample=False, momentum=momentum)
        if FORWARD[backend][UPDATE](options, {"x": moments.flatten(0, 1), **operands}, ()) is not None:
            return
        checks.call(UPDATE, options, {"x": moments.flatten(0, 1), **operands})
    reference.update(running, Moments(*moments))


_BUFFERS = "Tensor(a!) mean, Tensor(b!) variance, Tensor(c!)? batches, Tensor(d!)? skipped"
define("accept_running", f"(Tensor moved, {_BUFFERS}) -> ()", _accept_now, lambda *_: None)
define(
    "update_running", f"(Tensor moments, {_BUFFERS}, float? momentum, str backend) -> ()", _update_now, lambda *_: None
)
