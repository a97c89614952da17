"""Showing a kernel's call to a torch function mode, which otherwise sees only torch's own functions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from normkit.internals import function_modes


class Observer(TorchFunctionMode):
    def attaching(self, attach: Callable[..., Any], call: tuple[Any, ...], *tensors: Tensor) -> Any:
        """Must return `attach(call, *tensors)`, which gives computed results their derivative."""
        raise NotImplementedError


def observed(attach: Callable[..., Any], call: tuple[Any, ...], *tensors: Any) -> Any:
    """`attach(call, *tensors)`, through the innermost observer if there is one."""
    for mode in reversed(function_modes()):
        if isinstance(mode, Observer):
            return mode.attaching(attach, call, *tensors)
    return attach(call, *tensors)
