"""The one cache of what was decided about calls: their backends, and the plans of the launchers in Python."""

from typing import Any

from normkit.spec.operands import Operands

_MOST_ENTRIES = 4096  # variable sequence lengths make new signatures without end

cache: dict[tuple[Any, ...], Any] = {}


def remember(key: tuple[Any, ...], value: Any) -> Any:
    if len(cache) >= _MOST_ENTRIES:
        cache.clear()
    cache[key] = value
    return value


def signature(operands: Operands, *rest: object) -> tuple[Any, ...]:
    """Everything about the operands but their values and addresses."""
    key = [*rest]
    for name, tensor in operands.items():
        if tensor is not None:
            key += name, type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
    return tuple(key)
