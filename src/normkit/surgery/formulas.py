"""The norms that people write by hand, on the kernels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit.errors import ArgumentError
from normkit.methods.filter_response_norm import filter_response
from normkit.methods.global_response_norm import global_response
from normkit.ops.calls import normalize_planes
from normkit.ops.pooled import plane_moments, run_rule
from normkit.spec.activations import parse
from normkit.spec.layout import channels_from_end, channels_to_end
from normkit.spec.options import Rowwise
from normkit.surgery import journal
from normkit.surgery.journal import journals
from normkit.surgery.sites import (
    RECTIFIERS,
    Order,
    normalize_in_order,
    only_where_faster,
    spared,
    why_off_kernels,
    with_spare_output,
)

ROLES = "weight", "bias", "running_mean", "running_var"


class Formula(NamedTuple):
    """`kind` is a divisor of rows, or "batch" with fixed statistics, "filter-response" or "global-response"."""

    kind: str
    eps: float
    axis: int  # the first that a row spans, or that of the channels
    dims: int = 1  # how many a row spans
    groups: int = 1
    factor: float = 1.0  # of the weight
    unit_offset: bool = False
    round_to: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    gate_act: str | None = None
    gate_first: bool = False
    order: Order | None = None  # of the result, if it is not contiguous
    is_last_axis: bool = True
    saved: tuple[bool, ...] = (True, True)  # whether the original saves x and the gate themselves for backward

    @property
    def method(self) -> str:
        """Its name in the registry."""
        if self.kind in ("std", "rms"):
            return "channel" if not self.is_last_axis else "layer" if self.kind == "std" else "rms"
        return "l2" if self.kind.endswith("length") else self.kind

    def normalize(self, act: Any, x: Tensor, gate: Any, weight: Any, bias: Any, mean: Any, variance: Any) -> Tensor:
        if self.kind == "batch":
            return self._frozen(
                act, x, *[_as_row(tensor, (tensor.numel(),)) for tensor in (weight, bias, mean, variance)]
            )
        if self.gate_first and self.dims == 1 and bias is None and _trains_alone(weight, x, gate):
            # The kernels would save x and the gate, where the original saves one tensor, the normalized values.
            bare = self._replace(factor=1.0, unit_offset=False, round_to=None, out_dtype=self.round_to or torch.float32)
            normalized = bare.normalize(None, x, gate, None, None, None, None)
            y = (normalized * ((weight.float() + self.unit_offset) * self.factor).reshape(-1)).to(self.out_dtype)
            return y if act is None else act.forward(y)
        x = spared(x, self.saved[0], weight, bias, gate)
        if self.kind.endswith("response"):
            rule = filter_response if self.kind == "filter-response" else global_response
            tensors = weight.reshape(-1), bias.reshape(-1), *[None] * (rule is filter_response)
            planes = x if self.axis == 1 else channels_from_end(x)
            if planes.shape[1] != weight.numel():
                raise ArgumentError("its input has another number of channels")
            y = run_rule(rule, planes, tensors, (self.eps,), act, out_dtype=self.out_dtype)
            return y if self.axis == 1 else channels_to_end(y)

        shape = tuple(x.shape[self.axis : self.axis + self.dims])
        operands = {"x": x, "weight": _as_row(weight, shape), "bias": _as_row(bias, shape)}
        if self.factor != 1:
            operands["weight"] = operands["weight"] * self.factor
        if gate is not None:
            if gate.shape != x.shape:
                raise ArgumentError("its gate has another shape than its input")
            operands["gate"] = spared(gate, self.saved[1], x, weight, bias)
        kind: Any = self.kind
        gate_act: Any = self.gate_act or "silu"
        fused = *parse(act), gate_act, self.gate_first, None, self.round_to
        options = Rowwise(shape, self.eps, kind, self.groups, self.unit_offset, self.out_dtype, *fused)
        return normalize_in_order(options, operands, self.axis, self.order)

    def _frozen(self, act: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        if x.dtype is not self.out_dtype:
            x = x.to(self.out_dtype)
        elif weight.requires_grad or not (act is None or _is_told_by_sign(act)):  # otherwise the kernels save no x
            x = spared(x, self.saved[0], weight, bias)
        y = normalize_planes(False, x, weight, bias, self.eps, {"act": act}, False, mean, variance)
        return with_spare_output(y, act, weight)


def _trains_alone(weight: Tensor | None, *inputs: Tensor) -> bool:
    is_trained = weight is not None and weight.requires_grad and torch.is_grad_enabled()
    return is_trained and not any(tensor.requires_grad for tensor in inputs)


def _is_told_by_sign(act: Any) -> bool:
    return type(act) in RECTIFIERS and getattr(act, "negative_slope", 1) > 0


def _as_row(tensor: Any, shape: tuple[int, ...]) -> Any:
    """A weight may carry axes of size 1, so that it broadcasts."""
    if tensor is None or tensor.shape == shape:
        return tensor
    if tensor.numel() != math.prod(shape):
        raise ArgumentError("its weight has another size than what it normalizes")
    return tensor.reshape(shape)


def _note(norm: nn.Module, x: Tensor, description: str) -> None:
    reason = why_off_kernels(x)
    journal.note(norm, reason is None, reason or description)


def call_formula(norm: nn.Module, formula: Formula, act: Any, x: Tensor, gate: Any, *tensors: Any) -> Tensor:
    y = only_where_faster(x, formula.normalize, act, x, gate, *tensors)
    if journals:
        _note(norm, x, journal.described(formula.method, act, gate is not None))
    return y


def second_moment(norm: nn.Module, x: Tensor, dims: tuple[int, ...], keepdim: bool, correction: Any) -> Tensor:
    """The variance of float32 values over those axes or, if `correction` is None, their mean square."""
    kept = [dim for dim in range(x.dim()) if dim not in dims]
    moved = x.permute(*kept, *dims)
    planes = moved.unsqueeze(0) if len(kept) == 1 else moved.flatten(1, len(kept) - 1)
    count, mean, variance = only_where_faster(x, plane_moments, planes)
    if correction is None:
        variance = torch.addcmul(variance, mean, mean)
    elif correction != 0:
        variance = variance * (count / (count - correction))
    if journals:
        _note(norm, x, journal.described("custom"))
    sizes = [1 if dim in dims else size for dim, size in enumerate(x.shape) if keepdim or dim not in dims]
    return variance.to(x.dtype).reshape(sizes)
