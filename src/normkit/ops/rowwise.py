"""The rowwise family. Its tensors are x, weight, bias and residual."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.kernels.shapes import RowwiseShape
from normkit.ops import autocast, checks
from normkit.ops.backend import kernels
from normkit.ops.engine import run
from normkit.ops.family import Call, Family, Outputs, Tensors
from normkit.ops.library import register
from normkit.reference import rowwise as reference
from normkit.reference.channelwise import output_dtype
from normkit.reference.moments import widened
from normkit.reference.rowwise import Rowwise


class _Rowwise(Family):
    name = "rowwise"
    options_type = Rowwise

    def check(self, options: Rowwise, x: Any, weight: Any, bias: Any, residual: Any) -> None:
        checks.tensor("input", x)
        checks.number("eps", options.eps)
        for size in options.shape:
            checks.integer("each size in normalized_shape", size, lowest=0)
        if x.is_nested or torch.jit.is_tracing():
            return  # their sizes cannot be compared, and torch's operator checks them
        if len(options.shape) == 0 or tuple(x.shape[-len(options.shape) :]) != options.shape:
            raise ArgumentError(
                f"normalized_shape {options.shape} must be the last dimensions of the input, got {tuple(x.shape)}"
            )
        checks.addend("residual", residual, x)
        allowed = [x.dtype, torch.float32, output_dtype(x, residual)]
        if not options.centred or options.out_dtype is not None:  # torch's rms_norm takes any weight too
            allowed += checks.KERNEL_DTYPES
        checks.companion("weight", weight, x, options.shape, allowed)
        checks.companion("bias", bias, x, options.shape, allowed)

    def reference(self, options: Rowwise, *tensors: Any) -> Outputs:
        return reference.normalize(options, *tensors)

    def native(self, options: Rowwise, x: Tensor, weight: Any, bias: Any, residual: Any) -> Outputs:
        h = x if residual is None else x + residual
        shape, eps = list(options.shape), options.eps
        if torch.jit.is_tracing():  # sizes are then tensors, and ONNX needs these to be constants
            shape = [int(size) for size in shape]
            if not options.centred:  # the tracing ONNX exporter has no rms_norm
                return self.reference(options, h, weight, bias, None)
        is_uniform = all(parameter is None or parameter.dtype == h.dtype for parameter in (weight, bias))
        if is_uniform and not options.unit_offset and options.round_to is None and (options.centred or bias is None):
            y = F.layer_norm(h, shape, weight, bias, eps) if options.centred else F.rms_norm(h, shape, weight, eps)
            return y.to(options.out_dtype or h.dtype), h
        normalize = F.layer_norm if options.centred else F.rms_norm
        return reference.scale_and_shift(options, normalize(widened(h), shape, eps=eps), weight, bias, h.dtype), h

    def plan(self, backend: str, options: Rowwise, *tensors: Any) -> Any:
        return kernels(backend, "rowwise").RowwisePlan(options, *tensors)

    def allocate(self, options: Rowwise, x: Tensor, weight: Any, bias: Any, residual: Any) -> Outputs:
        shape = RowwiseShape(options, x, weight, bias, residual)
        outputs = (
            x.new_empty(x.shape, dtype=shape.y_dtype),
            x.new_empty(shape.statistics, dtype=torch.float32),
        )
        return outputs if residual is None else (*outputs, x.new_empty(x.shape, dtype=shape.h_dtype))

    def dtype(self, options: Rowwise, x: Tensor, weight: Any, bias: Any, residual: Any) -> torch.dtype:
        return output_dtype(x, residual)

    def call(self, backend: str, options: Rowwise, tensors: Tensors) -> Call:
        return Call(self, backend, options, returns_sum=tensors[3] is not None)


ROWWISE = _Rowwise()
register(ROWWISE)


def run_rowwise(centred: bool, x: Tensor, shape: Any, weight: Any, bias: Any, eps: float | None, residual: Any) -> Any:
    """`layer_norm` or `rms_norm`. Layers call this directly: for one token, each Python call costs a few percent."""
    if type(shape) is not tuple:
        shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if eps is None and not centred:
        eps = 2.0**-52 if getattr(x, "dtype", None) == torch.float64 else 2.0**-23
    is_widened = autocast.is_any_enabled() and autocast.widens("layer_norm" if centred else "rms_norm", x)
    options = Rowwise(shape, eps, centred, False, None, torch.float32 if is_widened else None)  # type: ignore[arg-type]
    return run(ROWWISE, options, (x, weight, bias, residual))
