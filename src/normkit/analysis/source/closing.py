"""The methods that a proof about paths may leave out, and keeping them from being called."""

import dataclasses
import functools
import gc
import inspect
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import NoReturn

from torch import nn

from normkit.analysis.source.sources import function_of
from normkit.errors import ArgumentError


@dataclasses.dataclass(frozen=True)
class ClosedMethod:
    """An attribute that hides a method, and so follows its module into copies. Pickles name this class."""

    name: str

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ArgumentError(
            f"{self.name} cannot be called after normkit.fold, which merged a norm and a layer that it uses apart; to "
            "keep the method, leave that norm out with only="
        )


def can_be_closed(module: nn.Module, name: str) -> bool:
    """Not a property, a method that is called on the class, nor one that Python or torch calls."""
    member = inspect.getattr_static(module, name)
    is_method = isinstance(member, (FunctionType, functools.partialmethod)) and name not in vars(module)
    return is_method and not name.startswith("__") and not hasattr(nn.Module, name)


def is_any_held(methods: Iterable[tuple[nn.Module, str]]) -> bool:
    """Whether anyone holds one of the bound methods, which closing would not reach."""
    bound = {(id(module), function_of(inspect.getattr_static(type(module), name))) for module, name in methods}
    holders = gc.get_referrers(*{function for _, function in bound})
    return any(type(each) is MethodType and (id(each.__self__), each.__func__) in bound for each in holders)


def is_closed(module: nn.Module, name: str) -> bool:
    return isinstance(vars(module).get(name), ClosedMethod)


def close(module: nn.Module, name: str) -> None:
    vars(module)[name] = ClosedMethod(f"{type(module).__name__}.{name}")
