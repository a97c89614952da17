"""Taking over the calls of one module, while its class and its `forward` stay as they are.

`nn.Module.__call__` finds the method that runs the hooks and the forward on the instance, so an attribute can stand in
for it. Tools that read the class or the forward then see nothing new, and neither does Dynamo, which takes that method
from the class. The attribute holds its module weakly, so that a deleted model is freed at once.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from normkit import fallback
from normkit.acceleration.outcomes import Outcome
from normkit.acceleration.torch_calls import is_left_to_torch
from normkit.backends.observer import Observer
from normkit.internals import (
    CALL,
    count_function_modes,
    dynamo_callback,
    function_modes,
    has_hooks,
    is_module_call,
    never_compile_alone,
    only_sets_device,
    tracing_state,
)
from normkit.ops.shortcuts import Shortcut


def _has_foreign_mode() -> bool:
    """Export and other tools watch torch's functions through a mode, and must see those of the original."""
    return not all(isinstance(mode, Observer) or only_sets_device(mode) for mode in function_modes())


class Interceptor(Shortcut):
    """Runs `forward` in place of the module's own, unless something is recording the model, or there is a shortcut.

    Pickles name its subclasses.
    """

    __slots__ = ("fuses_rectifiers", "outcomes", "owner")

    def __init__(self, module: nn.Module | None, fuses_rectifiers: bool = True) -> None:
        super().__init__()
        self.owner: Callable[[], Any] = type(None) if module is None else weakref.ref(module)
        self.fuses_rectifiers = fuses_rectifiers  # while gradients are on
        self.outcomes: list[tuple[nn.Module, Outcome]] | None = (
            None  # of each call, while `accelerate` runs the example
        )

    def __reduce__(self) -> Any:
        return type(self), (self.owner(), self.fuses_rectifiers)

    @never_compile_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.owner()
        if is_dynamo_compiling():
            return call_as_usual(module, args, kwargs)
        # A shallow copy, a replica or any module that was given these attributes calls this too, and gets its own.
        caller = sys._getframe(1)
        if is_module_call(caller.f_code) and (called := caller.f_locals["self"]) is not module:
            return interceptor_of(install(called, type(self), self.fuses_rectifiers))(*args, **kwargs)
        if dynamo_callback() is not None:
            return call_as_usual(module, args, kwargs)
        if (take := self.take) and (y := take(module, args, kwargs)) is not None:
            return y
        is_recorded = tracing_state() is not None or (count_function_modes() and _has_foreign_mode())
        if is_recorded or (args and self.outcomes is None and is_left_to_torch(module, args[0])):
            return call_as_usual(module, args, kwargs)
        if fallback.why_off("accelerate"):  # a pickle may have come from another release of torch
            return call_as_usual(module, args, kwargs)
        if "forward" in module.__dict__:
            return self.call_patched(module, args, kwargs)
        if not has_hooks(module):
            return self.forward(module, args, kwargs)
        # torch runs the hooks. It reads `forward` first, so the stand-in is needed for a moment only.
        module.__dict__.setdefault("forward", _BetweenHooks(module))
        try:
            return call_as_usual(module, args, kwargs)
        finally:
            _withdraw(module)

    def forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def note(self, norm: nn.Module, is_on_kernels: bool, detail: str) -> None:
        if self.outcomes is not None:
            self.outcomes.append((norm, Outcome(is_on_kernels, detail)))

    def call_patched(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Someone has set `forward` on the instance, and that is what must run."""
        return call_as_usual(module, args, kwargs)


@never_compile_alone
def call_as_usual(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(type(module), CALL)(module, *args, **kwargs)


def call_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(module).forward(module, *args, **kwargs)


class _BetweenHooks:
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        _withdraw(self.module)
        interceptor = interceptor_of(self.module)
        return (call_forward if interceptor is None else interceptor.forward)(self.module, args, kwargs)


def _withdraw(module: nn.Module) -> None:
    if type(module.__dict__.get("forward")) is _BetweenHooks:
        module.__dict__.pop("forward", None)


def interceptor_of(module: nn.Module) -> Any:
    found = module.__dict__.get(CALL)
    return found if isinstance(found, Interceptor) else None


def install(module: nn.Module, kind: type[Interceptor], fuses_rectifiers: bool = True) -> nn.Module:
    vars(module)[CALL] = kind(module, fuses_rectifiers)
    return module


def uninstall(module: nn.Module) -> None:
    if interceptor_of(module) is not None:
        del vars(module)[CALL]
