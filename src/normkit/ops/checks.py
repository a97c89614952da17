"""Argument checks. They all run before a kernel takes a pointer or a buffer changes."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.reference.running import Running

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*KERNEL_DTYPES, torch.float64)


def tensor(name: str, value: Any, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        allowed = " or ".join(sorted({str(dtype) for dtype in dtypes}))
        raise ArgumentError(f"{name} must have dtype {allowed}, got {value.dtype}")
    if value.layout != torch.strided and not value.is_nested:
        raise ArgumentError(f"{name} must be a dense tensor, got layout {value.layout}")


def channels_first(name: str, x: Any, least_dims: int = 2) -> None:
    tensor(name, x)
    if x.is_nested:
        raise ArgumentError(f"{name} is a nested tensor; pad it and pass mask=")
    if x.dim() < least_dims:
        raise ArgumentError(
            f"{name} must have shape (N, C, ...) with at least {least_dims} dimensions, got {tuple(x.shape)}"
        )


def companion(name: str, value: Any, x: Tensor, shape: Sequence[int] | None, dtypes: Sequence[torch.dtype]) -> None:
    """An optional tensor that goes with the input `x`."""
    if value is None:
        return
    tensor(name, value, dtypes)
    if shape is not None and tuple(value.shape) != tuple(shape):
        raise ArgumentError(
            f"{name} must have shape {tuple(shape)} for input of shape {tuple(x.shape)}, got {tuple(value.shape)}"
        )
    if value.device != x.device:
        raise ArgumentError(f"{name} is on device {value.device}, but the input is on {x.device}")


def parameters(x: Tensor, shape: Sequence[int], **named: Any) -> None:
    for name, value in named.items():
        companion(name, value, x, shape, (x.dtype, torch.float32))


def channelwise(x: Any, eps: Any, **per_channel: Any) -> None:
    channels_first("input", x)
    parameters(x, (x.shape[1],), **per_channel)
    number("eps", eps)


def per_plane(name: str, value: Any, x: Tensor) -> Tensor:
    """`value` as (N or 1, C). It may come with trailing axes of size 1, or as (C)."""
    companion(name, value, x, None, FLOAT_DTYPES)
    table = value.unsqueeze(0) if value.dim() < 2 else value
    if (
        table.dim() < 2
        or table.shape[0] not in (1, x.shape[0])
        or table.shape[1:] != (x.shape[1], *[1] * (table.dim() - 2))
    ):
        raise ArgumentError(
            f"{name} must have shape {tuple(x.shape[:2])} for input of shape {tuple(x.shape)}, got {tuple(value.shape)}"
        )
    return table.flatten(1)


def addend(name: str, value: Any, x: Tensor) -> None:
    companion(name, value, x, x.shape, FLOAT_DTYPES)


def mask(value: Any, x: Tensor) -> None:
    companion("mask", value, x, (x.shape[0], *x.shape[2:]), (torch.bool,))


def statistics(x: Tensor, mean: Any, variance: Any) -> None:
    parameters(x, (x.shape[1],), running_mean=mean, running_var=variance)
    if mean is not None and (mean.requires_grad or variance.requires_grad):
        raise ArgumentError("running_mean and running_var are not differentiable, so they must not require grad")


def running(value: Running, x: Tensor) -> None:
    statistics(x, value.mean, value.variance)
    companion("num_batches_tracked", value.batches, x, (), (torch.int64, *FLOAT_DTYPES))
    companion("skipped_updates", value.skipped, x, (2,), (torch.int64,))
    for buffer in (value.mean, value.variance, value.skipped):
        if buffer is not None and buffer.stride(0) == 0 and buffer.shape[0] > 1:
            raise ArgumentError("running statistics are updated in place, so they cannot be expanded tensors")
    if value.momentum is not None:
        number("momentum", value.momentum, 0, 1)
    elif value.batches is None:
        raise ArgumentError("momentum=None averages over all batches, so it needs num_batches_tracked=")


def number(name: str, value: Any, lowest: float = 0, highest: float = math.inf) -> None:
    is_real = isinstance(value, (float, int, numbers.Real, torch.SymFloat))
    if not (is_real and lowest <= value <= highest and -math.inf < value < math.inf):
        raise ArgumentError(f"{name} must be a finite number in [{lowest}, {highest}], got {value!r}")


def integer(name: str, value: Any, lowest: int = 1) -> None:
    is_traced = isinstance(value, Tensor) and torch.jit.is_tracing()  # as sizes are
    if not is_traced and (not isinstance(value, (int, numbers.Integral, torch.SymInt)) or value < lowest):
        raise ArgumentError(f"{name} must be an integer of at least {lowest}, got {value!r}")
