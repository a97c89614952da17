"""Following a norm through the sync converters of torch, timm and Lightning.

They build a new layer and give it the tensors and the children of the old one, by which it can be known.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from normkit.internals import BatchNormBase, never_compile

Heir = Callable[[Any, nn.Module], None]  # gets the old layer and the new one


def on_conversion(module: nn.Module, inherit: Heir) -> None:
    _followed().setdefault(module, set()).add(inherit)


@functools.cache
def _followed() -> "weakref.WeakKeyDictionary[nn.Module, set[Heir]]":
    modules: weakref.WeakKeyDictionary[nn.Module, set[Heir]] = weakref.WeakKeyDictionary()

    @never_compile  # Dynamo builds modules too
    def notice(new: nn.Module, name: str, part: Any) -> None:
        if part is not None and isinstance(new, BatchNormBase):
            for old, heirs in list(modules.items()):
                is_conversion = old is not new and (
                    isinstance(new, nn.SyncBatchNorm) or isinstance(old, nn.SyncBatchNorm)
                )
                if is_conversion and (old._buffers.get(name) is part or old._modules.get(name) is part):
                    for inherit in heirs:
                        inherit(old, new)

    nn.modules.module.register_module_buffer_registration_hook(notice)
    nn.modules.module.register_module_module_registration_hook(notice)
    return modules
