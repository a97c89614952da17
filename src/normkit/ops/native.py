"""The `native` backend: torch's own operator for the norm, with the formula for what is fused around it.

It costs what torch's layers do, so nothing is cast or copied that they would not cast or copy.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.internals import behind_expansion
from normkit.ops.autograd import with_exact_derivatives
from normkit.ops.backend import is_exported
from normkit.ops.formulas import FORMULAS
from normkit.reference.fusion import epilogue, prologue
from normkit.reference.moments import widened
from normkit.reference.rowwise import in_groups, with_parameters
from normkit.reference.running import Running, moved_towards, takes_shortcuts
from normkit.spec.families import CHANNEL_NORM, CHANNELWISE, ROWWISE, Family
from normkit.spec.layout import channels_from_end, channels_to_end
from normkit.spec.operands import Operands, Results
from normkit.spec.options import Channelwise, Rowwise
from normkit.spec.shapes import input_of, output_dtype


def normalize(family: Family, options: Any, operands: Operands, running: Running | None) -> Results:
    """Where torch has no operator, or one that overflows as its Local Response Norm does, this is the formula.

    `running` stays as it is. Where torch's operator has moved a copy of it, the results hold that as "moved".
    """
    x, weight, bias = input_of(operands), operands.get("weight"), operands.get("bias")
    if family is ROWWISE and _has_operator(options):
        source, h = prologue(options, operands)
        return {"y": epilogue(family, options, operands, _rows(options, source, weight, bias)), "h": h}
    if family is CHANNEL_NORM and _has_operator(options):
        normalized = channels_from_end(_rows(options, channels_to_end(x), weight, bias))
        return {"y": epilogue(family, options, operands, normalized)}
    if family is not CHANNELWISE or operands.get("mask") is not None or options.eps == 0:
        return FORMULAS[family.name](options, operands)

    results = _planes(options, x, weight, bias, operands, running)
    # The result has torch's layout. An exported graph, though, holds code that was written for the kernels'.
    if not (is_exported() or (options.groups != 0 and x.is_cpu)):
        options = options._replace(out_dtype=output_dtype(family, options, operands))
        operands = {**operands, "x": results["y"]}
    return results | {"y": epilogue(family, options, operands, results["y"])}


def _has_operator(options: Rowwise) -> bool:
    # The tracing ONNX exporter has no rms_norm.
    return options.divisor == "std" or (options.divisor == "rms" and not torch.jit.is_tracing())


def _are_of(dtype: torch.dtype, tensors: Any) -> bool:
    return all(tensor is None or tensor.dtype == dtype for tensor in tensors)


def _computed_in(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _cast(x: Tensor, *tensors: Tensor | None) -> Any:
    dtype = _computed_in(x)
    return [tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors]


def _in_one_dtype(x: Tensor, *parameters: Tensor | None) -> Any:
    """x and the parameters for Layer or Group Norm. Only on the CPU do those take float32 beside half precision."""
    if _are_of(x.dtype, parameters):
        return x, *parameters
    return x if x.is_cpu and not is_exported() else widened(x), *_cast(x, *parameters)


def _rows(options: Rowwise, x: Tensor, weight: Any, bias: Any) -> Tensor:
    shape, eps, is_centred = tuple(options.normalized_shape), options.eps, options.divisor == "std"
    if torch.jit.is_tracing():  # sizes are then tensors, and ONNX needs these to be constants
        shape = tuple(int(size) for size in shape)
    if options.groups != 1 or options.round_to is not None:
        grouped = widened(x) if options.groups == 1 else in_groups(options, widened(x))
        alone = Rowwise(shape if options.groups == 1 else (grouped.shape[-1],), eps, options.divisor)
        normalized = _rows(alone, grouped, None, None)
        return with_parameters(
            options, normalized if options.groups == 1 else normalized.reshape(x.shape), weight, bias
        )

    if options.unit_offset and weight is not None:
        weight = 1 + widened(weight)
    if options.out_dtype is not None and options.out_dtype.itemsize > x.dtype.itemsize:
        x = widened(x)
    if is_centred:
        x, weight, bias = _in_one_dtype(x, weight, bias)
        y = F.layer_norm(x, shape, weight, bias, eps)
        return with_exact_derivatives(ROWWISE, Rowwise(shape, eps, "std"), y, x, weight, bias)
    if bias is not None or not _are_of(x.dtype, [weight]):
        x, weight = _cast(x, x, weight)
    y = F.rms_norm(x, shape, weight, eps)
    return y if bias is None else y + bias


def _planes(
    options: Channelwise, x: Tensor, weight: Any, bias: Any, operands: Operands, running: Running | None
) -> Results:
    if behind_expansion(weight) is not weight or behind_expansion(bias) is not bias:
        if options.fixed or not options.per_sample:
            raise ArgumentError("Batch Norm has no per-sample gradients; use Group Norm or Instance Norm")
        return {"y": F.group_norm(x, options.groups or x.shape[1], weight, bias, options.eps)}
    if options.groups != 0:
        x, weight, bias = _in_one_dtype(x, weight, bias)
        # On channels-last input torch's CPU operator loses its accuracy.
        return {"y": torch.group_norm(x.contiguous() if x.is_cpu else x, options.groups, weight, bias, options.eps)}
    if options.fixed:
        return {"y": _from_fixed(options.eps, x, weight, bias, operands["mean"], operands["variance"])}
    if not options.per_sample:
        return _from_batch(options.eps, x, weight, bias, running, 1)

    # Each plane becomes a channel. With more than three dimensions, torch's CPU backward misreads dy's layout.
    samples = x.shape[0]
    weight, bias = [None if parameter is None else parameter.repeat(samples) for parameter in (weight, bias)]
    planes = x.contiguous().view(1, samples * x.shape[1], -1)
    results = _from_batch(options.eps, planes, weight, bias, running, samples)
    return results | {"y": results["y"].view(x.shape)}


def _for_batch_norm(x: Tensor, *tensors: Tensor | None) -> Any:
    """Its operator wants the parameters and statistics in one dtype: that of x, or else float32."""
    return tensors if _are_of(x.dtype, tensors) else _cast(x, *tensors)


def _from_fixed(eps: float, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any) -> Tensor:
    is_differentiated = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias))
    if is_differentiated and not is_exported():  # backward reads them, and by then a training call may have moved them
        mean, variance = torch.stack([mean, variance]).unbind()
    mean, variance, weight, bias = _for_batch_norm(x, mean, variance, weight, bias)
    return F.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)


def momentum_for_torch(running: Running) -> float:
    """That of the cumulative average is on the device. With 1, the operator gives the batch's own statistics."""
    return 1.0 if running.momentum is None else running.momentum


