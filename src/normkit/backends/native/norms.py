"""A call on torch's operators.

It costs what torch's layers do, so nothing is cast or copied that they would not cast or copy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.backends.native.derivatives import with_exact_derivatives
from normkit.backends.native.running import accept
from normkit.errors import ArgumentError
from normkit.internals import behind_expansion, is_exported
from normkit.reference.fusion import activated, epilogue, prologue
from normkit.reference.moments import widened
from normkit.reference.rowwise import in_groups, with_parameters
from normkit.reference.running import Running, moved_towards, separated, takes_shortcuts
from normkit.spec.families import CHANNEL_NORM, CHANNELWISE, ROWWISE, Family
from normkit.spec.layout import channels_from_end, channels_to_end, in_layout, is_channels_last
from normkit.spec.operands import Operands, Results
from normkit.spec.options import Channelwise, Rowwise
from normkit.spec.shapes import output_dtype

Mend = Callable[..., Tensor]  # as `with_exact_derivatives`

_BEFORE_NORM = "branch_scale", "residual", "gate"


def planned(
    family: Family, options: Any, operands: Operands, mend: Mend = with_exact_derivatives
) -> Callable[[Operands], Results]:
    """The call for operands like these. A GPU often waits for the host, so what can be decided once is decided here."""
    dtype = output_dtype(family, options, operands)
    if family is CHANNELWISE:
        return partial(_channelwise, mend, options, dtype)
    if family is CHANNEL_NORM:
        return partial(_across_channels, mend, options)
    is_torchs = _is_torchs(options, operands) and _are_of(dtype, operands.values()) and not is_exported()
    norm: Any = (
        partial(_rows, mend) if not is_torchs else partial(_layer_norm, mend) if options.divisor == "std" else _rms_norm
    )
    return partial(_rowwise, options, dtype, norm, any(name in operands for name in _BEFORE_NORM))


def _rowwise(options: Rowwise, dtype: torch.dtype, norm: Any, has_prologue: bool, operands: Any) -> Results:
    source, h = prologue(options, operands) if has_prologue else (operands["x"], operands["x"])
    y = norm(options, source, operands.get("weight"), operands.get("bias"))
    return {"y": _as(dtype, activated(options, operands, y)), "h": h}


def _across_channels(mend: Mend, options: Rowwise, operands: Any) -> Results:
    y = _rows(mend, options, channels_to_end(operands["x"]), operands.get("weight"), operands.get("bias"))
    return {"y": epilogue(CHANNEL_NORM, options, operands, channels_from_end(y))}


def _channelwise(mend: Mend, options: Channelwise, dtype: torch.dtype, operands: Any) -> Results:
    x, (operands, running) = operands["x"], separated(options, operands)
    # Apple's operator aborts the process on half-precision input beside float32 statistics (pytorch issue 154887).
    normalized, moved = _planes(mend, options, widened(x) if x.is_mps else x, operands, running)
    y = _as(dtype, activated(options, operands, normalized))
    # The result has torch's layout. An exported graph, though, holds code that was written for the kernels'.
    model = x if is_exported() or (options.groups != 0 and x.is_cpu) else normalized
    if running is not None:
        accept(running, moved)
    return {"y": y if y is model else in_layout(y, is_channels_last(model))}


def _is_torchs(options: Rowwise, operands: Operands) -> bool:
    """Whether torch's function has these options and parameters."""
    is_plain = options.groups == 1 and options.round_to is None and not options.unit_offset
    return is_plain and options.sum_dtype is None and (options.divisor == "std" or operands.get("bias") is None)


def _as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _are_of(dtype: torch.dtype, tensors: Any) -> bool:
    return all(tensor is None or tensor.dtype == dtype for tensor in tensors)


