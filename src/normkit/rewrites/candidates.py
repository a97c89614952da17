"""Which layers a norm could be merged into, going by the one path that the example took."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from normkit.analysis.recognize import Found, instance_forward
from normkit.registry import METHODS
from normkit.rewrites.baking import HOOKED_NORMS, computations
from normkit.rewrites.convert import OFFLOADED, why_not_convertible
from normkit.rewrites.dataflow import Dataflow, Feed, is_layer
from normkit.rewrites.merging import Merge, foldings_in

IN_TRAINING = "it is in training mode; call model.eval() first"

_FOLDABLE = [name for name, method in METHODS.items() if method.is_affine_in_eval]
# A layer that gets uncentred input loses digits. These are the means, in spreads, that it may get, by its itemsize.
_LARGEST_MEAN = {2: 4, 4: 100, 8: 1e6}


def _has_hooks(module: nn.Module) -> bool:
    before = [hook for hook in module._forward_pre_hooks.values() if not isinstance(hook, HOOKED_NORMS)]
    return bool(before or module._forward_hooks or module._backward_hooks or instance_forward(module))


def _skip_reason_in_norm(found: Found, offloaded: set[nn.Module]) -> str | None:
    norm, module = found.norm, found.module
    if norm is None:
        return found.reason
    is_untracked = norm.method == "instance" and not getattr(module, "track_running_stats", True)
    if norm.method not in _FOLDABLE or norm.running_mean is None or norm.ignores_mode or is_untracked:
        return "it takes its statistics from its input"
    if (skip_reason := why_not_convertible(found, offloaded)) is not None:
        return skip_reason
    if module.training and not norm.is_fixed:
        return IN_TRAINING
    variance: Any = norm.running_var
    if not (norm.running_mean.isfinite().all() and variance.isfinite().all()):
        return "its statistics are not finite; normkit.recalibrate mends them"
    if (variance < 0).any() or (variance.cpu().double() + norm.eps <= 0).any():
        return "its running variance is negative, or zero without an eps; normkit.recalibrate mends it"
    return "it has hooks" if _has_hooks(module) else None


class Candidates:
    def __init__(self, model: nn.Module, flow: Dataflow, offloaded: set[nn.Module]) -> None:
        self._flow, self._offloaded = flow, offloaded
        self._owners = Counter(p.data_ptr() for module in model.modules() for p in module.parameters(recurse=False))
        self._folded_before = {module for folding in foldings_in(model) for module in folding.originals}

    def merges_for(self, found: Found) -> list[Merge] | str:
        """Or the skip reason."""
        flow, norm = self._flow, found.module
        if (skip_reason := _skip_reason_in_norm(found, self._offloaded)) is not None:
            return skip_reason
        if not flow.feeds[norm]:
            return "the example did not run it"
        if norm in flow.read_elsewhere or norm in flow.given_more:
            return "other code uses its tensors, or passes it more than its input"
        backward = self._into_earlier(norm)
        if not isinstance(backward, str) or (forward := self._into_later(found)) is None:
            return backward
        return f"{backward}, and {forward}" if isinstance(forward, str) else forward

    def _into_earlier(self, norm: nn.Module) -> list[Merge] | str:
        feeds: list[Any] = self._flow.feeds[norm]
        if any(feed is None or not all(is_layer(output.module) for output in feed.outputs) for feed in feeds):
            return "its input does not come straight from a convolution or linear layer"
        layers = [output.module for output in feeds[0].outputs]
        if len(set(layers)) < len(layers) or any(
            [output.module for output in feed.outputs] != layers for feed in feeds
        ):
            return "several layers feed it"
        if not all(self._feeds_only(layer, norm) for layer in layers):
            return "the output of the layer before it is also used elsewhere"
        if not _are_alike(feeds):
            return "it normalizes another axis than the one that the layer before it computes"
        if any(feed.depends_on_sizes for feed in feeds):
            return "at other sizes, the reshape before it could put other units into its channels"
        places = feeds[0].places.split([output.units for output in feeds[0].outputs])
        faults = [f"the layer before it {fault}" for layer in layers if (fault := self._fault_of(layer, norm))]
        return faults[0] if faults else [Merge(norm, *pair, False) for pair in zip(layers, places, strict=True)]

    def _into_later(self, found: Found) -> list[Merge] | str | None:
        """None if it feeds no one layer."""
        norm, description = found.module, found.norm
        assert description is not None and description.running_mean is not None
        layer: Any = next(iter(self._flow.outputs[norm][0].readers), None) if self._flow.outputs[norm] else None
        tail = [getattr(norm, piece) if isinstance(piece, str) else piece for piece in description.tail or ()]
        if (
            layer is None
            or not is_layer(layer)
            or not self._feeds_only(norm, layer)
            or any(type(piece) is not nn.Identity for piece in tail)
        ):
            return None
        feeds: list[Any] = self._flow.feeds[layer]
        if any(feed is None or [output.module for output in feed.outputs] != [norm] for feed in feeds):
            return "the layer after it gets other input too"
        if not _are_alike(feeds) or any(feed.depends_on_sizes for feed in feeds):
            return "the layer after it does not take its channels as its inputs"
        if getattr(layer, "padding_mode", None) == "zeros" and any(layer._reversed_padding_repeated_twice):
            return "the layer after it pads with zeros"
        spread = (description.running_var.double() + description.eps).sqrt()  # type: ignore[union-attr]
        if (description.running_mean.abs() > _LARGEST_MEAN.get(layer.weight.itemsize, 0) * spread).any():
            return "the layer after it would lose digits to its large mean"
        fault = self._fault_of(layer, norm)
        return [Merge(norm, layer, feeds[0].places, True)] if fault is None else f"the layer after it {fault}"

    def _feeds_only(self, module: nn.Module, reader: nn.Module) -> bool:
        outputs = self._flow.outputs[module]
        return len(outputs) == self._flow.calls[module] and all(output.readers == [reader] for output in outputs)

    def _fault_of(self, layer: nn.Module, norm: nn.Module) -> str | None:
        if not self._offloaded.isdisjoint(layer.modules()):
            return OFFLOADED.removeprefix("it ")
        own = [p for p in layer.parameters() if all(p is not theirs for theirs in norm.parameters())]
        if layer in self._flow.read_elsewhere or any(self._owners[parameter.data_ptr()] > 1 for parameter in own):
            return "shares its weights"
        if layer in self._folded_before:
            return "has been folded before; fold all of its norms in one call"
        if layer.training and any(computations(layer)):
            return "computes its weight, and is in training mode; call model.eval() first"
        return "has hooks" if _has_hooks(layer) else None


def _are_alike(feeds: list[Feed]) -> bool:
    first = feeds[0].places
    return first is not None and all(feed.places is not None and torch.equal(feed.places, first) for feed in feeds)
