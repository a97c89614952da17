"""Running a family's kernels, directly or through its operator. Autograd sees neither."""

from typing import Any

import torch
from torch import Tensor

from normkit.backends.backend import Backend
from normkit.backends.formula import in_place_of_kernel
from normkit.backends.library import RELEASE
from normkit.errors import ArgumentError
from normkit.spec import checks, shapes
from normkit.spec.families import Family
from normkit.spec.operands import PLAIN_TYPES, Operands, Results
from normkit.spec.options import Options
from normkit.spec.shapes import NeedsGrad

WITH_STATISTICS: NeedsGrad = ("statistics",)


def _as_plain(tensor: Any) -> Any:
    return tensor if tensor is None or type(tensor) in PLAIN_TYPES else tensor.as_subclass(Tensor)


def launch(backend: Backend, family: Family, options: Options, operands: Operands, needs_grad: NeedsGrad) -> Results:
    """Forward or, if the operands hold `dy`, backward, for a caller that cannot select another backend any more."""
    launcher = (backend.backward if "dy" in operands else backend.forward)[family]
    operands = {name: _as_plain(tensor) for name, tensor in operands.items()}
    results = launcher(options, operands, needs_grad)
    if results is not None:
        return results
    checks.call(family, options, operands)
    if backend.why_unavailable() is not None:
        return in_place_of_kernel(family, options, operands, needs_grad)
    present = {name: tensor for name, tensor in operands.items() if tensor is not None}
    described = ", ".join(f"{name} {tuple(t.shape)} {t.dtype} on {t.device}" for name, t in present.items())
    raise ArgumentError(f"the {backend} kernels cannot read {described}; was a saved tensor replaced?")


def forward_operator(backend: str, family: Family, options: Options, operands: Operands) -> Results:
    tensors = [operands.get(row.name) for row in family.operator_inputs]
    found = getattr(torch.ops.normkit, family.name)(*tensors, backend, RELEASE, *options)
    return dict(zip([row.name for row in shapes.outputs(family, options, operands)], found, strict=True))


def backward_operator(
    backend: str, family: Family, options: Options, operands: Operands, needs_grad: NeedsGrad
) -> Results:
    tensors = [operands.get(row.name) for row in family.backward_inputs]
    operator = getattr(torch.ops.normkit, f"{family.name}_backward")
    found = operator(*tensors, ",".join(needs_grad), backend, RELEASE, *options)
    return dict(zip([family.gradients[name].name for name in needs_grad], found, strict=True))
