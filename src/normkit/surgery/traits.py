"""Adding behaviour to a module in place, by moving it to a subclass of its own class.

The module stays the same object, so whatever refers to it, and its hooks and parameters, need no care. The subclass
has the original's name, and pickles and copies as the original class plus its traits.
"""

import functools
from typing import Any

from torch import nn
from torch.nn.utils import parametrize


class Trait:
    """A mixin that goes in front of a module's class."""

    @staticmethod
    def members(base: Any) -> dict[str, Any]:
        """What the subclass needs that depends on the original class."""
        return {}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (original_class(self), traits_of(self)), self.__getstate__()


def _blank(base: type, traits: Any) -> Any:
    return object.__new__(_subclass(base, traits))


@functools.cache
def _subclass(base: type, traits: tuple[type[Trait], ...]) -> type:
    if not traits:
        return base
    members = {name: member for trait in traits for name, member in trait.members(base).items()}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (*traits, base), {**names, **members, "_derived_from": (base, traits)})


def original_class(module: Any) -> Any:
    kind = parametrize.type_before_parametrizations(module)
    return vars(kind).get("_derived_from", (kind,))[0]


def traits_of(module: Any) -> tuple[type[Trait], ...]:
    return getattr(type(module), "_derived_from", (None, ()))[1]


def original_forward(module: nn.Module) -> Any:
    return original_class(module).forward


def become(module: nn.Module, base: type, traits: Any = ()) -> None:
    kind = _subclass(base, tuple(sorted(set(traits), key=lambda trait: trait.__name__)))
    if parametrize.is_parametrized(module):  # torch keeps the properties in a subclass, which must stay outermost
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind


def add_trait(module: nn.Module, trait: type[Trait]) -> None:
    become(module, original_class(module), (*traits_of(module), trait))


def remove_trait(module: nn.Module, trait: type[Trait]) -> None:
    become(module, original_class(module), set(traits_of(module)) - {trait})
