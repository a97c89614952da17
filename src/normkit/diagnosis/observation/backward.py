"""The backward pass of the observed step."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.state import tensors_in


def roots_of(output: Any, loss: Callable[[Any], Tensor] | None) -> list[Tensor]:
    """The scalars in the loss or the output or, without any, its first tensor."""
    result = output if loss is None else loss(output)
    if loss is not None and not tensors_in(result):
        raise ArgumentError(f"loss must return a tensor, got {type(result).__name__}")
    found = [tensor.values() if tensor.is_nested else tensor for tensor in tensors_in(result) if tensor.requires_grad]
    return [tensor for tensor in found if tensor.dim() == 0] or found[:1]


def readers_of_nodes(tensors: list[Tensor]) -> Counter[Any]:
    """For each node of the autograd graph, how many others read its result."""
    counts: Counter[Any] = Counter(tensor.grad_fn for tensor in tensors)
    pending = [node for node in counts if node is not None]
    while pending:
        for node, _ in pending.pop().next_functions:
            counts[node] += 1
            if node is not None and counts[node] == 1:
                pending.append(node)
    return counts


def run_backward(roots: list[Tensor], nodes: Collection[Any], on_gradient: Callable[[Tensor], None]) -> None:
    """Each leaf's gradient is shown to `on_gradient` and freed at once. Leaves keep the gradient that they had.

    A root that is no scalar gets a random direction, since a plain sum would vanish through a final norm.
    """

    def show_and_free(leaf: Tensor) -> None:
        on_gradient(leaf)
        leaf.grad = None

    generator = torch.Generator().manual_seed(0)
    directions = [
        (torch.randn(root.shape, generator=generator) / root.numel() ** 0.5 if root.dim() else torch.ones(())).to(root)
        for root in roots
    ]
    with contextlib.ExitStack() as undo:
        for leaf in [node.variable for node in nodes if hasattr(node, "variable")]:  # those of the loss among them
            undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
            undo.enter_context(leaf.register_post_accumulate_grad_hook(show_and_free))
        torch.autograd.backward(roots, directions)
