"""Remembering what was decided about a call, for the backends whose calls are made from Python."""

from typing import Any

from normkit.spec.operands import Operands

_MOST_ENTRIES = 4096  # variable sequence lengths make new signatures without end


def signature(operands: Operands, *rest: object) -> tuple[Any, ...]:
    """Everything about the operands but their values and addresses."""
    key = [*rest]
    for name, tensor in operands.items():
        if tensor is not None:
            key += name, type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
    return tuple(key)


class Cache(dict[tuple[Any, ...], Any]):
    def add(self, key: tuple[Any, ...], value: Any) -> Any:
        if len(self) >= _MOST_ENTRIES:
            self.clear()
        self[key] = value
        return value
