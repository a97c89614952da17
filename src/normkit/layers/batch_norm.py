"""Batch Norm, on one process or across several."""

from typing import Unpack

import torch
from torch import Tensor, nn
from torch.types import Device

from normkit import functional
from normkit.docstrings import with_common_arguments
from normkit.internals import BatchNormBase
from normkit.layers.running import TrackingLayer, running_arguments
from normkit.ops.keywords import Modulation
from normkit.ops.shortcuts import Guards
from normkit.spec.activations import Act


@with_common_arguments
class BatchNorm1d(TrackingLayer, nn.BatchNorm1d):
    """`BatchNorm2d` for input of shape (N, C) or (N, C, L).

    Example:
        >>> frames, lengths = torch.randn(2, 16, 50), torch.tensor([[50], [31]])
        >>> y = normkit.BatchNorm1d(16)(frames, mask=torch.arange(50) < lengths)  # padding stays out
    """

    dimensions = (2, 3)


@with_common_arguments
class BatchNorm2d(TrackingLayer, nn.BatchNorm2d):
    """y = weight·(x − mean)/√(var + eps) + bias, with each channel's statistics over the batch and space.

    Ioffe and Szegedy, 2015. It replaces `torch.nn.BatchNorm2d`, for input of shape (N, C, H, W). In eval mode the
    statistics are the running ones.

    A call can fuse `scale`, `shift`, `skip`, `act` and `mask`, which `normkit.functional` explains.

    Example:
        >>> x = torch.randn(8, 16, 12, 12)
        >>> y = normkit.BatchNorm2d(16)(x, act="relu", skip=x)  # relu(norm(x) + x)
    """

    dimensions = (4,)


@with_common_arguments
class BatchNorm3d(TrackingLayer, nn.BatchNorm3d):
    """`BatchNorm2d` for input of shape (N, C, D, H, W).

    Example:
        >>> y = normkit.BatchNorm3d(16)(torch.randn(2, 16, 6, 6, 6), act="relu")
    """

    dimensions = (5,)


@with_common_arguments
class SyncBatchNorm(TrackingLayer, BatchNormBase):
    """Batch Norm over the batches of all ranks of `process_group`, on gloo or NCCL.

    It has the arguments and the state dict of `torch.nn.SyncBatchNorm`, but is no subclass of it, because
    DistributedDataParallel refuses that class on the CPU. In a single process it is Batch Norm for (N, C, ...) input.

    A call can fuse `scale`, `shift`, `skip`, `act` and `mask`, which `normkit.functional` explains.

    Example:
        >>> y = normkit.SyncBatchNorm(16)(torch.randn(8, 16, 12, 12), act="relu")
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def normalize(
        self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None, **modulation: Unpack[Modulation]
    ) -> Tensor:
        if not self.training:
            return super().normalize(input, act, skip, mask, **modulation)
        mean, variance, _, counters = running_arguments(self)
        arguments = mean, variance, self.weight, self.bias, True, self.momentum, self.eps, self.process_group
        return functional.sync_batch_norm(input, *arguments, act=act, skip=skip, mask=mask, **modulation, **counters)

    def _add_guards(self, guards: Guards) -> bool:
        return not self.training  # a process that is alone now may join others later
