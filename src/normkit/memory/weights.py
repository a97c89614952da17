"""Casting weights in autocast's place, so that neither its cache nor autograd holds the half-precision copies."""

import functools
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from normkit.internals import version_of
from normkit.memory.layout import is_ordinary
from normkit.memory.values import Rebuilt, Recipe

# Autocast runs these in half precision on every device.
MULTIPLYING = frozenset((F.linear, F.conv1d, F.conv2d, F.conv3d, torch.addmm, torch.mm, torch.matmul, Tensor.matmul))

_SMALLEST = 2**12  # values in a weight whose copy is worth the trouble
_SAMPLED = 61  # values that are compared, to notice a change through `.data`

_awaiting_backward: "weakref.WeakSet[WeightCopy]" = weakref.WeakSet()


def _sample_of(weight: Tensor) -> Tensor | None:
    """Comparing it would make a GPU wait."""
    is_readable = weight.is_cpu and weight.is_contiguous()
    return weight.detach().view(-1)[:: weight.numel() // _SAMPLED].clone().view(torch.int32) if is_readable else None


class WeightCopy(Rebuilt):
    """Made again from the parameter itself, which FSDP has gathered again by the time that its layer needs it."""

    def __init__(self, weight: Tensor, copy: Tensor) -> None:
        super().__init__(Recipe(Tensor.to, []), [], copy)
        self.weight, self.version, self._sample = weight, version_of(weight), _sample_of(weight)
        _awaiting_backward.add(self)

    def fetch(self) -> Tensor:
        if self.pinned is not None:
            return self.pinned.load()
        sample = None if self._sample is None else _sample_of(self.weight)
        if version_of(self.weight) != self.version or not (sample is None or torch.equal(sample, self._sample)):  # type: ignore[arg-type]
            raise RuntimeError(
                f"a weight of shape {tuple(self.weight.shape)} has been modified by an inplace operation since the "
                "forward pass, and save_memory kept no half-precision copy of it; change it after backward, or with an "
                "optimizer's step"
            )
        return self.layout.arranged(self.weight.detach().to(self.layout.dtype))


@functools.cache
def watch_optimizers() -> None:
    """Under autocast a step between forward and backward is allowed, as in a GAN, so the copies are made before it."""

    def pin_copies(optimizer: Any, args: Any, kwargs: Any) -> None:
        if _awaiting_backward:
            stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            for copy in [copy for copy in _awaiting_backward if id(copy.weight) in stepped and copy.slots]:
                if version_of(copy.weight) == copy.version and copy.weight.untyped_storage().nbytes():
                    copy.pin()

    register_optimizer_step_pre_hook(pin_copies)


class Casts:
    """As in autocast's cache, all uses of a weight share one node, so that gradients add up in the same precision."""

    def __init__(self) -> None:
        self._shared: dict[tuple[int, torch.dtype], Tensor] = {}  # by the weight's id. They hold it, and no memory

    def copy_of(self, weight: Tensor) -> Tensor:
        key = id(weight), torch.get_autocast_dtype(weight.device.type)
        if key not in self._shared:
            return weight.to(key[1])
        self._shared[key].data = weight.detach().to(key[1])
        return self._shared[key]

    def after_use(self, weight: Tensor, copy: Tensor) -> None:
        if copy.grad_fn is not None and torch.is_autocast_cache_enabled():
            self._shared[id(weight), copy.dtype], copy.data = copy, copy.new_empty(0)


def would_be_cast(value: Any) -> bool:
    is_large = type(value) is nn.Parameter and value.dtype is torch.float32 and value.numel() >= _SMALLEST
    return is_large and not value.is_meta and torch.is_autocast_enabled(value.device.type) and is_ordinary(value)
