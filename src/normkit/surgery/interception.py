"""Taking over the calls of one module, while its class and its `forward` stay as they are.

`nn.Module.__call__` finds the method that runs the hooks and the forward on the instance, so an attribute can stand in
for it. Tools that read the class or the forward then see nothing new, and neither does Dynamo, which takes that method
from the class. The attribute holds its module weakly, so that a deleted model is freed at once.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from normkit.backends.observer import Observer
from normkit.internals import (
    CALL,
    REPLICATE,
    count_function_modes,
    dynamo_callback,
    function_modes,
    has_hooks,
    never_compile_alone,
    only_sets_device,
    tracing_state,
)
from normkit.ops.shortcuts import Shortcut
from normkit.surgery.redirect import Redirect

_ATTRIBUTES = CALL, REPLICATE, "__reduce_ex__"


def _has_foreign_mode() -> bool:
    """Export and other tools watch torch's functions through a mode, and must see those of the original."""
    return not all(isinstance(mode, (Observer, Redirect)) or only_sets_device(mode) for mode in function_modes())


class Interceptor(Shortcut):
    """Runs `forward` in place of the module's own, unless something is recording the model, or there is a shortcut."""

    __slots__ = ("fuses_rectifiers", "owner")

    def __init__(self, module: nn.Module, fuses_rectifiers: bool = True) -> None:
        super().__init__()
        self.owner: Callable[[], Any] = weakref.ref(module)
        self.fuses_rectifiers = fuses_rectifiers  # while gradients are on

    def __reduce__(self) -> Any:
        return type(self), (self.owner(), self.fuses_rectifiers)

    @never_compile_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.owner()
        if is_dynamo_compiling() or dynamo_callback() is not None:
            return call_as_usual(module, args, kwargs)
        if (take := self.take) and (y := take(module, args, kwargs)) is not None:
            return y
        if tracing_state() is not None or (count_function_modes() and _has_foreign_mode()):
            return call_as_usual(module, args, kwargs)
        if "forward" in module.__dict__:
            return self.call_patched(module, args, kwargs)
        if not has_hooks(module):
            return self.forward(module, args, kwargs)
        # torch runs the hooks. It reads `forward` first, so the stand-in is needed for a moment only.
        module.__dict__["forward"] = _Bound(_forward_between_hooks, module)
        try:
            return call_as_usual(module, args, kwargs)
        finally:
            _withdraw(module)

    def forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def call_patched(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Someone has set `forward` on the instance, and that is what must run."""
        return call_as_usual(module, args, kwargs)


@never_compile_alone
def call_as_usual(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(type(module), CALL)(module, *args, **kwargs)


class _Bound:
    """A method that holds its module weakly, and follows it into a deep copy."""

    __slots__ = ("function", "owner")

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.function, self.owner = function, weakref.ref(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.owner(), *args, **kwargs)

    def __reduce__(self) -> Any:
        return _Bound, (self.function, self.owner())


def _withdraw(module: nn.Module) -> None:
    if type(module.__dict__.get("forward")) is _Bound:
        module.__dict__.pop("forward", None)


def _forward_between_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    _withdraw(module)
    interceptor = interceptor_of(module)
    if interceptor is None:
        return type(module).forward(module, *args, **kwargs)
    return interceptor.forward(module, args, kwargs)


def interceptor_of(module: nn.Module) -> Interceptor | None:
    found = module.__dict__.get(CALL)
    return found if isinstance(found, Interceptor) else None


def install(module: nn.Module, kind: type[Interceptor], fuses_rectifiers: bool = True) -> nn.Module:
    """Shallow copies and DataParallel's replicas share attributes, so each is made to get its own as well."""
    values = kind(module, fuses_rectifiers), _Bound(_replicate, module), _Bound(_reduce, module)
    vars(module).update(zip(_ATTRIBUTES, values, strict=True))
    return module


def uninstall(module: nn.Module) -> None:
    if interceptor_of(module) is not None:
        for name in _ATTRIBUTES:
            del vars(module)[name]


def _settings(module: nn.Module) -> tuple[type[Interceptor], bool]:
    interceptor = vars(module)[CALL]
    return type(interceptor), interceptor.fuses_rectifiers


def _replicate(module: nn.Module) -> nn.Module:
    return install(getattr(type(module), REPLICATE)(module), *_settings(module))


def _reduce(module: nn.Module, protocol: Any) -> Any:
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    make, arguments, *rest = reduced
    if rest and isinstance(rest[0], dict):
        rest[0] = {name: value for name, value in rest[0].items() if name not in _ATTRIBUTES}
    return rebuild, (make, arguments, *_settings(module)), *rest


def rebuild(make: Callable[..., nn.Module], arguments: Any, kind: type[Interceptor], fuses_rectifiers: bool) -> Any:
    """Pickles name this function."""
    return install(make(*arguments), kind, fuses_rectifiers)
