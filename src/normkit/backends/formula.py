"""The formulas as a backend, and in the place of a kernel whose results or saved tensors are already promised."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from normkit.backends.backend import Backend
from normkit.reference.activation import activate
from normkit.reference.formulas import FORMULAS, formula_gradients
from normkit.spec import shapes
from normkit.spec.families import PLANE_AFFINE, Family
from normkit.spec.operands import Operands, Results
from normkit.spec.shapes import NeedsGrad


class _Reference(Backend):
    def why_unsupported(self, family: Family, options: Any, operands: Operands) -> None:
        """The formulas say what each operand and option means."""


REFERENCE = _Reference("reference")


def in_place_of_kernel(family: Family, options: Any, operands: Any, needs_grad: NeedsGrad) -> Results:
    """What a launcher would give, in the same layouts. Its backend is off, so no kernel will read the statistics."""
    # Inside an operator, leaving inference mode is what lets autograd in again.
    with torch.inference_mode(False), torch.no_grad():
        if "dy" in operands:
            dtypes = shapes.gradients(family, operands, needs_grad)
            found = backward_by_formula(family, options, operands, needs_grad)
        else:
            dtypes, found = shapes.outputs(family, options, operands), FORMULAS[family.name](options, operands)
    results = shapes.allocate(family, options, operands, dtypes)
    for name, result in results.items():
        result.copy_(found[name].detach()) if name in found else result.fill_(torch.nan)
    if operands.get("mean") is not None:
        results["statistics"][1:] = torch.stack([operands["mean"], operands["variance"]]).unsqueeze(1)
    return results


def _through_moments(options: Any, operands: Any) -> Tensor:
    """The share of dx that reaches x through its moments, which is affine in x."""
    tables = {"scale": operands["dx_factor"], "shift": operands["dx_offset"]}
    tables |= {name: operands.get(name) for name in ("x", "mask", "segments", "centre")}
    return FORMULAS[PLANE_AFFINE.name](options._replace(act="identity", out_dtype=torch.float32), tables)["y"]


def through_sum(operands: dict[str, Any], needs_grad: NeedsGrad, dh: Tensor) -> Results:
    """The gradients of what went into h."""
    branch_scale = operands.get("branch_scale")
    found = {"dresidual": dh, "dx": dh if branch_scale is None else dh * branch_scale}
    if "branch_scale" in needs_grad:
        wide = torch.promote_types(dh.dtype, torch.float32)
        found["dbranch_scale"] = (dh.to(wide) * operands["x"]).sum_to_size(operands["branch_scale"].shape)
    return found


def backward_by_formula(family: Family, options: Any, saved: Operands, needs_grad: NeedsGrad) -> Results:
    """From what the kernels would have been given, which is less than forward had."""
    operands: dict[str, Any] = dict(saved)
    dy, dh, h = (operands.pop(name, None) for name in ("dy", "dh", "h"))
    if getattr(options, "fixed", False):
        _, operands["mean"], operands["variance"] = operands["statistics"][:, 0]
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
        found = formula_gradients(family, options, operands, needs_grad, dy)
        return found | {"dx": found["dx"] + _through_moments(options, operands)} if "dx_factor" in operands else found
    others = tuple(name for name in needs_grad if family.table[name].widens != "h")
    found = formula_gradients(family, options, operands | {"x": h, "branch_scale": None}, ("x", *others), dy)
    return found | through_sum(operands, needs_grad, found["dx"] if dh is None else found["dx"] + dh)
