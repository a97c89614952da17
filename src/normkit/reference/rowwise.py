"""LayerNorm and RMSNorm: statistics over the trailing axes, with a weight for each element."""

from typing import NamedTuple

import torch
from torch import Tensor

from normkit.reference.moments import centre, inverse_root, widened


class Rowwise(NamedTuple):
    """The last three options reproduce the variants that model libraries define for themselves."""

    shape: tuple[int, ...]
    eps: float
    centred: bool
    unit_offset: bool = False  # multiply by 1 + weight
    round_to: torch.dtype | None = None  # round the normalized values to this before the weight
    out_dtype: torch.dtype | None = None  # None: that of the input


def normalize(
    options: Rowwise, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output, and the tensor that was normalized: `x + residual`."""
    if residual is not None:
        x = x + residual
    dims = list(range(-len(options.shape), 0))
    if options.centred:
        values, moments = centre(x, dims)
        scale = moments.inverse_spread(options.eps)
    else:
        values = widened(x)
        scale = inverse_root(values.square().mean(dims, keepdim=True), options.eps)
    return scale_and_shift(options, values * scale, weight, bias, x.dtype), x


def scale_and_shift(
    options: Rowwise, y: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if options.round_to is not None:
        y = widened(y.to(options.round_to))
    if weight is not None:
        y = y * (1 + widened(weight) if options.unit_offset else weight)
    if bias is not None:
        y = y + bias
    return y.to(options.out_dtype or dtype)
