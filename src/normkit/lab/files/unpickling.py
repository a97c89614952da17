"""Opening what `torch.save` wrote, without running code from it.

torch's restricted loader refuses a whole file for one object that it does not know, such as a version, a NumPy score or
a framework's settings. Here it is given an inert stand-in for each, so none is imported, built or called.
"""

import contextlib
import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from normkit.errors import ArgumentError

# torch cannot list the classes in a file of its format from before 1.6, so the usual ones are named.
_USUAL_CLASSES = (
    "argparse.Namespace",
    "builtins.dict",
    "builtins.float",
    "builtins.int",
    "builtins.list",
    "collections.defaultdict",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"pathlib.{local}{system}Path" for local in ("", "_local.") for system in ("Posix", "Windows")),
    "torch.torch_version.TorchVersion",
)


class StandIn(list[Any]):
    """Takes the place of an object, and keeps what it was saved with. Its class has the name of that object's."""

    arguments: tuple[Any, ...] = ()
    state: Any = None
    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Table:
    """Takes the place of a subclass of dict, since torch stores items in none but the standard ones."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _Sequence:
    """Likewise for a deque or a subclass of list, in torch 2.11."""

    def __new__(cls, *arguments: Any) -> Any:
        return []


@contextlib.contextmanager
def _only_torchs_globals() -> Iterator[None]:
    """Importing a library, such as PyG, may declare classes safe that torch then cannot fill."""
    declared = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals([each for each in declared if _package_of(each) == "torch"])
    try:
        yield
    finally:
        torch.serialization.add_safe_globals(declared)


def _package_of(declared: Any) -> str:
    return str(getattr(declared[0] if isinstance(declared, tuple) else declared, "__module__", "")).partition(".")[0]


@_only_torchs_globals()
def unpickle(path: Path) -> Any:
    is_zip = zipfile.is_zipfile(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else _USUAL_CLASSES
    stand_ins: dict[str, type] = {name: type(name, (StandIn,), {}) for name in names}
    while True:
        allowed: list[Any] = [(kind, name) for name, kind in stand_ins.items()]
        try:
            with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
        except pickle.UnpicklingError as error:
            # That a class is a collection shows only when torch refuses to store items in its stand-in.
            refused = [name for name, kind in stand_ins.items() if repr(kind) in str(error) and kind.__name__ == name]
            if refused:
                stand_ins |= dict.fromkeys(refused, _Sequence if "to lists" in str(error) else _Table)
            elif "GLOBAL" in str(error) or "unrecognized function" in str(error):
                raise ArgumentError(
                    f"{path} holds Python objects, which are unsafe to load; save the state dict alone"
                ) from error
            else:
                raise
