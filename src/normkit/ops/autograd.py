"""Derivatives: the first from the kernels, all higher ones from the reference formula."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _has_storage  # type: ignore[attr-defined]

from normkit.ops.backend import PLAIN_TYPES, has_own_dispatch, is_transformed, is_watched
from normkit.ops.family import Family, Needs, Outputs, Tensors
from normkit.ops.plans import plan_for


class Call(NamedTuple):
    family: Family
    backend: str
    options: Any


def formula_gradients(call: Call, needs: Needs, dy: Tensor, tensors: Tensors) -> list[Tensor | None]:
    create_graph = is_grad_enabled()
    with torch.enable_grad():
        # Each gets an alias of its own, or a skip that x was computed from would also be credited with x's share.
        aliases = [tensor.view_as(tensor) if need else tensor for tensor, need in zip(tensors, needs, strict=True)]
        y = call.family.reference(call.options, *aliases)[0]
    wanted = [alias for alias, need in zip(aliases, needs, strict=True) if need]
    found = iter(torch.autograd.grad(y, wanted, dy.to(y.dtype), create_graph=create_graph, allow_unused=True))
    return [next(found) if need else None for need in needs]


def _differentiate(
    call: Call, statistics: Tensor, needs: Needs, dy: Tensor, tensors: Tensors, dh: Tensor | None = None
) -> Tensors:
    """`dh`, a gradient that reached the input directly, is added to dx. Kernels take it as their last tensor."""
    family, backend, options = call
    if not any(needs):
        return [None] * len(needs)
    operands = tensors if dh is None else (*tensors[:-1], dh)
    if not is_grad_enabled():
        if not is_watched() and _is_plain(dy) and (dh is None or _is_plain(dh)):
            plan = plan_for(family, backend, options, operands)
            return plan.backward(needs, dy, statistics.contiguous(), *operands)  # type: ignore[no-any-return]
        if is_watched() and not is_transformed() and not has_own_dispatch(dy):
            operator = getattr(torch.ops.normkit, f"{family.name}_backward")
            found = iter(operator(dy, statistics, operands[0], list(operands[1:]), list(needs), backend, *options))
            return [next(found) if need else None for need in needs]
    dx, *others = formula_gradients(call, needs, dy, tensors)
    return dx if dh is None else dx + dh, *others  # type: ignore[operator]


def _is_plain(gradient: Tensor) -> bool:
    return type(gradient) in PLAIN_TYPES and _has_storage(gradient)  # a batch of gradients has no storage


def save(ctx: Any, call: Call, tensors: Tensors, outputs: Outputs) -> None:
    ctx.call = call
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(outputs[1], *call.family.keep(call.options, tensors, outputs))


def gradients(ctx: Any, needs: Needs, dy: Tensor | None, dh: Tensor | None) -> Tensors:
    if dy is None and dh is None:
        return [None] * len(needs)
    statistics, *kept = ctx.saved_tensors
    call = ctx.call
    return call.family.gradients(functools.partial(_differentiate, call, statistics), needs, kept, dy, dh)  # type: ignore[no-any-return]


class Fused(torch.autograd.Function):
    """A plan, called directly. `prepared` holds the call, the plan, and the arguments that follow the tensors."""

    @staticmethod
    def forward(ctx: Any, prepared: tuple[Call, Any, tuple[Any, ...]], *tensors: Tensor | None) -> Any:
        call, plan, extra = prepared
        outputs = plan.forward(True, *tensors, *extra)
        save(ctx, call, tensors, outputs)
        return (outputs[0], outputs[-1]) if call.family.returns_sum(tensors) else outputs[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dh: Tensor | None = None) -> Any:  # type: ignore[override]
        return None, *gradients(ctx, ctx.needs_input_grad[1:], dy, dh)


# Function.apply spends microseconds preparing for torch.func, under which this function never runs.
apply_fused = super(torch.autograd.Function, Fused).apply  # type: ignore[misc]


class FormulaBeyondFirstOrder(torch.autograd.Function):
    """Passes on the output of torch's own operator, whose third derivatives are silently wrong.

    An ordinary backward goes through that operator. One that is itself differentiated goes round it.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, y: Tensor, *tensors: Tensor | None) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(*tensors)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:  # type: ignore[override]
        needs = ctx.needs_input_grad[2:]
        if is_grad_enabled():
            return None, None, *formula_gradients(ctx.call, needs, dy, ctx.saved_tensors)
        return None, dy, *[None] * len(needs)
