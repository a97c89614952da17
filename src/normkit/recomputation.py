"""Whether a forward pass is a repeat, as activation checkpointing makes them, or may be repeated later."""

import inspect
import sys
from types import FrameType

from torch import Tensor
from torch.autograd.function import FunctionCtx

from normkit import internals
from normkit.internals import current_backward_pass, saved_tensor_hooks
from normkit.private import constant_when_compiled


def is_recomputing() -> bool:
    """A forward pass during backward is a repeat, unless a hook on a gradient runs it."""
    return current_backward_pass() != -1 and not _takes_gradients(_called_by_autograd())


def _called_by_autograd() -> FrameType:
    """The innermost function that autograd's engine has called. On a device's thread, nothing lies beneath it."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_back.f_globals.get("__name__") != "torch.autograd.graph":
        frame = frame.f_back
    return frame


def _takes_gradients(frame: FrameType) -> bool:
    """As against an autograd function, which also takes its context, and the hook that unpacks a saved tensor."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [*map(values.get, names), *(values.get(rest, ()) if rest else ())]
    return any(map(_are_gradients, arguments)) and not any(isinstance(value, FunctionCtx) for value in arguments)


def _are_gradients(value: object) -> bool:
    present = [item for item in value if item is not None] if isinstance(value, (tuple, list)) else [value]
    return bool(present) and all(isinstance(item, Tensor) for item in present)


is_in_play: bool  # whether a checkpoint may lie around the compiled call


def __getattr__(name: str) -> bool:
    """As an attribute of a module, Dynamo guards it: the question is asked again at each call of a compiled graph.

    A non-reentrant checkpoint needs the same graph both times, and shows the first time by its saved-tensor hooks.
    """
    if name != "is_in_play":
        raise AttributeError(name)
    return current_backward_pass() != -1 or saved_tensor_hooks() is not None


is_inside_graph = constant_when_compiled(internals.is_tracing_a_region)
