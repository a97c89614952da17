"""What the parametrizations share: finding a weight's output units, and attaching to a module."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from normkit.errors import ArgumentError
from normkit.internals import TransposedConvolutionBase
from normkit.spec import checks


class Units(NamedTuple):
    """Views a weight as a matrix with one row for each output unit."""

    transposed_groups: int  # 0 unless the weight is a transposed convolution's: (in, out / groups, ...)

    @staticmethod
    def of(module: nn.Module, name: str = "weight") -> "Units":
        return Units(module.groups if isinstance(module, TransposedConvolutionBase) and name == "weight" else 0)

    def rows(self, weight: Tensor) -> Tensor:
        if self.transposed_groups:
            weight = weight.unflatten(0, (self.transposed_groups, -1)).transpose(1, 2).flatten(0, 1)
        return weight.reshape(weight.shape[0], -1)

    def weight(self, rows: Tensor, like: Tensor) -> Tensor:
        """The inverse of `rows`, in the dtype of `like`."""
        if self.transposed_groups:
            rows = rows.reshape(self.transposed_groups, like.shape[1], -1, *like.shape[2:]).transpose(1, 2)
        return rows.reshape(like.shape).to(like.dtype)

    def scaled(self, weight: Tensor, factors: Tensor) -> Tensor:
        """The weight with each unit multiplied by its factor."""
        return self.weight(self.rows(weight) * factors.reshape(-1, 1), weight)


def weight_of(module: nn.Module, name: str) -> Tensor:
    weight = getattr(module, name, None)
    if not isinstance(weight, Tensor):
        raise ArgumentError(f"{type(module).__name__} has no tensor named {name!r}")
    if nn.parameter.is_lazy(weight):
        raise ArgumentError(f"{name} of {type(module).__name__} is not initialized yet; run the module once first")
    checks.tensor(name, weight)
    return weight


Converter = Callable[[Any, dict[str, Any], str, str], None]


def attach(module: nn.Module, name: str, parametrization: nn.Module, convert: Converter) -> None:
    """Register the parametrization. `convert(parametrization, state, old key, new prefix)` rewrites foreign keys."""
    if parametrize.is_parametrized(module, name) and any(
        type(p) is type(parametrization) for p in _chain(module, name)
    ):
        raise ArgumentError(f"{name} of {type(module).__name__} already has {type(parametrization).__name__}")
    # `unsafe` skips a trial call, which would advance a power iteration.
    parametrize.register_parametrization(module, name, parametrization, unsafe=True)
    type(module).__deepcopy__ = _copy_with_own_class  # type: ignore[attr-defined]
    module.register_load_state_dict_pre_hook(functools.partial(_convert_keys, name, type(parametrization), convert))


def is_key_converter(hook: Any) -> bool:
    """Whether it is the hook that `attach` registers for loading."""
    return getattr(hook, "func", None) is _convert_keys


def _chain(module: Any, name: str) -> Any:
    return module.parametrizations[name]


def _convert_keys(
    name: str, kind: type, convert: Converter, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    if parametrize.is_parametrized(module, name) and type(first := _chain(module, name)[0]) is kind:
        convert(first, state, prefix + name, f"{prefix}parametrizations.{name}.")


def rename(state: dict[str, Any], names: dict[str, str]) -> None:
    """Rename the keys if all of them are there."""
    if all(old in state for old in names):
        for old, new in names.items():
            state[new] = state.pop(old)


def _copy_with_own_class(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """torch's copies share the class that holds the weight's property, so removing it from one breaks the others."""
    kind = type(module)
    replica: nn.Module = object.__new__(type(kind.__name__, kind.__bases__, dict(vars(kind))))
    memo[id(module)] = replica
    vars(replica).update(copy.deepcopy(vars(module), memo))
    return replica
