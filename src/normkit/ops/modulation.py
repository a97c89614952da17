"""Bringing `scale`, `shift` and their like, which broadcast by torch's rules, into the shapes that the kernels fuse."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normkit.reference.fusion import epilogue, prologue
from normkit.spec.families import Family
from normkit.spec.operands import Extent, Operands, Results
from normkit.spec.options import Options
from normkit.spec.shapes import input_of, output_dtype, sum_dtype


def aligned_shape(tensor: Tensor, x: Tensor) -> list[int] | None:
    """Its shape with the rank of x. None if it would make the result larger than x."""
    shape = [1] * (x.dim() - tensor.dim()) + list(tensor.shape)
    fits = len(shape) == x.dim() and all(own == 1 or own == size for own, size in zip(shape, x.shape, strict=True))
    return shape if fits else None


def is_per_plane(tensor: Tensor, x: Tensor) -> bool:
    """Whether it has at most one value for each sample and channel of (N, C, *) input."""
    shape = aligned_shape(tensor, x)
    return shape is not None and all(size == 1 for size in shape[2:])


def varies_by_sample(tensor: object, x: object) -> bool:
    return isinstance(tensor, Tensor) and isinstance(x, Tensor) and tensor.dim() == x.dim() > 0 and tensor.shape[0] != 1


def _fused_shape(family: Family, options: Any, x: Tensor, tensor: Tensor) -> list[int] | None:
    """A value for each feature, and for each set or each run of consecutive rows."""
    if not family.by_rows:
        sets = x.shape[0] if getattr(options, "per_sample", True) else 1
        is_fusable = is_per_plane(tensor, x) and (sets != 1 or not varies_by_sample(tensor, x))
        is_fusable = is_fusable and not getattr(options, "num_segments", 0)  # whose rows are no sets
        return [sets, x.shape[1], *[1] * (x.dim() - 2)] if is_fusable else None
    shape, outer = aligned_shape(tensor, x), x.dim() - len(options.normalized_shape)
    if shape is None:
        return None
    varying = max([axis + 1 for axis in range(outer) if shape[axis] != 1] or [0])
    return [*x.shape[:varying], *[1] * (outer - varying), *x.shape[outer:]]


def fitted(family: Family, options: Any, operands: Operands) -> tuple[Options, Operands] | None:
    """The same call with fusable shapes, or None if there are none."""
    x, expanded = input_of(operands), {}
    for name in family.modulations:
        tensor = operands.get(name)
        if tensor is not None:
            shape = _fused_shape(family, options, x, tensor)
            if shape is None:
                return None
            if tensor.dim() == 0 or shape != aligned_shape(tensor, x):
                expanded[name] = tensor.float().expand(shape)  # so that autograd sums the gradient before it rounds it
    if not expanded:
        return options, operands
    dtypes = {"out_dtype": output_dtype(family, options, operands)}
    if family.by_rows:
        dtypes["sum_dtype"] = sum_dtype(family, options, operands)
    return options._replace(**dtypes), {**operands, **expanded}


def unfused(family: Family, options: Any, operands: Operands, run: Callable[..., Results]) -> Results:
    """The norm alone through `run`, in float32, and the formula for the rest."""
    x, results, core = input_of(operands), {}, options._replace(act="identity", out_dtype=torch.float32)
    if family.by_rows:
        (x, results["h"]), core = prologue(options, operands), core._replace(sum_dtype=None)
    fused = (Extent.INPUT, Extent.BROADCAST)
    rest = {name: tensor for name, tensor in operands.items() if family.table[name].extent not in fused}
    normalized = run(family, core, {**rest, "x": x})["y"]
    return results | {"y": epilogue(family, options, operands, normalized)}
