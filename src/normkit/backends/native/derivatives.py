"""Mending the higher derivatives of torch's Layer and Batch Norm."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from normkit import internals
from normkit.backends.observer import observed
from normkit.backends.tensors import are_plain
from normkit.reference.formulas import formula_gradients
from normkit.reference.moments import widened
from normkit.spec.families import Family
from normkit.spec.options import Options


class _FormulaBeyondFirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Family, Options], y: Tensor, x: Tensor, weight: Any, bias: Any) -> Tensor:
        ctx.call, ctx.bias_shape = call, None if bias is None else bias.shape  # no gradient depends on its values
        ctx.save_for_backward(x, weight)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        if not is_grad_enabled():
            return None, dy, None, None, None
        (family, options), (x, weight) = ctx.call, ctx.saved_tensors
        bias = None if ctx.bias_shape is None else widened(x.new_zeros(ctx.bias_shape))
        operands = {"x": x, "weight": weight, "bias": bias}
        needs_grad = tuple(name for name, need in zip(operands, ctx.needs_input_grad[2:], strict=True) if need)
        found = formula_gradients(family, options, operands, needs_grad, dy.reshape(x.shape))
        return None, None, *[found.get(f"d{name}") for name in operands]


_attach_formula = internals.direct_apply(_FormulaBeyondFirstOrder)


def with_exact_derivatives(family: Family, options: Options, y: Tensor, x: Tensor, weight: Any, bias: Any) -> Tensor:
    """y from torch's Layer or Batch Norm, whose third derivatives are silently wrong.

    An ordinary backward goes through torch's operator. One that is itself differentiated goes round it, by the formula.
    Give it the very tensors that the operator took, so that no more memory is kept.
    """
    if not (y.requires_grad and are_plain({"x": x, "weight": weight, "bias": bias})):
        return y
    return observed(_attach_formula, (family, options), y, x, weight, bias)
