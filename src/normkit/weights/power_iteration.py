"""Spectral Norm's power iteration, which a recomputed forward pass must replay and not advance."""

import torch
from torch import Tensor

from normkit.backends.library import define
from normkit.internals import is_exported
from normkit.ops.replay import ReplayError, identity_of, recall, record
from normkit.recomputation import is_recomputing
from normkit.reference.moments import widened


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return widened(weight).movedim(dim, 0).reshape(weight.shape[dim], -1)


def without_autocast(weight: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if weight.is_meta else weight.device.type, enabled=False)


def _unit(vector: Tensor) -> Tensor:
    """NaN for a zero vector. No square overflows or vanishes: they are taken in float64, or else after scaling."""
    if vector.dtype != torch.float64 and vector.device.type in ("cpu", "cuda") and not is_exported():
        return vector / torch.linalg.vector_norm(vector, dtype=torch.float64)
    vector = vector / vector.abs().amax()
    return vector / torch.linalg.vector_norm(vector)


def iterate(weight: Tensor, u: Tensor, v: Tensor, dim: int, steps: int) -> tuple[Tensor, Tensor]:
    """The singular vectors, `steps` further on.

    A zero or broken weight leaves them as they were, so that the iteration can go on once it is mended.
    """
    matrix, start = as_matrix(weight.detach(), dim), widened(v)
    fresh = torch.arange(1, v.shape[0] + 1, dtype=start.dtype, device=v.device).sin()
    right = torch.where(torch.linalg.vector_norm(start) > 0, start, fresh)  # torch's checkpoints can hold a dead vector
    with without_autocast(weight):
        for _ in range(steps):
            left = _unit(torch.mv(matrix, right))
            right = _unit(torch.mv(matrix.t(), left))
    is_sound = torch.linalg.vector_norm(right) > 0
    return torch.where(is_sound, left.to(u.dtype), u), torch.where(is_sound, right.to(v.dtype), v)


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
    return [*used, *stored]


define(
    "power_iteration",
    "(Tensor weight, Tensor u, Tensor v, int dim, int steps, Tensor? marker, str release) -> Tensor[]",
    lambda *arguments: [vector.clone() for vector in iterate_once(*arguments)],  # results must not share memory
    lambda weight, u, v, *_: [torch.empty_like(vector) for vector in (u, v, u, v)],
)
