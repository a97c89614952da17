"""Building a model from `package.module:factory`."""

import functools
import importlib
import sys
from pathlib import Path

from torch import nn

from normkit.errors import ArgumentError


def build_model(reference: str) -> nn.Module:
    """The factory is a function or class that takes no arguments, or a model. The module may be a .py file."""
    module, _, name = reference.rpartition(":")
    if not module or not name:
        raise ArgumentError(f"expected package.module:factory, got {reference!r}")
    folder, module = (str(Path(module).parent), Path(module).stem) if module.endswith(".py") else ("", module)
    sys.path.insert(0, folder)
    imported = importlib.import_module(module)
    try:
        factory = functools.reduce(getattr, name.split("."), imported)
    except AttributeError as error:
        raise ArgumentError(f"{module} has no {name!r}") from error
    model = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"{reference} gives a {type(model).__name__}, not a torch.nn.Module")
    return model
