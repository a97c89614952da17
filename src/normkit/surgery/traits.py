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

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (original_class(self), traits_of(self)), self.__getstate__()


class Retired:
    """A trait that only pickles of an older format name."""

    @staticmethod
    def migrate(module: nn.Module) -> None:
        """Give the unpickled module what has taken the trait's place."""


def _blank(base: type, traits: Any) -> Any:
    """Pickles name this function."""
    retired = [trait for trait in traits if issubclass(trait, Retired)]
    module: Any = object.__new__(_subclass(base, tuple(trait for trait in traits if trait not in retired)))

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        for trait in retired:
            trait.migrate(module)

    if retired:  # pickle looks this up on the instance, once the children are complete
        vars(module)["__setstate__"] = set_state
    return module


@functools.cache
def _subclass(base: type, traits: tuple[type[Trait], ...]) -> type:
    if not traits:
        return base
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (*traits, base), {**names, "_derived_from": (base, traits)})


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
