"""Adding behaviour to a module in place, by moving it to a subclass of its own class.

The module stays the same object, so whatever refers to it, and its hooks and parameters, need no care. The subclass
has the original's name, and pickles and copies as the original class plus its mixins.
"""

import functools
from typing import Any

from torch import nn
from torch.nn.utils import parametrize


class Mixin:
    """A mixin that goes in front of a module's class."""

    comes_last = False  # or else behind it, where it changes nothing but what `isinstance` says

    def __reduce_ex__(self, protocol: Any) -> Any:
        return blank, (original_class(self), mixins_of(self)), self.__getstate__()


def blank(base: type, mixins: Any) -> Any:
    """Pickles name this function."""
    return object.__new__(_subclass(base, tuple(mixins)))


@functools.cache
def _subclass(base: type, mixins: tuple[type[Mixin], ...]) -> type:
    if not mixins:
        return base
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    bases = *[m for m in mixins if not m.comes_last], base, *[m for m in mixins if m.comes_last]
    return type(base)(base.__name__, bases, {**names, "_derived_from": (base, mixins)})


def original_class(module: Any) -> Any:
    kind = parametrize.type_before_parametrizations(module)
    return vars(kind).get("_derived_from", (kind,))[0]


def mixins_of(module: Any) -> tuple[type[Mixin], ...]:
    return getattr(type(module), "_derived_from", (None, ()))[1]


def original_forward(module: nn.Module) -> Any:
    return original_class(module).forward


def become(module: nn.Module, base: type, mixins: Any = ()) -> None:
    kind = _subclass(base, tuple(sorted(set(mixins), key=lambda mixin: mixin.__name__)))
    if parametrize.is_parametrized(module):  # torch keeps the properties in a subclass, which must stay outermost
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind


def add_mixin(module: nn.Module, mixin: type[Mixin]) -> None:
    become(module, original_class(module), (*mixins_of(module), mixin))


def remove_mixin(module: nn.Module, mixin: type[Mixin]) -> None:
    become(module, original_class(module), set(mixins_of(module)) - {mixin})
