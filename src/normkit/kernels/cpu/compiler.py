"""Compiling one variant of a kernel, and caching it on disk under a name of its own."""

import contextlib
import functools
import gc
import hashlib
import types as python_types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core.ccallback import CFunc

from normkit.kernels.cpu.helpers import HELPERS, OPTIONS
from normkit.kernels.cpu.record import Record, Variant
from normkit.kernels.cpu.vector import TARGET

RANGE = (numba.int64, numba.int64)


def compile_kernel(kernel: Callable[..., None], leading: tuple[Any, ...], record: Record, variant: Variant) -> int:
    """The address of `kernel(*leading, args)` for this variant.

    Entries of the variant that the kernel never mentions are dropped, so that plans share compiled code.
    """
    mentioned = _names_in(kernel)
    relevant = tuple(item for item in variant.items() if item[0] in mentioned)
    return int(_compiled(kernel, leading, record, relevant).address)


@functools.cache
def _names_in(function: Callable[..., Any]) -> frozenset[str]:
    names = {name.removeprefix("has_") for name in function.__code__.co_names}
    for name in function.__code__.co_names:
        called = function.__globals__.get(name)
        if callable(called) and called in HELPERS:
            names |= _names_in(called)
    return frozenset(names)


# Two threads may compile one variant at once. The cache keeps one result, but both addresses are in use.
_ALIVE: list[Any] = []


@functools.cache
def _compiled(kernel: Callable[..., None], leading: tuple[Any, ...], record: Record, variant: tuple[Any, ...]) -> Any:
    arguments = record.typed(dict(variant))
    # Numba keys its cache files on the function's name, and processes that compile different variants under one name
    # overwrite each other's entries. It also misses edits to helpers. So the name covers everything.
    renamed = python_types.FunctionType(kernel.__code__, kernel.__globals__)
    renamed.__qualname__ = f"{kernel.__name__}_{arguments}_{_environment()}"
    compiled = CFunc(renamed, ((*leading, arguments), numba.void), locals={}, options=dict(OPTIONS))
    with contextlib.suppress(RuntimeError):  # no directory is writable, not even the user's cache
        compiled.enable_caching()
    with _without_garbage_collection():
        compiled.compile()
    _ALIVE.append(compiled)
    return compiled


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Numba allocates enough to set off several full collections, each of which walks all of torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _environment() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    target = repr((numba.__version__, TARGET))
    return hashlib.sha256(sources + target.encode()).hexdigest()[:12]
