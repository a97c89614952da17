"""What is fused before and after any norm. See `spec/operands.py` for the formula."""

from typing import Any

import torch
from torch import Tensor

from normkit.reference.activation import activate
from normkit.reference.moments import widened
from normkit.spec.families import ROWWISE, Family
from normkit.spec.layout import in_layout, is_channels_last
from normkit.spec.operands import Operands
from normkit.spec.options import Rowwise
from normkit.spec.shapes import input_of, output_dtype, sum_dtype


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values` as `dtype` would hold them, but in their own dtype, so that their gradient is not rounded too."""
    if dtype.itemsize >= values.dtype.itemsize:
        return values
    return values + (values.detach().to(dtype) - values.detach()).nan_to_num(0.0)


def prologue(options: Rowwise, operands: Operands) -> tuple[Tensor, Tensor]:
    """What is normalized, and h."""
    x, branch_scale, residual = input_of(operands), operands.get("branch_scale"), operands.get("residual")
    dtype = sum_dtype(ROWWISE, options, operands)
    if branch_scale is None:
        source = h = x if residual is None else (x + residual).to(dtype)
    else:
        source = widened(x) * branch_scale
        source = source if residual is None else rounded(source + residual, dtype)
        h = source.to(dtype)
    gate = operands.get("gate")
    if gate is not None and options.gate_first:
        source = source * activate(widened(gate), options.gate_act)
    return source, h


def epilogue(family: Family, options: Any, operands: Operands, normalized: Tensor) -> Tensor:
    """y, from the normalized values with their weight and bias."""
    y = activated(options, operands, normalized).to(output_dtype(family, options, operands))
    return y if family.by_rows else in_layout(y, is_channels_last(input_of(operands)))


def raised_to(floor: Tensor | None, z: Tensor) -> Tensor:
    return z if floor is None else torch.maximum(z, floor)


def activated(options: Any, operands: Operands, normalized: Tensor) -> Tensor:
    """The values of y, in any dtype and layout. They are zero outside the mask."""
    scale, shift, skip, prelu, gate, mask = map(operands.get, ("scale", "shift", "skip", "prelu", "gate", "mask"))
    z = normalized
    if scale is not None:
        z = z * scale
    if shift is not None:
        z = z + shift
    z = raised_to(operands.get("floor"), z)
    if skip is not None:
        z = z + skip
    if mask is not None:
        z = torch.where(mask.unsqueeze(1), z, 0.0)  # every activation maps 0 to 0
    y = activate(z, options.act, options.negative_slope if prelu is None else prelu)
    if gate is not None and not options.gate_first:
        y = y * activate(widened(gate), options.gate_act)
    return y
