"""Derivatives: the first from the kernels, all higher ones from the reference formula."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from normkit import internals
from normkit.internals import is_graph_retained, is_watched
from normkit.ops.backend import BACKWARD, are_plain, chosen, obstacle_to_kernels
from normkit.ops.formulas import formula_gradients
from normkit.ops.launch import backward_operator, launch
from normkit.ops.saving import Saving
from normkit.ops.witness import witnessed
from normkit.reference.activation import activate
from normkit.reference.moments import widened
from normkit.spec import checks
from normkit.spec.families import Family
from normkit.spec.operands import Operands, Results
from normkit.spec.options import Options
from normkit.spec.shapes import Wanted


def _through_sum(operands: dict[str, Any], wanted: Wanted, dh: Tensor) -> Results:
    """The gradients of what went into h."""
    branch_scale = operands.get("branch_scale")
    found = {"dresidual": dh, "dx": dh if branch_scale is None else dh * branch_scale}
    if "branch_scale" in wanted:
        wide = torch.promote_types(dh.dtype, torch.float32)
        found["dbranch_scale"] = (dh.to(wide) * operands["x"]).sum_to_size(operands["branch_scale"].shape)
    return found


def _by_formula(family: Family, options: Any, saved: Operands, wanted: Wanted) -> Results:
    """From what the kernels would have been given, which is less than forward had."""
    operands: dict[str, Any] = dict(saved)
    dy, dh, h, statistics = (operands.pop(name, None) for name in ("dy", "dh", "h", "statistics"))
    if getattr(options, "fixed", False):
        operands["mean"], operands["variance"] = statistics[1, 0], statistics[2, 0]
    if getattr(options, "x_is_output", False):
        with torch.enable_grad():
            y = operands["x"].view_as(operands["x"])
            activated = activate(y, options.act, options.negative_slope)
        (dy,) = torch.autograd.grad(activated, y, dy, create_graph=is_grad_enabled())
        options = options._replace(act="identity")
    # The value of an operand that was not kept does not matter.
    stand_ins = [name for name in ("x", "skip") if operands.get(name) is None or operands[name] is saved["dy"]]
    operands |= {name: torch.zeros(dy.shape, dtype=dy.dtype, device=dy.device) for name in stand_ins}
    if h is None:
        return formula_gradients(family, options, operands, wanted, dy)
    others = tuple(name for name in wanted if family.table[name].widens != "h")
    found = formula_gradients(family, options, operands | {"x": h, "branch_scale": None}, ("x", *others), dy)
    return found | _through_sum(operands, wanted, found["dx"] if dh is None else found["dx"] + dh)


def differentiate(backend: str, family: Family, options: Options, operands: Operands, wanted: Wanted) -> Results:
    """Backward, wherever the kernels cannot simply be called."""
    checks.call(family, options, operands)
    if is_grad_enabled() or obstacle_to_kernels(family, options, operands) is not None:
        return _by_formula(family, options, operands, wanted)
    return (launch if are_plain(operands) else backward_operator)(backend, family, options, operands, wanted)


def saved_operands(ctx: Any, saving: Saving, dy: Tensor | None, dh: Tensor | None = None) -> dict[str, Any]:
    operands = {"dy": dy, "dh": dh, "statistics": ctx.statistics}
    operands.update(zip(saving.saved_as, ctx.saved_tensors))  # noqa: B905 (`strict` costs 0.1 µs)
    if "x" not in operands:  # the kernels take the sizes from it
        operands["x"] = operands.get("h", dy)
    return operands


def gradients(saving: Saving, operands: Operands, wanted: Wanted) -> Results:
    family, backend, options, _, _, _, _ = saving
    if not wanted:
        return {}
    if not is_grad_enabled() and not is_watched():
        results = BACKWARD[backend][family](options, operands, wanted)
        if results is not None:
            return results
    return differentiate(backend, family, options, operands, wanted)


class Fused(torch.autograd.Function):
    """Attaches a derivative to results that the kernels have already computed. Its tensors are the wanted operands."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Saving, Operands, Results], *_: Tensor) -> Any:
        saving, operands, results = call
        ctx.saving = saving
        # The statistics bypass saved-tensor hooks, which may round what they store or change its dtype.
        ctx.statistics = results.get("statistics")
        ctx.to_save = tuple(map({**results, **operands}.get, saving.kept))  # all that `save_for_backward` does
        if "h" not in results:
            return results["y"]
        ctx.set_materialize_grads(False)
        return results["y"], results["h"]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dh: Tensor | None = None) -> Any:
        saving = ctx.saving
        operands = saved_operands(ctx, saving, dy, dh)
        if dy is not None:
            results = gradients(saving, operands, saving.computed)
            results["dy"] = dy
        else:
            results = {} if dh is None else _through_sum(operands, saving.computed, dh)
        if not is_dynamo_compiling() and not is_graph_retained():
            ctx.statistics = None
        return None, *map(results.get, saving.sources)


attach_derivative = internals.direct_apply(Fused)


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
        wanted = tuple(name for name, need in zip(operands, ctx.needs_input_grad[2:], strict=True) if need)
        found = formula_gradients(family, options, operands, wanted, dy.reshape(x.shape))
        return None, None, *[found.get(f"d{name}") for name in operands]


_attach_formula = internals.direct_apply(_FormulaBeyondFirstOrder)


def with_exact_derivatives(family: Family, options: Options, y: Tensor, x: Tensor, weight: Any, bias: Any) -> Tensor:
    """y from torch's Layer or Batch Norm, whose third derivatives are silently wrong.

    An ordinary backward goes through torch's operator. One that is itself differentiated goes round it, by the formula.
    Give it the very tensors that the operator took, so that no more memory is kept.
    """
    if not (y.requires_grad and chosen.mends_derivatives and are_plain({"x": x, "weight": weight, "bias": bias})):
        return y
    return witnessed(_attach_formula, (family, options), y, x, weight, bias)
