"""Batch, Instance and Group Norm. The tensors are x, weight, bias, skip, mask, and a given mean and variance."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.kernels.shapes import ChannelShape
from normkit.ops import checks
from normkit.ops.backend import kernels
from normkit.ops.family import Call, Family, Outputs, Tensors
from normkit.ops.library import register
from normkit.reference import channelwise as reference
from normkit.reference.channelwise import Channelwise, finish, output_dtype
from normkit.reference.moments import Moments


class _Channelwise(Family):
    name = "channelwise"
    options_type = Channelwise

    def check(
        self, options: Channelwise, x: Any, weight: Any, bias: Any, skip: Any, mask: Any, mean: Any, variance: Any
    ) -> None:
        checks.channelwise(x, options.eps, weight=weight, bias=bias)
        checks.statistics(x, mean, variance)
        checks.addend("skip", skip, x)
        checks.mask(mask, x)
        if options.groups != 0:
            if x.shape[1] % options.groups != 0:
                raise ArgumentError(
                    f"the channels of input of shape {tuple(x.shape)} are not divisible into {options.groups} groups"
                )
        elif mean is None and mask is None and _values_per_channel(options, x) == 1:
            what = "value per channel" if options.across_samples else "spatial element"
            raise ArgumentError(f"Expected more than 1 {what} when training, got input size {tuple(x.shape)}")

    def reference(self, options: Channelwise, *tensors: Any) -> Outputs:
        return reference.normalize(options, *tensors)

    def native(
        self, options: Channelwise, x: Tensor, weight: Any, bias: Any, skip: Any, mask: Any, mean: Any, variance: Any
    ) -> Outputs:
        if mask is not None or options.eps == 0:
            return self.reference(options, x, weight, bias, skip, mask, mean, variance)
        moments = None
        if options.groups != 0:
            is_uniform = all(parameter is None or parameter.dtype == x.dtype for parameter in (weight, bias))
            # On channels-last input torch's operator copies (GPU) or loses its accuracy (CPU).
            values, weight, bias = (x, weight, bias) if is_uniform else _like(x, x, weight, bias)
            y = torch.group_norm(values.contiguous(), options.groups, weight, bias, options.eps)
        elif mean is not None:
            mean, variance, weight, bias = _like(x, mean, variance, weight, bias)
            y = F.batch_norm(x, mean, variance, weight, bias, False, 0.0, options.eps)
        else:
            y, moments = _native_training(options, x, weight, bias)
        return finish(y.to(x.dtype), x, skip, None, options.act, options.slope), moments

    def plan(self, backend: str, options: Channelwise, *tensors: Any) -> Any:
        return kernels(backend, "channelwise").ChannelwisePlan(options, *tensors)

    def allocate(self, options: Channelwise, x: Tensor, weight: Any, bias: Any, skip: Any, *_: Any) -> Outputs:
        sets, groups = 1 if options.across_samples else x.shape[0], options.groups or x.shape[1]
        return ChannelShape(x).fresh(x, output_dtype(x, skip)), x.new_empty((3, sets, groups), dtype=torch.float64)

    def allocate_gradients(self, *tensors: Any) -> Tensors:
        return ChannelShape(tensors[0]).fresh_gradients(tensors, like_input=(0, 3))

    def dtype(self, options: Channelwise, x: Tensor, weight: Any, bias: Any, skip: Any, *_: Any) -> torch.dtype:
        return output_dtype(x, skip)

    def call(self, backend: str, options: Channelwise, tensors: Tensors) -> Call:
        only_adds = options.act == "identity" and tensors[3] is not None and tensors[4] is None
        return Call(self, backend, options, only_adds=only_adds)


def _values_per_channel(options: Channelwise, x: Tensor) -> int:
    return math.prod(x.shape[2:]) * (x.shape[0] if options.across_samples else 1)


def _like(x: Tensor, *tensors: Tensor | None) -> Any:
    """torch's operator wants its parameters and statistics in one dtype: float32, or float64 for such input."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors]


def _native_training(options: Channelwise, x: Tensor, weight: Any, bias: Any) -> tuple[Tensor, Moments]:
    """With momentum 1, torch's operator leaves the batch's statistics in buffers of our own."""
    shape, sets = x.shape, 1 if options.across_samples else x.shape[0]
    weight, bias = _like(x, weight, bias)
    if not options.across_samples:
        # Each plane becomes a channel. With more than three dimensions, torch's CPU backward misreads dy's layout.
        x = x.reshape(1, sets * shape[1], -1)
        weight, bias = [None if parameter is None else parameter.repeat(sets) for parameter in (weight, bias)]
    dtype = torch.promote_types(x.dtype, torch.float32)
    mean, variance = x.new_zeros(x.shape[1], dtype=dtype), x.new_zeros(x.shape[1], dtype=dtype)
    y = F.batch_norm(x, mean, variance, weight, bias, True, 1.0, options.eps)
    count = torch.ones_like(mean).view(sets, -1) * (x.numel() // x.shape[1])
    moments = Moments(count, mean.view(sets, -1), variance.view(sets, -1) * (count - 1) / count)
    return y if options.across_samples else y.reshape(shape), moments


CHANNELWISE = _Channelwise()
register(CHANNELWISE)
