"""Letting torch.fx and torch.jit trace the public functions."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._C import _get_tracing_state
from torch.fx import Proxy

Function = TypeVar("Function", bound=Callable[..., Any])


def traceable(function: Function) -> Function:
    @functools.wraps(function)
    def recorded(input: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(input, Proxy):  # checks and the choice of backend need real tensors, so the call is one node
            return input.tracer.create_proxy("call_function", recorded, (input, *args), kwargs)
        if _get_tracing_state() is None:
            return function(input, *args, **kwargs)
        with warnings.catch_warnings():  # of every comparison of sizes, though no result depends on ours
            warnings.simplefilter("ignore", torch.jit.TracerWarning)
            return function(input, *args, **kwargs)

    return cast(Function, recorded)
