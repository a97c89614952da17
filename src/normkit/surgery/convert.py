"""Turning a norm into another layer in place, with the activation that it may hold."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from normkit.layers.base import ChannelwiseLayer, is_unobserved
from normkit.spec.activations import identify
from normkit.surgery.freeze import Frozen
from normkit.surgery.interception import uninstall
from normkit.surgery.recognize import Found, Norm
from normkit.surgery.traits import Trait, become, original_class

_PLAIN_MODULE = set(vars(nn.Module()))


class WithTail(Trait):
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


def obstacle_to_converting(found: Found) -> str | None:
    if found.norm is None:
        return found.reason
    if "forward" in vars(found.module):
        return "its forward was replaced on the instance"
    if found.norm.tail is None or found.norm.unit_offset or found.norm.factor != 1:
        return "its forward does more than normalize its input and apply an activation"
    if parametrize.is_parametrized(found.module):
        return "it has parametrizations"
    if original_class(found.module).train is not nn.Module.train:
        return "it has its own train()"
    norm, module = found.norm, found.module
    known = [norm.weight, norm.bias, norm.running_mean, norm.running_var, module._buffers.get("num_batches_tracked")]
    own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    if not original_class(module).__module__.startswith("normkit.") and not {*map(id, own)} <= {*map(id, known)}:
        return "it has tensors beyond a norm's own"
    return None


def _named_tail(module: nn.Module, norm: Norm) -> tuple[str, ...]:
    """An activation that the forward called as a function becomes a child."""
    names = []
    for index, piece in enumerate(norm.tail or ()):
        names.append(piece if isinstance(piece, str) else f"activation{index}")
        if not isinstance(piece, str):
            module.add_module(names[-1], piece.train(module.training))
    return tuple(names)


def convert(module: nn.Module, norm: Norm, template: nn.Module, kept: dict[str, Tensor | None]) -> None:
    """Give the module the class, options and tensors of `template`, but for the tensors in `kept`."""
    uninstall(module)
    tail = _named_tail(module, norm)
    for table in ("_parameters", "_buffers"):
        vars(module)[table] = {name: kept.get(name, tensor) for name, tensor in vars(template)[table].items()}
        for name in vars(module)[table]:
            vars(module).pop(name, None)
    vars(module).update({name: value for name, value in vars(template).items() if name not in _PLAIN_MODULE})
    for name in ("has_bias", "dimensions"):  # those of the old class, which the new one takes from its class
        if name not in vars(template):
            vars(module).pop(name, None)
    traits: list[type[Trait]] = [Frozen] if isinstance(module, Frozen) else []
    if tail:
        vars(module)["tail_names"] = tail
        traits.append(WithTail)
    become(module, type(template), traits)


def remove(module: nn.Module, norm: Norm) -> None:
    """Leave nothing of the norm but what followed it."""
    tail = _named_tail(module, norm)
    convert(module, Norm(norm.method), nn.Identity(), {})
    vars(module)["_modules"] = {name: module._modules[name] for name in tail}
    vars(module).pop("skipped_updates", None)
    become(module, nn.Sequential if tail else nn.Identity)


def ensure_bias(layer: Any) -> None:
    """Give a linear or convolution layer a bias of zeros, if it has none."""
    if layer.bias is None:
        outputs = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
        layer.bias = nn.Parameter(next(layer.parameters()).new_zeros(outputs))
