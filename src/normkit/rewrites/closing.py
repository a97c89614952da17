"""Standing in for the methods that would use a rewritten norm as if it were still the old one. Pickles name these."""

import dataclasses
import gc
import inspect
from collections.abc import Iterable
from types import MethodType
from typing import Any

from torch import nn

from normkit.analysis.source.sources import function_of
from normkit.errors import ArgumentError
from normkit.rewrites.folded import Folded, as_unfolded


@dataclasses.dataclass(frozen=True, eq=False)
class ClosedMethod:
    """An attribute that hides a method, and so follows its module into copies."""

    name: str
    module: Any = None
    fuses: bool = False  # the method merges the norms into their layers itself

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if self.module is not None:
            norms = [each for each in self.module.modules() if isinstance(each, Folded)]
            if self.fuses or not norms:  # a library's own fusing has taken them away, and goes on without them
                with as_unfolded(norms, self.module):
                    member = inspect.getattr_static(type(self.module), self.name.rpartition(".")[2])
                    return member.__get__(self.module)(*args, **kwargs)
        raise ArgumentError(
            f"{self.name} cannot be called after normkit.fold, which merged a norm and a layer that it uses apart; to "
            "keep the method, leave that norm out with only="
        )

    @property
    def __name__(self) -> str:
        return self.name


def is_any_held(methods: Iterable[tuple[nn.Module, str]]) -> bool:
    """Whether anyone holds one of the bound methods, which closing would not reach."""
    bound = {(id(module), function_of(inspect.getattr_static(type(module), name))) for module, name in methods}
    holders = gc.get_referrers(*{function for _, function in bound})
    return any(type(each) is MethodType and (id(each.__self__), each.__func__) in bound for each in holders)


def close(module: nn.Module, name: str, fuses: bool = False) -> None:
    vars(module)[name] = ClosedMethod(f"{type(module).__name__}.{name}", module, fuses)


def forbid(module: nn.Module, name: str) -> None:
    """Whatever becomes of the norms."""
    vars(module)[name] = ClosedMethod(f"{type(module).__name__}.{name}")
