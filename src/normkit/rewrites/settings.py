"""The attributes that a proof about paths may take as fixed, and keeping them so."""

import ast
import copy
import functools
import inspect
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from normkit.analysis.dependencies import names_in_methods
from normkit.analysis.mixins import Mixin, add_mixin, original_class, original_forward
from normkit.analysis.source.sources import definitions_of, flags_of
from normkit.analysis.source.values import is_setting
from normkit.errors import ArgumentError

_FIELDS = *nn.BatchNorm2d.__constants__, "weight", "bias", "running_mean", "running_var", "num_batches_tracked"
_TORCHS_NAMES = {*dir(nn.BatchNorm2d), *_FIELDS, *vars(nn.Module())}


def _words_in(*nodes: ast.AST) -> set[str]:
    parts = [part for node in nodes for part in ast.walk(node)]
    return {getattr(part, "id", None) or getattr(part, "attr", "self") for part in parts} - {"self"}


@functools.lru_cache(maxsize=256)
def _options_that_build(kind: type) -> set[str]:
    """The attributes on which, or on whose source, a constructor branches or loops, and those that a branch sets."""
    constructors = [each for base in kind.__mro__ if isinstance(each := vars(base).get("__init__"), FunctionType)]
    nodes = [node for each in constructors for tree in definitions_of(inspect.unwrap(each)) for node in ast.walk(tree)]
    branches = [node for node in nodes if isinstance(node, (ast.If, ast.IfExp))]
    loops = [node for node in nodes if isinstance(node, (ast.For, ast.comprehension))]
    deciding = _words_in(*[node.test for node in branches], *[node.iter for node in loops])
    in_branches = {node for branch in branches for node in ast.walk(branch)}
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    derived = [node for node in assignments if node in in_branches or _words_in(node.value) & deciding]
    return deciding | _words_in(*[target for node in derived for target in node.targets])


def is_structural(module: nn.Module, name: str, stored: set[str]) -> bool:
    """Whether the attribute tells how the module was built, as against a switch that its user may flip.

    `stored` holds the names of the attributes that the model sets as it runs.
    """
    if name.endswith("="):  # a flag of its forward
        return True
    value = vars(module)[name]
    kind: type = type(module)
    if isinstance(value, (list, tuple, set, dict)):  # such as the places at which features are taken
        return True
    return name not in stored and (value is None or value in module._modules or name in _options_that_build(kind))


def switches_of(norm: nn.Module) -> list[str]:
    """The attributes by which a foreign Batch Norm's forward may do something else than it does now."""
    if original_forward(norm).__module__.startswith("normkit."):
        return []
    names = names_in_methods(original_class(norm)) - _TORCHS_NAMES
    values = {name: inspect.getattr_static(norm, name, 0.0) for name in sorted(names)}
    steady = float, Tensor, property, staticmethod, classmethod
    return [name for name, value in values.items() if not (callable(value) or isinstance(value, steady))]


def can_be_pinned(module: nn.Module, name: str) -> bool:
    return name in vars(module) and is_setting(vars(module)[name])


class Pinned(Mixin):
    """Refuses a change to the attributes in `pinned_settings`, which holds copies of them, or to the flags there."""

    pinned_settings: dict[str, Any]

    def _require_pinned(self, name: str, value: Any) -> None:
        if value != self.pinned_settings[name]:
            raise ArgumentError(
                f"a norm was folded on the path that {type(self).__name__}.{name.rstrip('=')} = "
                f"{self.pinned_settings[name]!r} chooses; to change it, do so before normkit.fold"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("pinned_settings", ()):
            self._require_pinned(name, value)
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for name in self.pinned_settings:  # a list or a dict can change in place
            if name.endswith("="):
                given = inspect.signature(self.forward).bind(*args, **kwargs).arguments  # type: ignore[attr-defined]
                self._require_pinned(name, given.get(name[:-1], self.pinned_settings[name]))
            else:
                self._require_pinned(name, getattr(self, name))
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


def pin(module: nn.Module, name: str) -> None:
    add_mixin(module, Pinned)
    value = flags_of(type(module).forward)[name[:-1]] if name.endswith("=") else copy.deepcopy(vars(module)[name])
    vars(module)["pinned_settings"] = vars(module).get("pinned_settings", {}) | {name: value}
