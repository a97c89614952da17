"""Keeping torch's transformer encoder from computing a LayerNorm in place of another norm.

In eval without gradients, `nn.TransformerEncoderLayer` skips its norms' `forward` and reads their weight, bias and eps.
"""

import functools

from torch import nn

from normkit.internals import never_compile


class NotALayerNorm(nn.Module):
    """For a layer that has those fields, but computes something else."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        _watch_registrations()
        super().__init__(*args, **kwargs)


def leave_fast_path(layer: nn.Module) -> None:
    if isinstance(layer, nn.TransformerEncoderLayer):
        layer.activation_relu_or_gelu = 0


@functools.cache
def _watch_registrations() -> None:
    @never_compile  # Dynamo builds modules too
    def hook(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(child, NotALayerNorm):
            leave_fast_path(parent)

    nn.modules.module.register_module_module_registration_hook(hook)