def after_torch(running: Running, moved: Tensor) -> Tensor:
    return moved_towards(running, moved) if running.momentum is None else moved


def _from_batch(eps: float, x: Tensor, weight: Any, bias: Any, running: Running | None, sets: int) -> Results:
    """x has `sets` channels for each of the running statistics."""

    def batch_norm(mean: Any, variance: Any, momentum: float, weight: Any, bias: Any) -> Tensor:
        y = F.batch_norm(x, mean, variance, weight, bias, True, momentum, eps)
        return with_exact_derivatives(CHANNELWISE, Channelwise(False, eps=eps), y, x, weight, bias)

    def averaged(statistics: Tensor) -> Tensor:
        return statistics if is_single else statistics.view(2, sets, -1).mean(1)

    is_single = type(sets) is int and sets == 1
    if running is None:
        return {"y": batch_norm(None, None, 0.0, *_for_batch_norm(x, weight, bias))}
    if takes_shortcuts(x):
        moved, weight, bias = _for_batch_norm(x, running.stacked(), weight, bias)
        moved = moved if is_single else moved.repeat(1, sets)
        y = batch_norm(moved[0], moved[1], momentum_for_torch(running), weight, bias)
        return {"y": y, "moved": after_torch(running, averaged(moved))}

    # A graph may repeat the operator in backward, when the buffers have changed, so it must not read them.
    # The variance stays negative if the compile backend puts a kernel here, and that refuses the batch.
    mean, variance = (x.new_full((x.shape[1],), start, dtype=_computed_in(x)) for start in (0.0, -1.0))
    y = batch_norm(mean, variance, 1.0, *_cast(x, weight, bias))
    targets = torch.stack([mean, torch.where(variance < 0, torch.nan, variance)])
    return {"y": y, "moved": moved_towards(running, averaged(targets))}
