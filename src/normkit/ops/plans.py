"""Checking and planning once for each signature, so that a repeated call costs one dictionary lookup."""

from typing import Any

from torch import Tensor, get_num_threads

from normkit.errors import ArgumentError
from normkit.ops.family import Family, Tensors

_MOST_ENTRIES = 4096  # variable sequence lengths make new signatures without end


def signature(family: Family, backend: str, options: Any, tensors: Tensors) -> tuple[Any, ...]:
    """Everything that the checks, the choice of backend and a plan depend on."""
    key = [family, backend, options, get_num_threads()]
    for tensor in tensors:
        if tensor is None:
            key.append(None)
        else:
            device = tensor.is_cpu or tensor.device  # making, hashing and comparing a device is slow
            key += type(tensor), tensor.shape, tensor.stride(), tensor.dtype, device, not tensor.data_ptr()
    return tuple(key)


class Cache(dict[tuple[Any, ...], Any]):
    def add(self, key: tuple[Any, ...], value: Any) -> Any:
        if len(self) >= _MOST_ENTRIES:
            self.clear()
        self[key] = value
        return value


_plans = Cache()


def plan_for(family: Family, backend: str, options: Any, tensors: Tensors) -> Any:
    key = signature(family, backend, options, tensors)
    plan = _plans.get(key)
    if plan is None:
        family.check(options, *tensors)
        require_memory(tensors)
        plan = _plans.add(key, family.plan(backend, options, *tensors))
    return plan


def require_memory(tensors: Tensors) -> None:
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor.numel() and not tensor.data_ptr():
            raise ArgumentError(f"a tensor of shape {tuple(tensor.shape)} has no memory: its storage was freed")
