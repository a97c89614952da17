"""The `native` backend: torch's own operator for the norm, with the formula for what is fused around it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.internals import behind_expansion
from normkit.ops.formulas import FORMULAS
from normkit.reference.fusion import epilogue, prologue
from normkit.reference.moments import widened
from normkit.reference.rowwise import with_parameters
from normkit.spec.families import CHANNEL_NORM, CHANNELWISE, ROWWISE, Family
from normkit.spec.layout import channels_from_end, channels_to_end
from normkit.spec.operands import Operands, Results
from normkit.spec.options import Channelwise, Rowwise
from normkit.spec.shapes import input_of


def normalize(family: Family, options: Any, operands: Operands) -> Results:
    """Where torch has no operator, or one that overflows as its Local Response Norm does, this is the formula."""
    x, weight, bias = input_of(operands), operands.get("weight"), operands.get("bias")
    if family is ROWWISE and _has_operator(options):
        source, h = prologue(options, operands)
        return {"y": epilogue(family, options, operands, _rows(options, source, weight, bias)), "h": h}
    if family is CHANNEL_NORM and _has_operator(options):
        normalized = channels_from_end(_rows(options, channels_to_end(x), weight, bias))
        return {"y": epilogue(family, options, operands, normalized)}
    if family is CHANNELWISE and operands.get("mask") is None and options.eps != 0:
        results = _planes(options, x, weight, bias, operands.get("mean"), operands.get("variance"))
        return results | {"y": epilogue(family, options, operands, results["y"])}
    return FORMULAS[family.name](options, operands)


def _has_operator(options: Rowwise) -> bool:
    # The tracing ONNX exporter has no rms_norm.
    return options.groups == 1 and (
        options.divisor == "std" or (options.divisor == "rms" and not torch.jit.is_tracing())
    )


def _rows(options: Rowwise, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape, eps, is_centred = list(options.normalized_shape), options.eps, options.divisor == "std"
    if torch.jit.is_tracing():  # sizes are then tensors, and ONNX needs these to be constants
        shape = [int(size) for size in shape]
    is_uniform = all(parameter is None or parameter.dtype == x.dtype for parameter in (weight, bias))
    is_wider = options.out_dtype is not None and options.out_dtype.itemsize > x.dtype.itemsize
    if is_uniform and not (is_wider or options.unit_offset or options.round_to) and (is_centred or bias is None):
        return F.layer_norm(x, shape, weight, bias, eps) if is_centred else F.rms_norm(x, shape, weight, eps)
    return with_parameters(
        options, (F.layer_norm if is_centred else F.rms_norm)(widened(x), shape, eps=eps), weight, bias
    )


def _like(x: Tensor, *tensors: Tensor | None) -> Any:
    """torch's operator wants its parameters and statistics in one dtype: float32, or float64 for such input."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors]


def _planes(options: Channelwise, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any) -> Results:
    if behind_expansion(weight) is not weight or behind_expansion(bias) is not bias:
        if options.fixed or not options.per_sample:
            raise ArgumentError("Batch Norm has no per-sample gradients; use Group Norm or Instance Norm")
        return {"y": F.group_norm(x, options.groups or x.shape[1], weight, bias, options.eps)}
    if options.groups != 0:
        is_uniform = all(parameter is None or parameter.dtype == x.dtype for parameter in (weight, bias))
        # On channels-last input torch's operator copies (GPU) or loses its accuracy (CPU).
        values, weight, bias = (x, weight, bias) if is_uniform else _like(x, x, weight, bias)
        return {"y": torch.group_norm(values.contiguous(), options.groups, weight, bias, options.eps)}
    if mean is not None:
        mean, variance, weight, bias = _like(x, mean, variance, weight, bias)
        return {"y": F.batch_norm(x, mean, variance, weight, bias, False, 0.0, options.eps)}
    return _from_batch(options, x, weight, bias)


def _from_batch(options: Channelwise, x: Tensor, weight: Any, bias: Any) -> Results:
    """With momentum 1, torch's operator leaves the batch's statistics in buffers of our own."""
    shape, sets = x.shape, x.shape[0] if options.per_sample else 1
    weight, bias = _like(x, weight, bias)
    if options.per_sample:
        # Each plane becomes a channel. With more than three dimensions, torch's CPU backward misreads dy's layout.
        x = x.reshape(1, sets * shape[1], -1)
        weight, bias = [None if parameter is None else parameter.repeat(sets) for parameter in (weight, bias)]
    dtype = torch.promote_types(x.dtype, torch.float32)
    mean, variance = x.new_zeros(x.shape[1], dtype=dtype), x.new_zeros(x.shape[1], dtype=dtype)
    y = F.batch_norm(x, mean, variance, weight, bias, True, 1.0, options.eps)
    count = torch.ones_like(mean) * (x.numel() // x.shape[1])
    statistics = torch.stack([count, mean, variance * (count - 1) / count]).view(3, sets, -1)
    return {"y": y.reshape(shape) if options.per_sample else y, "statistics": statistics}
