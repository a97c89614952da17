"""Replacing a weight that is computed for each call, as by weight or spectral norm, with a plain parameter."""

import copy
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm as HookedSpectralNorm
from torch.nn.utils.spectral_norm import SpectralNormLoadStateDictPreHook
from torch.nn.utils.weight_norm import WeightNorm as HookedWeightNorm

from normkit.internals import WEIGHT_NORM_LOADER, parametrized_norms
from normkit.weights.parametrization import is_key_converter
from normkit.weights.spectral_norm import SpectralNorm
from normkit.weights.standardization import WeightStandardization
from normkit.weights.weight_norm import WeightNorm

HOOKED_NORMS = HookedWeightNorm, HookedSpectralNorm
_NORMS = *HOOKED_NORMS, *parametrized_norms(), WeightNorm, SpectralNorm, WeightStandardization


def computations(layer: Any) -> Iterator[tuple[str, Any]]:
    """The name of each computed tensor, with each hook or parametrization that has a part in it."""
    yield from ((hook.name, hook) for hook in layer._forward_pre_hooks.values() if isinstance(hook, HOOKED_NORMS))
    if parametrize.is_parametrized(layer):
        yield from ((name, step) for name, steps in layer.parametrizations.items() for step in steps)


def is_weight_norm(computation: Any) -> bool:
    """Or spectral norm, or weight standardization."""
    return isinstance(computation, _NORMS)


def current_value(layer: Any, name: str) -> Any:
    """Of a layer in eval mode. What a hook computed for the last call may be out of date."""
    for _, hook in computations(layer):
        if isinstance(hook, HOOKED_NORMS):
            hook(layer, ())
    return getattr(layer, name)


class Recipe(nn.Module):
    """How a layer's tensors were computed before `bake`, and from entries of which names. Pickles name this class."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.hooks = [hook for _, hook in computations(layer) if isinstance(hook, HOOKED_NORMS)]
        self.parametrizations = copy.deepcopy(getattr(layer, "parametrizations", nn.ModuleDict())).eval()
        self.parametrizations.to("meta")  # the values come with each call

    def baked(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """The entries of the plain layer, from those of the original."""
        state = {key: value.detach().cpu() for key, value in state.items()}
        for hook in self.hooks:
            parts = SimpleNamespace(**state)
            is_spectral = isinstance(hook, HookedSpectralNorm)
            state = {key: value for key, value in state.items() if not key.startswith(f"{hook.name}_")}
            state[hook.name] = hook.compute_weight(parts, *[False] * is_spectral)  # type: ignore[arg-type]
        for name, steps in self.parametrizations.items():
            prefix = f"parametrizations.{name}."
            own = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
            state[name] = torch.func.functional_call(steps, own)
        return state


def bake(layer: Any) -> None:
    """torch's own removal of a parametrization would break the layer's deep copies."""
    for name, hook in list(computations(layer)):
        if isinstance(hook, HOOKED_NORMS):
            is_spectral = isinstance(hook, HookedSpectralNorm)
            trains = getattr(layer, name + ("_orig" if is_spectral else "_v")).requires_grad
            (nn.utils.remove_spectral_norm if is_spectral else nn.utils.remove_weight_norm)(layer, name)
            getattr(layer, name).requires_grad_(trains)
    if parametrize.is_parametrized(layer):
        plain = {
            name: nn.Parameter(getattr(layer, name).detach().clone(), any(p.requires_grad for p in steps.parameters()))
            for name, steps in layer.parametrizations.items()
        }
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
        for name, parameter in plain.items():
            setattr(layer, name, parameter)
    # These would look for the old keys in each state dict, and one of torch's cannot be pickled.
    for key, wrapper in list(layer._load_state_dict_pre_hooks.items()):
        hook = wrapper.hook
        is_torchs = (
            isinstance(hook, SpectralNormLoadStateDictPreHook) or getattr(hook, "__name__", "") == WEIGHT_NORM_LOADER
        )
        if is_torchs or is_key_converter(hook):
            del layer._load_state_dict_pre_hooks[key]
