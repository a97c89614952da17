"""The address of a kernel: from this process, from the disk cache, or else compiled."""

import concurrent.futures
import ctypes
import functools
import hashlib
import importlib
import importlib.metadata
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from normkit import release
from normkit.backends.cpu.call import symbols
from normkit.backends.cpu.call.cache import cached
from normkit.backends.cpu.call.variants import Kernel, Variant

Result = TypeVar("Result")

_lock = threading.RLock()
_held_for_fork: list[Any] = []


def _before_fork() -> None:
    """A child has only the forking thread, so it must not inherit work half done: ours, or other users' of Numba."""
    _lock.acquire()
    numba_lock = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
    if numba_lock is not None:
        numba_lock.acquire()
    _held_for_fork.extend(lock for lock in (_lock, numba_lock) if lock is not None)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def _uninterrupted(work: Callable[[], Result]) -> Result:
    """Runs it on a thread of its own. Ctrl-C then ends only the wait, and leaves no compiler half initialized."""
    outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def run() -> None:
        try:
            with _lock:
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="normkit compiler").start()
    return outcome.result()


@functools.cache
def _engine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    for name, address in symbols.addresses().items():
        binding.add_symbol(f"normkit_{name}", address)
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


@functools.cache
def _environment() -> str:
    """All that the code depends on beyond its name and variant."""
    from llvmlite import binding

    chosen = [os.environ.get(f"NUMBA_{name}") for name in ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX")]
    processor = [binding.get_process_triple()]
    if None in chosen[:2]:  # otherwise an image built for one target serves on any processor
        processor += binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    return repr(
        (
            release.digest("backends/cpu", "spec"),
            importlib.metadata.version("numba"),
            processor,
            chosen,
            sys.implementation.cache_tag,
            object.__basicsize__,
        )
    )


def _symbol(name: str, detail: object) -> str:
    digest = hashlib.sha256(repr((name, detail, _environment())).encode()).hexdigest()[:24]
    return f"{name.replace('.', '_')}_{digest}"


def _function(name: str) -> Any:
    module, _, function = name.rpartition(".")
    return getattr(importlib.import_module(f"normkit.backends.cpu.{module}"), function)


@functools.cache
def _mentioned(name: str) -> frozenset[str]:
    """The names that the kernel uses. Kept on disk too, since finding them imports Numba."""

    def find() -> bytes:
        from normkit.backends.cpu.simd.functions import names_in

        return " ".join(
            {used.removeprefix("has_").removesuffix("_sums") for used in names_in(_function(name))}
        ).encode()

    return frozenset(cached(_symbol(name, "names"), find).decode().split())


def _compile(name: str, variant: Variant, symbol: str) -> bytes:
    from normkit.backends.cpu.call.arguments import types_of
    from normkit.backends.cpu.simd.compiler import compile_function

    function = _function(name)
    arguments = getattr(sys.modules[function.__module__], "ARGUMENTS", None) or types_of(function, variant)
    return compile_function(function, arguments, symbol)


@functools.cache
def _load(name: str, variant: tuple[Any, ...]) -> int:
    from llvmlite import binding

    engine, symbol = _engine(), _symbol(name, variant)
    engine.add_object_file(
        binding.ObjectFileRef.from_data(cached(symbol, lambda: _compile(name, dict(variant), symbol)))
    )
    engine.finalize_object()
    address, mark = engine.get_function_address(symbol), engine.get_global_value_address(f"{symbol}_linked")
    if not (address and mark and ctypes.c_void_p.from_address(mark).value):
        raise LookupError(f"the kernel {name} calls a C function that cannot be found")
    return int(address)


def _address(kernel: Kernel) -> int:
    """Entries of the variant that the kernel never mentions are dropped, so that plans share compiled code."""
    mentioned = _mentioned(kernel.name) if kernel.variant else ()
    return _load(kernel.name, tuple(sorted(item for item in kernel.variant.items() if item[0] in mentioned)))


def addresses(kernels: list[Kernel]) -> list[int]:
    return _uninterrupted(lambda: [*map(_address, kernels)])
