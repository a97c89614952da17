"""The memory that a training step holds for backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def activation_bytes(model: nn.Module, forward: Callable[[], Any]) -> int:
    """The size of the distinct storages that `forward` saves for backward, without the model's own tensors."""
    saved: dict[int, Any] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    own = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    return sum(storage.nbytes() for address, storage in saved.items() if address not in own)
