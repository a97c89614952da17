"""The one path that every call takes: check, choose a backend, run, update the running statistics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, float64, is_grad_enabled

from normkit.internals import count_function_modes, is_watched
from normkit.kernels.prepared import Launcher
from normkit.ops import native, running
from normkit.ops.backend import (
    FORWARD,
    IS_JIT_DISABLED,
    KERNEL_BACKENDS,
    NotFaster,
    are_plain,
    choose,
    chosen,
    known_choice,
    once_for_signature,
    remember_choice,
)
from normkit.ops.formulas import FORMULAS
from normkit.ops.launch import forward_operator
from normkit.ops.library import ATTACH
from normkit.ops.modulation import fitted, unfused
from normkit.ops.saving import Saving, decide_once
from normkit.ops.tracing import quiet
from normkit.ops.witness import witnessed
from normkit.spec import checks
from normkit.spec.families import Family
from normkit.spec.operands import PLAIN_TYPES, Operands, Results
from normkit.spec.options import Options
from normkit.spec.shapes import Wanted, input_of

_ON_CPU = () if IS_JIT_DISABLED else ("auto", "cpu")


class Launch(NamedTuple):
    launcher: Launcher
    family: Family
    options: Options
    operands: Operands
    wanted: Wanted
    saving: Saving | None
    results: Results | None


listeners: dict[int, Callable[[Launch], None]] = {}  # each is told of every direct call


def run(family: Family, options: Options, operands: Operands) -> Results:
    """A launcher makes its own checks, and they are repeated here only for a call that it refuses."""
    x: Any = operands["x"]
    if not is_watched() and type(x) is Tensor and x.dtype is not float64:
        backend = "cpu" if x.is_cpu and chosen.name in _ON_CPU else known_choice(family, options, operands)
        if backend is not None and (results := _run_directly(backend, family, options, operands)) is not None:
            return results
    return run_checked(family, options, operands)


def _run_directly(backend: str, family: Family, options: Options, operands: Operands) -> Results | None:
    if backend == "native":  # torch's operators bring their derivatives, and must save the same when they are repeated
        launcher = native.LAUNCHERS[family]
        return _announced(launcher, family, options, operands, (), None, launcher(options, operands, ()))
    if "running_mean" in operands and running.is_recomputing():
        operands, _ = running.separated(options, operands)
    present, wanted, tensors = [], [], []
    for name, tensor in operands.items() if is_grad_enabled() else ():
        if type(tensor) in PLAIN_TYPES:
            present.append(name)
            if tensor.requires_grad:  # type: ignore[union-attr]
                wanted.append(name)
                tensors.append(tensor)
    launcher, names, saving = FORWARD[backend][family], tuple(wanted), None
    results = launcher(options, operands, names)
    if names and results is not None:
        saving = decide_once(family, backend, options, tuple(present), names)
        if count_function_modes():
            witnessed(ATTACH[family], (saving, operands, results), *tensors)
        else:
            ATTACH[family]((saving, operands, results), *tensors)
    return _announced(launcher, family, options, operands, names, saving, results) if listeners else results


def _announced(*launch: Any) -> Results | None:
    for listener in [*listeners.values()]:
        listener(Launch(*launch))
    return launch[-1]


@quiet
def run_checked(family: Family, options: Options, operands: Operands, decided: str | None = None) -> Results:
    """`decided` is the backend, if it was chosen for a larger call that this is a part of."""

    def check_and_choose() -> str:
        checks.call(family, options, operands)
        backend = decided or choose(family, options, operands)
        is_empty = not torch.jit.is_tracing() and input_of(operands).numel() == 0
        return "reference" if is_empty else backend  # nothing to compute, only shapes to get right

    backend = once_for_signature(check_and_choose, operands, family, decided, *options)
    if decided is None and not is_watched():
        remember_choice(family, options, operands, backend)
    if chosen.needs_triton and backend != "triton":
        raise NotFaster(family, options, operands)
    if not is_watched():
        options = checks.with_plain_numbers(family, options)
    if backend in KERNEL_BACKENDS:
        fused = fitted(family, options, operands)
        if fused is None:
            return unfused(family, options, operands, run)
        options, operands = fused
        results = _run_directly(backend, family, options, operands) if are_plain(operands) else None
        if results is not None:
            return results

    if backend == "native":
        return native.planned(family, options, operands)(operands)
    operands, to_update = running.separated(options, operands)
    if backend == "reference":
        results = FORMULAS[family.name](options, operands)
    else:  # through the dispatcher, where every tool can follow it
        results = forward_operator(backend, family, options, operands)
    if to_update is not None:
        running.update(backend, to_update, results["statistics"])
    return results
