"""Running a family's kernels, directly or through its operator. Autograd sees neither."""

from typing import Any

import torch
from torch import Tensor

from normkit import release
from normkit.errors import ArgumentError
from normkit.ops.backend import BACKWARD, FORWARD
from normkit.spec import checks, shapes
from normkit.spec.families import Family
from normkit.spec.operands import PLAIN_TYPES, Operands, Results
from normkit.spec.options import Options
from normkit.spec.shapes import Wanted

# torch.compile's disk cache knows an operator by its name and arguments alone, and would serve the derivative and the
# output shapes of another release. So this is an argument of each.
RELEASE = release.digest("spec", "reference", "ops", "weights")

WITH_STATISTICS: Wanted = ("statistics",)


def _as_plain(tensor: Any) -> Any:
    return tensor if tensor is None or type(tensor) in PLAIN_TYPES else tensor.as_subclass(Tensor)


def launch(backend: str, family: Family, options: Options, operands: Operands, wanted: Wanted) -> Results:
    """Forward or, if the operands hold `dy`, backward. A refusal becomes an error that names its cause."""
    launcher = (BACKWARD if "dy" in operands else FORWARD)[backend][family]
    results = launcher(options, {name: _as_plain(tensor) for name, tensor in operands.items()}, wanted)
    if results is not None:
        return results
    checks.call(family, options, operands)
    present = {name: tensor for name, tensor in operands.items() if tensor is not None}
    described = ", ".join(f"{name} {tuple(t.shape)} {t.dtype} on {t.device}" for name, t in present.items())
    raise ArgumentError(f"the {backend} kernels cannot read {described}; was a saved tensor replaced?")


def forward_operator(backend: str, family: Family, options: Options, operands: Operands) -> Results:
    tensors = [operands.get(row.name) for row in family.operator_inputs]
    found = getattr(torch.ops.normkit, family.name)(*tensors, backend, RELEASE, *options)
    return dict(zip([row.name for row in shapes.outputs(family, options, operands)], found, strict=True))


def backward_operator(backend: str, family: Family, options: Options, operands: Operands, wanted: Wanted) -> Results:
    tensors = [operands.get(row.name) for row in family.backward_inputs]
    operator = getattr(torch.ops.normkit, f"{family.name}_backward")
    found = operator(*tensors, ",".join(wanted), backend, RELEASE, *options)
    return dict(zip([family.gradients[name].name for name in wanted], found, strict=True))
