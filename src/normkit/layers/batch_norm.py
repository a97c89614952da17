"""Batch Norm, on one process or across several."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from normkit import functional
from normkit.layers.base import affine_of
from normkit.layers.running import TrackingLayer, running_arguments
from normkit.reference.activation import Act


def batch_norm(layer: Any, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None) -> Tensor:
    """The forward pass of any layer with the fields of torch's BatchNorm."""
    mean, variance, training, counters = running_arguments(layer)
    weight, bias = affine_of(layer)
    return functional.batch_norm(
        input,
        mean,
        variance,
        weight,
        bias,
        training,
        layer.momentum,
        layer.eps,
        act=act,
        skip=skip,
        mask=mask,
        **counters,
    )


def sync_batch_norm(layer: Any, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None) -> Tensor:
    """Likewise for SyncBatchNorm."""
    if not layer.training:
        return batch_norm(layer, input, act, skip, mask)
    mean, variance, _, counters = running_arguments(layer)
    arguments = layer.weight, layer.bias, True, layer.momentum, layer.eps, layer.process_group
    return functional.sync_batch_norm(input, mean, variance, *arguments, act=act, skip=skip, mask=mask, **counters)


class _BatchNormLayer(TrackingLayer):
    def normalize(self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None) -> Tensor:
        self._check_input_dim(input)
        return batch_norm(self, input, act, skip, mask)


class BatchNorm1d(_BatchNormLayer, nn.BatchNorm1d):
    """`BatchNorm2d` for input of shape (N, C) or (N, C, L)."""

    dimensions = (2, 3)


class BatchNorm2d(_BatchNormLayer, nn.BatchNorm2d):
    """y = weight·(x − mean)/√(var + eps) + bias, with each channel's statistics over the batch and space.

    Ioffe and Szegedy, 2015. In eval mode the statistics are the running ones.
    """

    dimensions = (4,)


class BatchNorm3d(_BatchNormLayer, nn.BatchNorm3d):
    """`BatchNorm2d` for input of shape (N, C, D, H, W)."""

    dimensions = (5,)


class SyncBatchNorm(TrackingLayer, _BatchNorm):
    """Batch Norm over the batches of all ranks of `process_group`, on gloo or NCCL.

    It is not an instance of `torch.nn.SyncBatchNorm`, which DistributedDataParallel refuses on the CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def normalize(self, input: Tensor, act: Act, skip: Tensor | None, mask: Tensor | None) -> Tensor:
        return sync_batch_norm(self, input, act, skip, mask)
