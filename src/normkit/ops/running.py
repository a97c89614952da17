"""Applying the update of running statistics exactly once, whoever records or repeats the forward pass."""

import torch
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.ops.backend import KERNEL_PACKAGES, has_own_dispatch, is_exported, is_transformed, is_watched, kernels
from normkit.ops.checks import KERNEL_DTYPES
from normkit.reference import running as reference
from normkit.reference.moments import Moments
from normkit.reference.running import Running


def split_buffers(
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float | None,
    batches: Tensor | None,
    skipped: Tensor | None,
) -> tuple[tuple[Tensor | None, Tensor | None], Running | None]:
    """The statistics to normalize with in place of the batch's, and those to update. At most one is present."""
    if mean is not None and variance is not None:
        return (
            ((None, None), Running(mean, variance, batches, skipped, momentum))
            if training
            else ((mean, variance), None)
        )
    if mean is not None or variance is not None:
        raise ArgumentError("running_mean and running_var must be given together")
    if not training:
        raise ArgumentError("running_mean and running_var must be given outside training")
    return (None, None), None


def is_recomputing() -> bool:
    """A forward pass that runs during backward is a repeat, made by activation checkpointing or its like."""
    return torch._C._current_graph_task_id() != -1


def suits_kernels(running: Running) -> bool:
    buffers = [buffer for buffer in running[:4] if isinstance(buffer, Tensor)]
    return running.mean.dtype in KERNEL_DTYPES and all(buffer.is_contiguous() for buffer in buffers)


def update(backend: str, running: Running, moments: Tensor | Moments) -> None:
    """`moments` may be stacked, as the kernels give them."""
    if is_exported() or is_transformed() or has_own_dispatch(running.mean):
        # The count of skipped updates is no buffer, so it cannot be part of such a graph.
        reference.update(Running(*running[:3], None, running.momentum), Moments(*moments))
        return
    stacked = moments if isinstance(moments, Tensor) else torch.stack(list(moments))
    # Whether this is a repeat can only be asked while the graph runs, so a recorded update is an operator of its own.
    (torch.ops.normkit.update_running if is_watched() else update_now)(stacked.detach(), *running, backend)


def update_now(
    moments: Tensor,
    mean: Tensor,
    variance: Tensor,
    batches: Tensor | None,
    skipped: Tensor | None,
    momentum: float | None,
    backend: str,
) -> None:
    running = Running(mean, variance, batches, skipped, momentum)
    if is_recomputing():
        return
    fits = moments.dtype == torch.float64 and moments.shape[::2] == (3, *mean.shape) == (3, *variance.shape)
    if backend in KERNEL_PACKAGES and fits and suits_kernels(running):
        kernels(backend, "running").update(running, moments.contiguous())
    else:
        reference.update(running, Moments(*moments))
