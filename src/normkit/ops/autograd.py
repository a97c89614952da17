"""Derivatives: the first from the kernels, all higher ones from the reference formula."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from normkit import internals
from normkit.backends.formula import backward_by_formula, through_sum
from normkit.backends.tensors import are_plain, limit_of_kernels
from normkit.internals import is_graph_retained, is_watched
from normkit.ops.launch import backward_operator, launch
from normkit.ops.saving import Saving
from normkit.spec import checks
from normkit.spec.operands import Operands, Results
from normkit.spec.shapes import NeedsGrad


def saved_operands(ctx: Any, saving: Saving, dy: Tensor | None) -> dict[str, Any]:
    operands = {**ctx.held, "dy": dy}
    operands.update(zip(saving.saved_as, ctx.saved_tensors))  # noqa: B905 (`strict` costs 0.1 µs)
    if "x" not in operands:  # the kernels take the sizes from it
        operands["x"] = operands.get("h", dy)
    if saving.copies_bias:
        bias, values = operands["bias"], operands.pop("bias_copy")
        operands["bias"] = values + (bias - bias.detach()) if is_grad_enabled() else values  # in its place in the graph
    return operands


def gradients(saving: Saving, operands: Operands, needs_grad: NeedsGrad) -> Results:
    """On the backend of the forward pass, wherever its kernels can serve."""
    family, backend, options = saving.family, saving.backend, saving.options
    if not needs_grad:
        return {}
    if not is_grad_enabled() and not is_watched():
        results = backend.backward[family](options, operands, needs_grad)
        if results is not None:
            return results
    checks.call(family, options, operands)
    if is_grad_enabled() or limit_of_kernels(family, options, operands) is not None:
        return backward_by_formula(family, options, operands, needs_grad)
    if are_plain(operands):
        return launch(backend, family, options, operands, needs_grad)
    return backward_operator(backend.name, family, options, operands, needs_grad)


class Fused(torch.autograd.Function):
    """Attaches a derivative to results that the kernels have already computed. Its tensors are those that need one."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Saving, Any, Results], *_: Tensor) -> Any:
        saving, operands, results = call
        ctx.saving = saving
        # The statistics bypass saved-tensor hooks, which may round what they store or change its dtype.
        held = ctx.held = {"statistics": results.get("statistics")}
        for name in saving.held:
            held[name] = operands[name]
        if saving.copies_bias:
            held["bias_copy"] = results["bias_copy"] if "bias_copy" in results else operands["bias"].clone()
        ctx.to_save = tuple(map({**results, **operands}.get, saving.kept))  # all that `save_for_backward` does
        if len(saving.returned) == 1:
            return results[saving.returned[0]]
        ctx.set_materialize_grads(False)
        return tuple(map(results.get, saving.returned))

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *others: Tensor | None) -> Any:
        saving = ctx.saving
        operands = saved_operands(ctx, saving, dy)
        if others:
            operands.update(zip(saving.incoming, others, strict=True))
        if dy is not None:
            results = gradients(saving, operands, saving.computed)
            results["dy"] = dy
        else:
            results = {} if operands["dh"] is None else through_sum(operands, saving.computed, operands["dh"])
        if not is_dynamo_compiling() and not is_graph_retained():
            ctx.held = {}
        return None, *map(results.get, saving.sources)


attach_derivative = internals.direct_apply(Fused)
