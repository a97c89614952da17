"""LayerNorm, RMSNorm and L2Norm: statistics over the trailing axes, with a weight for each element."""

import torch
from torch import Tensor

from normkit.reference.fusion import epilogue, prologue
from normkit.reference.moments import centre, inverse_root, widened
from normkit.spec.families import ROWWISE
from normkit.spec.operands import Operands, Results
from normkit.spec.options import Rowwise


def normalize(options: Rowwise, operands: Operands) -> Results:
    source, h = prologue(options, operands)
    rank = len(options.normalized_shape)
    if options.groups == 1:
        normalized = divided(options, source, list(range(-rank, 0)))
    else:
        normalized = divided(options, in_groups(options, source), [-1]).reshape(source.shape)
    weighted = with_parameters(options, normalized, operands.get("weight"), operands.get("bias"))
    return {"y": epilogue(ROWWISE, options, operands, weighted), "h": h}


def in_groups(options: Rowwise, x: Tensor) -> Tensor:
    """With (groups, values of a group) in place of the normalized axes."""
    return x.flatten(-len(options.normalized_shape)).unflatten(-1, (options.groups, -1))


def divided(options: Rowwise, x: Tensor, dims: list[int]) -> Tensor:
    if options.divisor == "std":
        centred, moments = centre(x, dims)
        return centred * moments.inverse_spread(options.eps)
    values = widened(x)
    if options.divisor == "rms":
        return values * inverse_root(values.square().mean(dims, keepdim=True), options.eps)
    squares = values.square().sum(dims, keepdim=True)
    if options.divisor == "length":
        return values * inverse_root(squares, options.eps)
    is_short = squares.sqrt() < options.eps  # the root's derivative at 0 must stay out of the result
    return values * torch.where(
        is_short, 1 / (options.eps or 1.0), inverse_root(torch.where(is_short, 1.0, squares), 0)
    )


def with_parameters(options: Rowwise, normalized: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = normalized if options.round_to is None else widened(normalized.to(options.round_to))
    if weight is not None:
        y = y * (1 + widened(weight) if options.unit_offset else weight)
    return y if bias is None else y + bias
