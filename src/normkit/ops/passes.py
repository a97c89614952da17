"""The derivatives of the two passes around a pooling rule.

Between them the rule is ordinary torch, which autograd follows. Differentiated apart, each pass would write a gradient
of x, and a third pass would add the two. So the affine pass leaves its share *pending* with the moments' node, which
autograd reaches later, and that writes all of dx at once.
"""

from typing import Any

import torch
from torch import Tensor

from normkit import internals
from normkit.backends.tensors import are_plain, limit_of_kernels
from normkit.ops.autograd import Fused, gradients, saved_operands
from normkit.ops.launch import forward_operator, launch
from normkit.ops.rules import around_centre, through_moments
from normkit.ops.saving import Saving
from normkit.reference.formulas import formula_gradients
from normkit.spec.families import PLANE_AFFINE, PLANE_MOMENTS
from normkit.spec.operands import KERNEL_DTYPES, Operands, Results
from normkit.spec.options import Options
from normkit.spec.shapes import input_of


def suits_kernels(options: Options, operands: Operands, gradient: Tensor) -> bool:
    if torch.is_grad_enabled():
        return False
    is_usual = not internals.is_watched() and type(gradient) is Tensor and internals.has_storage(gradient)
    if is_usual and input_of(operands).dtype in KERNEL_DTYPES:
        return True
    return limit_of_kernels(PLANE_AFFINE, options, operands) is None


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Saving, Operands, Results], x: Tensor) -> Tensor:
        ctx.saving, operands, results = call
        ctx.moments, ctx.pending = results["statistics"].detach(), {}
        ctx.save_for_backward(x, operands.get("mask"), operands.get("segments"))
        ctx.set_materialize_grads(False)
        return results["statistics"]

    @staticmethod
    def backward(ctx: Any, dmoments: Tensor | None) -> Any:
        saving, pending = ctx.pending.pop(internals.current_backward_pass(), (ctx.saving, None))
        if dmoments is None:
            return None, pending and gradients(saving, pending, ("x",))["dx"]
        sets = dict(zip(("x", "mask", "segments"), ctx.saved_tensors, strict=True))
        mean, factor, offset = through_moments(ctx.moments, dmoments)
        operands = {**sets, "centre": mean, "scale": factor, "shift": offset}
        options = ctx.saving.options
        if not suits_kernels(options, operands, dmoments):
            dx = formula_gradients(PLANE_MOMENTS, options, sets, ("x",), dmoments)["dx"]
            return None, dx if pending is None else dx + gradients(saving, pending, ("x",))["dx"]
        if pending is not None:
            terms = around_centre(pending.get("centre"), mean, factor, offset)
            return None, gradients(saving, pending | terms, ("x",))["dx"]
        # dx is affine in x − mean, so the forward kernel computes it.
        if are_plain(operands):
            return None, launch(saving.backend, PLANE_AFFINE, options, operands, ())["y"]
        return None, forward_operator(saving.backend.name, PLANE_AFFINE, options, operands)["y"]


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Saving, Operands, Results], *_: Tensor) -> Tensor:
        node = getattr(call[1].get("moments"), "grad_fn", None)
        ctx.moments_node = node if hasattr(node, "pending") else None
        return Fused.forward(ctx, call)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        saving, operands, node = ctx.saving, saved_operands(ctx, ctx.saving, dy), ctx.moments_node
        needs_grad, backward_pass = (
            [name for name in saving.computed if name != "moments"],
            internals.current_backward_pass(),
        )
        can_wait = (
            node is not None and "x" in needs_grad and backward_pass not in node.pending and internals.will_run(node)
        )
        if can_wait and suits_kernels(saving.options, operands, dy):
            node.pending[backward_pass] = saving, operands
            needs_grad.remove("x")
        results = {**gradients(saving, operands, tuple(needs_grad)), "dy": dy}
        return None, *map(results.get, saving.sources)


attach_to_moments, attach_to_affine = internals.direct_apply(_Moments), internals.direct_apply(_Affine)
