"""Giving a call that activation checkpointing repeats the state that it saw the first time.

A layer may run several times before backward, as a discriminator does, and checkpoints may be nested. So a result is
kept on every *region* that is open around the call, and goes when they do. A region is the state of one of torch's
non-reentrant checkpoints, or the context of an autograd function: a reentrant checkpoint, or a compiled graph.
"""

import traceback
import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.autograd.function import FunctionCtx

from normkit import fallback, internals


class ReplayError(RuntimeError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} runs during backward, but its first run cannot be found, so its gradient would be wrong. "
            "This kind of checkpointing, or this release of torch, is not supported: keep the layer outside checkpoints"
        )


def identity_of(tensor: Tensor) -> Hashable:
    """A caller is known by the memory of one of its tensors."""
    return tensor.untyped_storage(), tensor.storage_offset()


def _open_functions() -> list[FunctionCtx]:
    if not internals.is_inside_autograd_function():
        return []
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "forward"]
    firsts = [frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in frames if frame.f_code.co_argcount]
    return list(dict.fromkeys(first for first in firsts if isinstance(first, FunctionCtx)))


def may_be_replayed() -> bool:
    """Whether a region may be open, or this call may be a repeat."""
    return (
        fallback.why_off("replay") is not None
        or internals.saved_tensor_hooks() is not None
        or internals.is_inside_autograd_function()
        or internals.current_backward_pass() != -1
    )


def record(caller: Hashable, result: Any) -> None:
    """Call this in a repeat too, which may open regions of its own."""
    for region in () if fallback.why_off("replay") else (*internals.open_checkpoints(), *_open_functions()):
        if type(region) is not weakref.ref:
            vars(region).setdefault("normkit_results", {}).setdefault(caller, []).append(result)


def recall(caller: Hashable, what: str) -> Any:
    """The result of the caller's next call in the region that is being repeated, or None if it made no further one."""
    if fallback.why_off("replay"):
        raise ReplayError(what)
    repeated = (state() for state in internals.open_checkpoints() if type(state) is weakref.ref)
    attributes = getattr(next(repeated, None) or internals.current_autograd_node(), "__dict__", {})
    if "normkit_results" not in attributes:
        raise ReplayError(what)
    results = attributes["normkit_results"].get(caller, [])
    replays = attributes.setdefault("normkit_replays", {})  # each backward pass starts from the beginning
    return next(replays.setdefault((caller, internals.current_backward_pass()), iter(results)), None)
