"""The formula of each family, and its gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normkit.reference import across, channelwise, rowwise
from normkit.spec import families
from normkit.spec.families import Family
from normkit.spec.operands import Operands, Results
from normkit.spec.options import Options
from normkit.spec.shapes import NeedsGrad

FORMULAS: dict[str, Callable[[Any, Operands], Results]] = {
    families.ROWWISE.name: rowwise.normalize,
    families.CHANNEL_NORM.name: across.channel_norm,
    families.CUMULATIVE.name: across.cumulative,
    families.CHANNELWISE.name: channelwise.normalize,
    families.PLANE_MOMENTS.name: channelwise.plane_moments,
    families.PLANE_AFFINE.name: channelwise.plane_affine,
    families.RECORDED.name: channelwise.recorded,
    families.LOCAL_RESPONSE.name: across.local_response,
}


def formula_gradients(
    family: Family, options: Options, operands: Operands, needs_grad: NeedsGrad, dy: Tensor
) -> Results:
    """From `dy`, the gradient of the family's first result. They are differentiable if gradients are on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each gets an alias of its own, or a skip that x was computed from would also be credited with x's share.
        aliases = {name: _alias(operands[name]) for name in needs_grad}
        y = FORMULAS[family.name](options, {**operands, **aliases})[family.outputs[0].name]
    found = torch.autograd.grad(
        y, list(aliases.values()), dy.to(y.dtype), create_graph=create_graph, materialize_grads=True
    )
    return {family.gradients[name].name: gradient for name, gradient in zip(needs_grad, found, strict=True)}


def _alias(tensor: Any) -> Tensor:
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
