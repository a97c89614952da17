"""What stands in the place of a folded norm."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normkit.rewrites.guards import NORM_MARK

ROLES = "weight", "bias", "running_mean", "running_var"


class Folded(nn.Sequential):
    """Holds only what followed the norm, such as an activation, and so leaves nothing in a trace. Pickles name it.

    Asked for a norm's tensors, it gives those of the identity, so that fusing it a second time changes nothing.
    """

    __jit_ignored_attributes__ = ("layers", "lent_biases")
    num_features: int
    eps: float
    layers: Any  # those that it went into
    # The layers that had no bias before, with the norm's channel for each of their units.
    lent_biases: Any

    def __getattr__(self, name: str) -> Any:
        if name not in ROLES or "layers" not in vars(self):
            return super().__getattr__(name)
        value = {"weight": 1.0, "running_var": 1.0 - self.eps}.get(name, 0.0)
        return self.layers[0].weight.detach().new_full((self.num_features,), value)

    def mean_for_lent_biases(self) -> Tensor | None:
        """The running mean that would add what they add. None if there is none, as after some training."""
        mean = self.running_mean
        with torch.no_grad():
            lent = [
                (layer.bias.to(mean), channels.to(mean.device))
                for layer, channels in self.lent_biases
                if layer.bias is not None
            ]
            for bias, channels in lent:
                mean[channels] = -bias
            return mean if mean.is_meta or all(torch.equal(mean[channels], -bias) for bias, channels in lent) else None


@contextlib.contextmanager
def as_unfolded(norms: list[Folded], holder: nn.Module) -> Iterator[None]:
    """For a method that fuses norms itself. It may know that its layers have no bias, so that goes back to the norm."""
    taken = []
    for norm in norms:
        if (mean := norm.mean_for_lent_biases()) is not None:
            vars(norm)["running_mean"] = mean
            taken += [(layer, layer.bias, norm) for layer, _ in norm.lent_biases]
    marks = {module: vars(module).pop(NORM_MARK) for module in holder.modules() if NORM_MARK in vars(module)}
    for layer, _, _ in taken:
        layer.bias = None
    try:
        yield
    finally:
        remaining = set(holder.modules())
        for layer, bias, norm in taken:
            vars(norm).pop("running_mean", None)
            if norm in remaining and layer.bias is None:
                layer.bias = bias
        for module in remaining.intersection(marks):
            vars(module)[NORM_MARK] = marks[module]
