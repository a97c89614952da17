"""Giving a call that activation checkpointing repeats the result that it had the first time.

A layer may run several times before backward, as a discriminator does, and checkpoints may be nested. So a result is
kept on every *region* that is open around the call, and goes when they do. A region is the state of one of torch's
non-reentrant checkpoints, or the context of an autograd function: a reentrant checkpoint, or a compiled graph.
"""

import inspect
import traceback
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch._C import _autograd
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import _CheckpointFrame


def _checkpoints() -> list[Any]:
    """From the inside out: each open checkpoint's state, or a weak reference to it if it is being repeated."""
    hooks = []
    while (pair := _autograd._top_saved_tensors_default_hooks(True)) is not None:  # only the top can be read
        hooks.append(pair)
        _autograd._pop_saved_tensors_default_hooks()
    for pair in reversed(hooks):
        _autograd._push_saved_tensors_default_hooks(*pair)
    functions = [inspect.unwrap(pack) for pack, _ in hooks if inspect.isfunction(pack)]
    held = [value for function in functions for value in inspect.getclosurevars(function).nonlocals.values()]
    return [value for value in held if isinstance(value() if type(value) is weakref.ref else value, _CheckpointFrame)]


def _open_functions() -> list[FunctionCtx]:
    if torch._C._is_fwd_grad_enabled():  # it is off inside any autograd function
        return []
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "forward"]
    firsts = [frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in frames if frame.f_code.co_argcount]
    return list(dict.fromkeys(first for first in firsts if isinstance(first, FunctionCtx)))


def record(caller: Hashable, result: Any) -> None:
    """Call this in a repeat too, which may open regions of its own."""
    for region in (*_checkpoints(), *_open_functions()):
        if type(region) is not weakref.ref:
            vars(region).setdefault("normkit_results", {}).setdefault(caller, []).append(result)


def recall(caller: Hashable) -> Any:
    """The result of the caller's next call in the region that is being repeated, or None if there was none."""
    repeated = (state() for state in _checkpoints() if type(state) is weakref.ref)
    attributes = getattr(next(repeated, None) or torch._C._current_autograd_node(), "__dict__", {})
    results = attributes.get("normkit_results", {}).get(caller, [])
    replays = attributes.setdefault("normkit_replays", {})  # each backward pass starts from the beginning
    return next(replays.setdefault((caller, torch._C._current_graph_task_id()), iter(results)), None)
