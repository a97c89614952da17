"""Spectral Norm's power iteration, which a recomputed forward pass must replay and not advance."""

import torch
from torch import Tensor

from normkit.ops.library import define
from normkit.ops.replay import ReplayError, identity_of, recall, record
from normkit.ops.running import is_recomputing
from normkit.reference.moments import widened


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return widened(weight).movedim(dim, 0).reshape(weight.shape[dim], -1)


def _unit(vector: Tensor, fallback: Tensor) -> Tensor:
    """A zero or broken weight leaves the vector as it was, so that the iteration can go on once it is mended."""
    vector = vector / vector.abs().amax()  # so that no square overflows or vanishes
    length = torch.linalg.vector_norm(vector)
    return torch.where(length.isfinite(), vector / length, fallback)


def iterate(weight: Tensor, u: Tensor, v: Tensor, dim: int, steps: int) -> tuple[Tensor, Tensor]:
    """The singular vectors, `steps` further on."""
    matrix, left, right = as_matrix(weight.detach(), dim), widened(u), widened(v)
    right = _unit(right, torch.ones_like(right).cumsum(0).sin())  # torch's checkpoints can hold a dead vector
    with torch.autocast(weight.device.type if not weight.is_meta else "cpu", enabled=False):
        for _ in range(steps):
            left = _unit(matrix @ right, left)
            right = _unit(left @ matrix, right)
    return left.to(u.dtype), right.to(v.dtype)


def iterate_once(
    weight: Tensor, u: Tensor, v: Tensor, dim: int, steps: int, marker: Tensor | None, _release: str
) -> list[Tensor]:
    """The two vectors to use, then the two to store. They differ when this call is a repeat."""
    # A layer is known by its weight's memory. The vectors would not do: a compiled graph may work on copies. A weight
    # that an earlier parametrization derives is a new tensor at each call, so the marker stands in for it.
    layer = identity_of(weight if marker is None else marker)
    if is_recomputing():
        used, stored = recall(layer, "spectral norm"), (u, v)
        if used is None:
            raise ReplayError("spectral norm")
    else:
        used = stored = iterate(weight, u, v, dim, steps)
    record(layer, used)
    return [vector.clone() for vector in (*used, *stored)]


define(
    "power_iteration",
    "(Tensor weight, Tensor u, Tensor v, int dim, int steps, Tensor? marker, str release) -> Tensor[]",
    iterate_once,
    lambda weight, u, v, *_: [torch.empty_like(vector) for vector in (u, v, u, v)],
)
