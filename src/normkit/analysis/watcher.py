"""Watching a model run: its modules through hooks, and torch's functions through a mode."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normkit.analysis.functions import TORCH_NORMS
from normkit.backends.observer import Observer
from normkit.internals import function_modes, has_say_in_functions


@dataclasses.dataclass
class NormCall:
    """One call of a norm, which has not run yet."""

    method: str  # its name in the registry
    arguments: dict[str, Any]  # under the names that torch's functions give them
    function: Any = None  # torch's, if that is what was called
    counter: Tensor | None = None  # of batches, which whatever runs the call must raise along with the statistics
    mask: Tensor | None = None  # of the positions that count
    fused: dict[str, Any] = dataclasses.field(default_factory=dict)  # the other keywords of one of normkit's layers
    run: "Callable[[NormCall], Tensor] | None" = None  # in place of the norm's own function
    finish: Callable[[Tensor], Tensor] | None = None  # gets the result of `run`

    @property
    def uses_input(self) -> bool:
        """Whether its statistics come from its input, and not from buffers."""
        return bool(self.arguments.get("training", self.arguments.get("use_input_stats", True)))

    def finished(self, y: Tensor) -> Tensor:
        return y if self.finish is None else self.finish(y)

    def by_torch(self) -> Tensor:
        y = self.function(*self.arguments.values())
        if self.counter is not None:  # only now, so that a refused batch is not counted
            self.counter.add_(1)
        return y


class Watcher(Observer):
    """Inside `with watcher`, it sees this thread's calls of torch's functions. Accelerated norms keep their kernels."""

    def __init__(self, counter: Tensor | None = None) -> None:
        """`counter` is the `num_batches_tracked` of the one layer that runs under it, if there is one."""
        super().__init__()
        self.counter, self.has_counted = counter, False

    def on_norm(self, call: NormCall) -> None:
        """Before each call of a norm function. It may change the call's arguments, or set `call.run`."""

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Gives the result of any function. For a norm's it comes after `on_norm`."""
        return function(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, norm = kwargs or {}, TORCH_NORMS.get(function)
        arguments = None if norm is None else norm.bind(args, kwargs)
        if norm is None or arguments is None:
            if function is Tensor.add_ and args[0] is self.counter and args[1:] == (1,) and not kwargs:
                self.has_counted = True
            return self.on_function(function, args, kwargs)
        if types and not torch.compiler.is_compiling() and any(map(has_say_in_functions, types)):
            return NotImplemented  # a subclass of Tensor goes first, and what it asks of torch comes back here

        call = NormCall(norm.method, arguments, function)
        if self.has_counted and norm.method == "batch" and call.uses_input and arguments["running_mean"] is not None:
            # Batch Norm's forward counts beforehand. As part of the update, the count is skipped or repeated with it.
            call.counter, self.has_counted = self.counter.sub_(1), False  # type: ignore[union-attr]
        self.on_norm(call)
        if call.run is None:
            call.function = lambda *bound: self.on_function(function, bound, {})
            return call.by_torch()
        for mode in () if torch.compiler.is_compiling() else reversed(function_modes()):
            if isinstance(mode, Watcher):  # torch's function will not reach it
                mode.on_norm(call)
        return call.finished(call.run(call))


@contextlib.contextmanager
def watching_modules(
    modules: Iterable[nn.Module], before: Callable[..., Any] | None = None, after: Callable[..., Any] | None = None
) -> Iterator[None]:
    """`before(module, args, kwargs)` and `after(module, args, output)` around each call, on any thread."""
    with contextlib.ExitStack() as hooks:
        for module in modules:
            if before is not None:
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            if after is not None:
                hooks.enter_context(module.register_forward_hook(after))
        yield
