"""Derivatives: the first from the kernels, all higher ones from the reference formula."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _has_storage

from normkit.ops.backend import PLAIN_TYPES, has_own_dispatch, is_transformed, is_watched
from normkit.ops.family import Call, Needs, Outputs, Tensors
from normkit.ops.plans import plan_for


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
    ctx: Any, needs: Needs, dy: Tensor, statistics: Tensor, tensors: Tensors, dh: Tensor | None = None
) -> Tensors:
    """`dh`, a gradient that reached the input directly, is added to dx. Kernels take it as their last tensor."""
    family, backend, options, _, _ = call = ctx.call
    operands = tensors if dh is None else (*tensors[:-1], dh)
    if is_grad_enabled():
        pass
    elif not is_watched():
        # A batch of gradients has no storage.
        if type(dy) in PLAIN_TYPES and _has_storage(dy) and (dh is None or (type(dh) is Tensor and _has_storage(dh))):
            # Hooks, `.data =` and sharding can replace what was saved. If its memory is the same, so is the plan.
            is_same = dh is None and ctx.addresses == [
                None if tensor is None else tensor.data_ptr() for tensor in operands
            ]
            plan = ctx.plan if is_same else plan_for(family, backend, options, operands)
            return plan.backward(needs, dy, statistics.contiguous(), *operands)
    elif not is_transformed() and not has_own_dispatch(dy):
        operator = getattr(torch.ops.normkit, f"{family.name}_backward")
        found = iter(operator(dy, statistics, operands[0], list(operands[1:]), list(needs), backend, *options))
        return [next(found) if need else None for need in needs]
    dx, *others = formula_gradients(call, needs, dy, tensors)
    return dx if dh is None else dx + dh, *others  # type: ignore[operator]


def save(ctx: Any, call: Call, tensors: Tensors, outputs: Outputs) -> None:
    ctx.call = call
    if call.returns_sum:
        ctx.set_materialize_grads(False)
        tensors = outputs[-1], *tensors[1:3], None
    elif call.only_adds:
        tensors = *tensors[:3], None, *tensors[4:]
    ctx.save_for_backward(outputs[1], *tensors)


def gradients(ctx: Any, dy: Tensor | None, dh: Tensor | None) -> Tensors:
    """One for each tensor given to `save`."""
    call, needs, saved = ctx.call, ctx.needs_input_grad[1:], ctx.saved_tensors
    statistics, tensors = saved[0], saved[1:]
    if dy is None:
        return (dh, None, None, dh) if call.returns_sum else [None] * len(needs)
    if call.returns_sum:
        needs = needs[0] or needs[3], needs[1], needs[2], False
        dx, dweight, dbias, _ = _differentiate(ctx, needs, dy, statistics, tensors, dh if needs[0] else None)
        return dx, dweight, dbias, dx
    if call.only_adds:
        needs = *needs[:3], False, *needs[4:]
        found = _differentiate(ctx, needs, dy, statistics, tensors) if any(needs) else [None] * len(needs)
        return *found[:3], dy, *found[4:]
    return _differentiate(ctx, needs, dy, statistics, tensors)


class Fused(torch.autograd.Function):
    """A plan, called directly. `prepared` holds the call, the plan, and the arguments that follow the tensors."""

    @staticmethod
    def forward(ctx: Any, prepared: tuple[Call, Any, tuple[Any, ...]], *tensors: Tensor | None) -> Any:
        call, plan, extra = prepared
        outputs = plan.forward(True, *tensors, *extra)
        save(ctx, call, tensors, outputs)
        ctx.plan, ctx.addresses = plan, [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        return (outputs[0], outputs[-1]) if call.returns_sum else outputs[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dh: Tensor | None = None) -> Any:
        return None, *gradients(ctx, dy, dh)


# Function.apply spends microseconds preparing for torch.func, under which this function never runs.
apply_fused = super(torch.autograd.Function, Fused).apply
# Likewise the node looks up, on each call, which of `backward` and `vjp` is defined.
Fused._backward_cls.apply = Fused.backward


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
    def backward(ctx: Any, dy: Tensor) -> Any:
        needs = ctx.needs_input_grad[2:]
        if is_grad_enabled():
            return None, None, *formula_gradients(ctx.call, needs, dy, ctx.saved_tensors)
        return None, dy, *[None] * len(needs)
