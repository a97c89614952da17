"""Showing a kernel's call to a torch function mode, which otherwise sees only torch's own functions."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from normkit.internals import function_modes


class Observer(TorchFunctionMode):
    only_looks = False  # every function gives what it would without this mode

    def launching(self, operands: Any) -> None:
        """Before a kernel takes pointers to them."""

    def attaching(self, attach: Callable[..., Any], call: tuple[Any, ...], *tensors: Tensor) -> Any:
        """Must return `attach(call, *tensors)`, which gives computed results their derivative."""
        return attach(call, *tensors)


def announce(operands: Any) -> None:
    for mode in function_modes():
        if isinstance(mode, Observer):
            mode.launching(operands)


def observed(attach: Callable[..., Any], call: tuple[Any, ...], *tensors: Any) -> Any:
    """`attach(call, *tensors)`, through each observer, from the inside out."""
    for mode in function_modes():
        if isinstance(mode, Observer):
            attach = functools.partial(mode.attaching, attach)
    return attach(call, *tensors)
