"""Making a model record its own forward passes.

Hooks, unlike a replaced `forward`, follow a module into its copies, pickles and replicas, and hide no signature.
"""

import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from normkit import internals
from normkit.errors import ArgumentError
from normkit.memory import recorder

_KEY = -1


# Pickled models know these three by name.
@internals.never_compile_alone
def start_recording(module: nn.Module, args: Any) -> None:
    if not is_dynamo_compiling():
        recorder.start(module, sys._getframe(1))


@internals.never_compile_alone
def stop_recording(module: nn.Module, args: Any, output: Any) -> None:
    if not is_dynamo_compiling():
        recorder.stop(module)


def refuse_scripting() -> NoReturn:
    raise ArgumentError(
        "a model that saves memory cannot be scripted; script normkit.to_torch(model), or restore it first"
    )


def _entrances(module: nn.Module, is_root: bool) -> Iterator[nn.Module]:
    """The model, and the blocks directly in it, which methods such as an autoencoder's `encode` call themselves."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
    is_block = any(next(child.parameters(), None) is not None for child in module.children())
    # A hook would keep torch's encoder layer off its fast path for inference.
    if has_forward and (is_root or (is_block and not isinstance(module, nn.TransformerEncoderLayer))):
        yield module
    if not has_forward or (is_root and not isinstance(module, nn.Sequential)):
        for child in module.children():
            yield from _entrances(child, is_root=False)


def add_hooks(model: nn.Module) -> None:
    for module in _entrances(model, is_root=True):
        internals.set_hooks_around(module, _KEY, start_recording, stop_recording)
        vars(module).setdefault("__prepare_scriptable__", refuse_scripting)


def remove_hooks(model: nn.Module) -> bool:
    """Tells whether there were any."""
    hooked = [module for module in model.modules() if internals.remove_hooks_around(module, _KEY)]
    for module in hooked:
        if vars(module).get("__prepare_scriptable__") is refuse_scripting:
            del vars(module)["__prepare_scriptable__"]
        recorder.stop(module)  # an interrupted call may have left its recorder behind
    return bool(hooked)
