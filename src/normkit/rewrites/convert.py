"""Turning a norm into another layer in place, with the activation that it may hold."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from normkit.acceleration.interception import uninstall
from normkit.analysis.mixins import Mixin, add_mixin, become, mixins_of, original_class
from normkit.analysis.recognize import Found, Norm, instance_forward, output_dtype
from normkit.internals import ConvolutionBase
from normkit.layers.base import ChannelwiseLayer, is_unobserved
from normkit.registry import METHODS, Site
from normkit.rewrites import converters
from normkit.rewrites.folded import Folded
from normkit.rewrites.freeze import release_statistics
from normkit.spec.activations import identify

OFFLOADED = "it is offloaded; rewrite the model before offloading it"
STATISTICS = "running_mean", "running_var", "num_batches_tracked"

_PLAIN_MODULE = set(vars(nn.Module()))
# What a subclass would lose with its class, and what no look at its forward shows.
_OWN_BEHAVIOUR = "train", "normalize", "run", "__call__", "get_extra_state"


class WithTail(Mixin):
    """One of normkit's layers, followed by the children named in `tail_names`."""

    tail_names: tuple[str, ...]
    _modules: dict[str, Any]

    def forward(self, input: Tensor) -> Any:
        pieces = [self._modules[name] for name in self.tail_names]
        pieces = [piece for piece in pieces if type(piece) is not nn.Identity or not is_unobserved(piece)]
        if isinstance(self, ChannelwiseLayer) and pieces and identify(pieces[0]) and is_unobserved(pieces[0]):
            output = super().forward(input, act=pieces.pop(0))  # type: ignore[misc]
        else:
            output = super().forward(input)  # type: ignore[misc]
        for piece in pieces:
            output = piece(output)
        return output

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        _pass_on_tail(self)


def _pass_on_tail(module: Any) -> None:
    converters.on_conversion(module, _inherit_tail)


def _inherit_tail(old: Any, new: nn.Module) -> None:
    """The converters hand on the children, and would then never call them."""
    if isinstance(old, WithTail) and type(new).forward in (nn.SyncBatchNorm.forward, nn.BatchNorm2d.forward):
        vars(new)["tail_names"] = old.tail_names
        add_mixin(new, WithTail)
        _pass_on_tail(new)


class InWeightDtype(Mixin):
    """As T5's norm does, it returns the dtype of its weight if that is half precision."""

    weight: Tensor

    def run(self, input: Tensor, keywords: Any) -> Any:
        dtype = {"out_dtype": self.weight.dtype} if self.weight.itemsize == 2 else {}
        return super().run(input, dtype | keywords)  # type: ignore[misc]


def why_not_convertible(found: Found, offloaded: Collection[nn.Module] = ()) -> str | None:
    norm, module = found.norm, found.module
    if norm is None:
        return found.reason
    if module in offloaded:
        return OFFLOADED
    if instance_forward(module) is not None:
        return "its forward is wrapped on the instance, as by hooks that place it on a device"
    if norm.tail is None:
        return "its forward does more than normalize its whole input and apply activations"
    if parametrize.is_parametrized(module):
        return "it has parametrizations"
    for name in _OWN_BEHAVIOUR:
        if not getattr(original_class(module), name, nn.Module).__module__.startswith(("torch.nn.", "normkit.")):
            return f"it has its own {name}()"
    if norm.ignores_mode:
        return "it takes the batch's statistics in eval mode too"
    if norm.has_casts and output_dtype(module, torch.bfloat16, torch.float32) not in (torch.bfloat16, None):
        return "it returns float32 for half-precision input"
    own = [*module.parameters(recurse=False), *(module.buffers(recurse=False) if norm.is_fixed else ())]
    is_registered = {id(tensor) for tensor in (norm.weight, norm.bias) if tensor is not None} <= {*map(id, own)}
    if further := _further_tensors(module, norm):
        return f"it has tensors beyond a norm's own: {', '.join(further)}"
    return None if is_registered else "its weight or bias is no parameter, so other code may set it"


def _further_tensors(module: nn.Module, norm: Norm) -> list[str]:
    usual, names = {*map(id, (norm.weight, norm.bias, norm.running_mean, norm.running_var))}, {"num_batches_tracked"}
    if norm.is_ours and norm.method in METHODS:  # such as Switchable Norm's logits
        names.update(METHODS[norm.method].build(Site(2, groups=1)).state_dict())
    own = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
    return [name for name, tensor in own if id(tensor) not in usual and name not in names]


def _named_tail(module: nn.Module, norm: Norm) -> tuple[str, ...]:
    """An activation that the forward called as a function becomes a child."""
    names = []
    for index, piece in enumerate(norm.tail or ()):
        names.append(piece if isinstance(piece, str) else f"activation{index}")
        if not isinstance(piece, str):
            module.add_module(names[-1], piece.train(module.training))
    return tuple(names)


def convert(
    module: nn.Module,
    norm: Norm,
    template: nn.Module,
    kept: dict[str, Tensor | None],
    mixins: Iterable[type[Mixin]] = (),
) -> None:
    """Give the module the class, options and tensors of `template`, but for the tensors in `kept`."""
    uninstall(module)
    tail = _named_tail(module, norm)
    for table in ("_parameters", "_buffers"):
        vars(module)[table] = {name: kept.get(name, tensor) for name, tensor in vars(template)[table].items()}
        for name in vars(module)[table]:
            vars(module).pop(name, None)
    # The new class has its own of these.
    for name in ("forward", "has_bias", "dimensions", "takes_only_batches", "_shortcut"):
        vars(module).pop(name, None)
    vars(module).update({name: value for name, value in vars(template).items() if name not in _PLAIN_MODULE})
    mixins = [*mixins, *{InWeightDtype}.intersection(mixins_of(module))]
    if tail:
        vars(module)["tail_names"] = tail
        mixins.append(WithTail)
        _pass_on_tail(module)
    become(module, type(template), mixins)


def remove(module: nn.Module, norm: Norm) -> None:
    """Leave nothing of the norm but what followed it."""
    tail = _named_tail(module, norm)
    release_statistics(module)
    convert(module, Norm(norm.method), nn.Identity(), {})
    vars(module)["_modules"] = {name: module._modules[name] for name in tail}
    for name in ("skipped_updates", "frozen_parameters", "tail_names"):
        vars(module).pop(name, None)
    vars(module).update(num_features=norm.running_mean.numel(), eps=norm.eps, layers=[], lent_biases=[])  # type: ignore[union-attr]
    become(module, Folded)


def ensure_bias(layer: Any) -> None:
    """Give a linear or convolution layer a bias of zeros, if it has none."""
    if layer.bias is None:
        outputs = layer.out_channels if isinstance(layer, ConvolutionBase) else layer.weight.shape[0]
        layer.bias = nn.Parameter(next(layer.parameters()).new_zeros(outputs))
