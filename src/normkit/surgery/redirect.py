"""Running a norm's own code, with only its calls of torch's norm functions sent to normkit.

This is exact for any code, and so serves whatever no plan does. It fuses nothing.
"""

import functools
import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normkit.spec.operands import PLAIN_TYPES
from normkit.surgery import journal
from normkit.surgery.sites import TORCH_FUNCTIONS, call_function, site_of

_signature = functools.cache(inspect.signature)


def arguments_of(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """All of them by name and in order, with the defaults."""
    bound = _signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def are_functions_patched() -> bool:
    """Under a mode, torch's function would call its own patch a second time."""
    return any(getattr(F, name) is not site.theirs for name, site in TORCH_FUNCTIONS.items())


def has_ordinary_memory(x: Any) -> bool:
    """As against the sharded, fake and quantized tensors that handle each operator themselves."""
    return isinstance(x, Tensor) and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


class Redirect(TorchFunctionMode):
    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.counted: Tensor | None = None  # the count of batches that the code has just raised
        self.is_inside_subclass = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        site, kwargs = site_of(function), kwargs or {}
        if site is None:
            if function is Tensor.add_ and args[1:] == (1,) and not kwargs and self._is_counter(args[0]):
                self.counted = args[0]
            return function(*args, **kwargs)
        x, *rest = arguments_of(function, args, kwargs).values()
        subclasses = [kind for kind in types if kind not in PLAIN_TYPES]
        if not has_ordinary_memory(x) or subclasses not in ([], [type(x)]):
            journal.note(self.norm, False, "its tensors are of a class that computes norms itself")
            return function(*args, **kwargs)
        if subclasses and not self.is_inside_subclass:
            return self._through_subclass(x, function, types, args, kwargs)

        counted, self.counted = self.counted, None
        batches = counted if site.method == "batch" and rest[0] is not None and rest[4] else None
        if batches is not None:  # counting is part of the update, and follows its rules
            batches.sub_(1)
        plain = x if type(x) is Tensor else x.as_subclass(Tensor)
        return call_function(self.norm, site.name, (plain, *rest), None, batches)

    def _is_counter(self, tensor: Tensor) -> bool:
        return any(tensor is module._buffers.get("num_batches_tracked") for module in self.norm.modules())

    def _through_subclass(self, x: Tensor, function: Any, *call: Any) -> Any:
        """The subclass sees the call that it would have seen. What it passes on to torch arrives here again."""
        journal.note(self.norm, False, "its tensors are of a class that computes norms itself")
        self.is_inside_subclass = True
        try:
            with self:
                return x.__torch_function__(function, *call)
        finally:
            self.is_inside_subclass = False
