"""Letting torch.fx and torch.jit trace the public functions."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.fx import Proxy

from normkit.internals import tracing_state

Function = TypeVar("Function", bound=Callable[..., Any])


def quiet(function: Function) -> Function:
    """torch.jit.trace warns of every comparison of sizes, though no result depends on ours."""

    @functools.wraps(function)
    def silenced(*args: Any, **kwargs: Any) -> Any:
        if tracing_state() is None:
            return function(*args, **kwargs)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", torch.jit.TracerWarning)
            return function(*args, **kwargs)

    return cast(Function, silenced)


def traceable(function: Function) -> Function:
    silenced = quiet(function)

    @functools.wraps(function)
    def recorded(input: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(input, Proxy):  # checks and the choice of backend need real tensors, so the call is one node
            return input.tracer.create_proxy("call_function", recorded, (input, *args), kwargs)
        return (function if tracing_state() is None else silenced)(input, *args, **kwargs)

    return cast(Function, recorded)
