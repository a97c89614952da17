"""Hooks on the modules through which a training loop enters a model. Copies and pickles of it do not get them."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from normkit import internals

_KEYS = range(-(2**62), -1)  # torch's are positive, and save_memory has −1
_keys = itertools.count(-2, -1)


def new_key() -> int:
    """Dynamo guards the keys of hooks, so hooks that come and go should keep theirs."""
    return next(_keys)


def called_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Its children, and those of containers that have no forward."""
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            yield from called_parts(child)
        elif not isinstance(child, ScriptModule):
            yield child


class Entrances:
    """At first the model itself. A loop may call only its parts, as a LightningModule's `training_step` often does."""

    def __init__(self, before: Callable[..., None], after: Callable[..., None]) -> None:
        self.modules: list[nn.Module] = []
        self._key, self._hooks = new_key(), (before, after)

    def move_to(self, modules: list[nn.Module]) -> None:
        for module in self.modules:
            internals.remove_hooks_around(module, self._key)
            if not any(key in _KEYS for key in module._forward_pre_hooks):
                vars(module).pop("__getstate__", None)
        self.modules = list(dict.fromkeys(modules))
        for module in self.modules:
            internals.set_hooks_around(module, self._key, *self._hooks, with_kwargs=True)
            vars(module)["__getstate__"] = partial(_state_of, module)  # pickle and copy look it up on the instance


def _state_of(module: nn.Module) -> dict[str, Any]:
    state = internals.without_hooks(type(module).__getstate__(module), _KEYS)
    state.pop("__getstate__", None)
    return state
