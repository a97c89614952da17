"""Spectral Norm's power iteration, which a recomputed forward pass must replay and not advance."""

import inspect
import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit.ops.library import define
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


class _Visit(NamedTuple):
    """A call inside a region that may be recomputed."""

    node: int  # the autograd nodes that can repeat this call have this sequence number or a later one
    region: object
    vectors: tuple[Tensor, Tensor]


def _identity(hook: Any) -> object:
    """Tells checkpointed regions apart by their hooks, without keeping a region's tensors alive."""
    return weakref.ref(hook) if inspect.isfunction(hook) else id(hook)


class _History:
    """A layer may run several times before backward, as a discriminator does, each time with other vectors."""

    def __init__(self, version: int) -> None:
        self.version = version
        self.visits: deque[_Visit] = deque(maxlen=1024)  # a bound for weights that never change
        self.replay: tuple[Any, deque[_Visit]] = None, deque()

    def record(self, vectors: tuple[Tensor, Tensor]) -> None:
        upcoming, hooks = torch.autograd._get_sequence_nr(), torch._C._autograd._top_saved_tensors_default_hooks(True)
        is_inside_function = not torch._C._is_fwd_grad_enabled()  # reentrant checkpointing, or a compiled graph
        node = upcoming - is_inside_function
        if hooks is not None or is_inside_function:
            self.visits.append(_Visit(node, node if hooks is None else _identity(hooks[0]), vectors))

    def recall(self) -> tuple[Tensor, Tensor] | None:
        """The vectors of the next call in the region that the running autograd node repeats."""
        running = torch._C._current_autograd_node()
        if running is None:
            return None
        repeat = torch._C._current_graph_task_id(), running._sequence_nr()
        if self.replay[0] != repeat or not self.replay[1]:
            earlier = [visit for visit in self.visits if visit.node <= repeat[1]]
            self.replay = (
                repeat,
                deque(visit for visit in self.visits if earlier and visit.region == earlier[-1].region),
            )
        return self.replay[1].popleft().vectors if self.replay[1] else None


# By the weight's storage and its offset there. The vectors would not do: a compiled graph may work on copies.
# A weight that an earlier parametrization derives is a new tensor at each call, so a marker stands in for it.
_histories: weakref.WeakKeyDictionary[Any, dict[Any, _History]] = weakref.WeakKeyDictionary()


def iterate_once(weight: Tensor, u: Tensor, v: Tensor, dim: int, steps: int, marker: Tensor | None) -> list[Tensor]:
    """The two vectors to use, then the two to store. They differ when this call is a repeat."""
    owner = weight if marker is None else marker
    histories, offset = _histories.setdefault(owner.untyped_storage(), {}), owner.storage_offset()
    history, version = histories.get(offset), 0 if weight.is_inference() else weight._version
    if is_recomputing():
        return [vector.clone() for vector in (*((history and history.recall()) or (u, v)), u, v)]
    if history is None or history.version != version:
        history = histories[offset] = _History(version)
    vectors = iterate(weight, u, v, dim, steps)
    history.record(vectors)
    return [vector.clone() for vector in vectors * 2]


define(
    "power_iteration",
    "(Tensor weight, Tensor u, Tensor v, int dim, int steps, Tensor? marker) -> Tensor[]",
    iterate_once,
    lambda weight, u, v, *_: [torch.empty_like(vector) for vector in (u, v, u, v)],
)
