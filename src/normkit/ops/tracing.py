"""torch.fx: a function is recorded as one node, since its checks and its choice of backend cannot be traced."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.fx import Proxy

Function = TypeVar("Function", bound=Callable[..., Any])


def traceable(function: Function) -> Function:
    @functools.wraps(function)
    def recorded(input: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(input, Proxy):
            return input.tracer.create_proxy("call_function", recorded, (input, *args), kwargs)
        return function(input, *args, **kwargs)

    return cast(Function, recorded)
