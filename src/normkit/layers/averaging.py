"""Showing a batch method to the tools of weight averaging, which refresh the statistics of Batch Norms alone.

A subclass of torch's Batch Norm would do for them, but sync converters and Conv-BN fusers would then take the method
for plain Batch Norm too, and silently replace it. So only these tools are shown one.
"""

import sys
from types import FrameType
from typing import Any

from torch import nn

from normkit.internals import BatchNormBase

_TOOLS = "torch.optim.swa_utils", "callbacks.stochastic_weight_avg"  # the second is Lightning's, under either name


class AsBatchNorm(BatchNormBase):
    """It shares the layer's attributes, so whatever a tool sets here is set there."""

    __slots__ = ("layer",)
    layer: Any

    def __init__(self, layer: nn.Module) -> None:
        object.__setattr__(self, "__dict__", vars(layer))
        object.__setattr__(self, "layer", layer)

    def reset_running_stats(self) -> None:
        self.layer.reset_running_stats()


def is_walked_by_averaging() -> bool:
    """For a caller in `named_modules`: whether one of those tools has asked for the model's modules."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name in ("named_modules", "modules"):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").endswith(_TOOLS)