def _computed_in(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _cast(x: Tensor, *tensors: Tensor | None) -> Any:
    dtype = _computed_in(x)
    return [None if tensor is None else _as(dtype, tensor) for tensor in tensors]


def _in_one_dtype(x: Tensor, *parameters: Tensor | None) -> Any:
    """x and the parameters for Layer or Group Norm. Only on the CPU do those take float32 beside half precision."""
    if _are_of(x.dtype, parameters):
        return x, *parameters
    return x if x.is_cpu and not is_exported() else widened(x), *_cast(x, *parameters)


def _rows(mend: Mend, options: Rowwise, x: Tensor, weight: Any, bias: Any) -> Tensor:
    if torch.jit.is_tracing():  # sizes are then tensors, and ONNX needs these to be constants
        options = options._replace(normalized_shape=tuple(int(size) for size in options.normalized_shape))
    if options.groups != 1 or options.round_to is not None:
        grouped = widened(x) if options.groups == 1 else in_groups(options, widened(x))
        shape = options.normalized_shape if options.groups == 1 else (grouped.shape[-1],)
        normalized = _rows(mend, Rowwise(shape, options.eps, options.divisor), grouped, None, None)
        return with_parameters(
            options, normalized if options.groups == 1 else normalized.reshape(x.shape), weight, bias
        )

    if options.unit_offset and weight is not None:
        weight = 1 + widened(weight)
    if options.out_dtype is not None and options.out_dtype.itemsize > x.dtype.itemsize:
        x = widened(x)
    if options.divisor == "std":
        return _layer_norm(mend, options, *_in_one_dtype(x, weight, bias))
    if bias is not None or not _are_of(x.dtype, [weight]):
        x, weight = _cast(x, x, weight)
    return _rms_norm(options, x, weight, bias)


def _layer_norm(mend: Mend, options: Rowwise, x: Tensor, weight: Any, bias: Any) -> Tensor:
    shape, eps = options.normalized_shape, options.eps
    y = F.layer_norm(x, shape, weight, bias, eps)
    return mend(ROWWISE, Rowwise(shape, eps, "std"), y, x, weight, bias) if y.requires_grad else y


def _rms_norm(options: Rowwise, x: Tensor, weight: Any, bias: Any) -> Tensor:
    y = F.rms_norm(x, options.normalized_shape, weight, options.eps)
    return y if bias is None else y + bias


def _planes(mend: Mend, options: Channelwise, x: Tensor, operands: Any, running: Running | None) -> tuple[Tensor, Any]:
    """The normalized values, and where they would move `running`, which stays as it is."""
    weight, bias = operands.get("weight"), operands.get("bias")
    if behind_expansion(weight) is not weight or behind_expansion(bias) is not bias:
        if running is not None and options.per_sample:
            raise ArgumentError("running statistics cannot be tracked together with per-sample gradients")
        if options.fixed or not options.per_sample:
            raise ArgumentError("Batch Norm has no per-sample gradients; use Group Norm or Instance Norm")
        return F.group_norm(x, options.groups or x.shape[1], weight, bias, options.eps), None
    if options.groups != 0:
        x, weight, bias = _in_one_dtype(x, weight, bias)
        # On channels-last input torch's CPU operator loses its accuracy.
        return torch.group_norm(x.contiguous() if x.is_cpu else x, options.groups, weight, bias, options.eps), None
    if options.fixed:
        return _from_fixed(options.eps, x, weight, bias, operands["mean"], operands["variance"]), None
    if is_exported() and running is not None:
        return _as_torchs_layer(options, x, weight, bias, running)
    if not options.per_sample:
        return _from_batch(mend, options.eps, x, weight, bias, running)

    # Each plane becomes a channel. With more than three dimensions, torch's CPU backward misreads dy's layout.
    samples = x.shape[0]
    weight, bias = [None if parameter is None else parameter.repeat(samples) for parameter in (weight, bias)]
    planes = x.contiguous().view(1, samples * x.shape[1], -1)
    return _from_batch(mend, options.eps, planes, weight, bias, running, x.shape)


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


def _as_torchs_layer(
    options: Channelwise, x: Tensor, weight: Any, bias: Any, running: Running
) -> tuple[Tensor, Tensor]:
    """With the statistics as its arguments, since tools turn an exported graph to eval mode by flipping its flag."""
    mean, variance, weight, bias = _for_batch_norm(x, running.mean.clone(), running.variance.clone(), weight, bias)
    operator = F.instance_norm if options.per_sample else F.batch_norm
    y = operator(x, mean, variance, weight, bias, True, momentum_for_torch(running), options.eps)
    return y, after_torch(running, torch.stack([mean, variance]))


def _from_batch(
    mend: Mend, eps: float, x: Tensor, weight: Any, bias: Any, running: Running | None, shape: Any = None
) -> Any:
    """With a `shape`, x holds the planes of such a tensor as its channels."""

    def batch_norm(mean: Any, variance: Any, momentum: float, weight: Any, bias: Any) -> Tensor:
        y = F.batch_norm(x, mean, variance, weight, bias, True, momentum, eps)
        # Before the next step, so that the result is no view: overwriting one costs backward three more tensors.
        y = y if shape is None else y.view(shape)
        return mend(CHANNELWISE, Channelwise(False, eps=eps), y, x, weight, bias)

    def averaged(statistics: Tensor) -> Tensor:
        return statistics if is_single else statistics.view(2, sets, -1).mean(1)

    sets = 1 if shape is None else shape[0]
    is_single = type(sets) is int and sets == 1
    if running is None:
        return batch_norm(None, None, 0.0, *_for_batch_norm(x, weight, bias)), None
    if takes_shortcuts(x):
        moved, weight, bias = _for_batch_norm(x, running.stacked(), weight, bias)
        moved = moved if is_single else moved.repeat(1, sets)
        y = batch_norm(moved[0], moved[1], momentum_for_torch(running), weight, bias)
        return y, after_torch(running, averaged(moved))

    # A graph may repeat the operator in backward, when the buffers have changed, so it must not read them.
    # The variance stays negative if the compile backend puts a kernel here, and that refuses the batch.
    mean, variance = (x.new_full((x.shape[1],), start, dtype=_computed_in(x)) for start in (0.0, -1.0))
    y = batch_norm(mean, variance, 1.0, *_cast(x, weight, bias))
    targets = torch.stack([mean, torch.where(variance < 0, torch.nan, variance)])
    return y, moved_towards(running, averaged(targets))
