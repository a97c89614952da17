"""The one path that every call takes: check, choose a backend, run, update the running statistics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, float64, is_grad_enabled

from normkit.internals import count_function_modes, is_watched
from normkit.ops import native, running
from normkit.ops.backend import (
    FORWARD,
    IS_JIT_DISABLED,
    KERNEL_BACKENDS,
    NotFaster,
    are_plain,
    choose,
    chosen,
    once_for_signature,
    remember_as_faster,
    was_found_faster,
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
    backend: str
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
        results = None
        if x.is_cpu and chosen.name in _ON_CPU:
            results = _run_directly("cpu", family, options, operands)
        elif chosen.name == "triton" or (chosen.name == "auto" and was_found_faster(family, options, operands)):
            results = _run_directly("triton", family, options, operands)
        if results is not None:
            return results
    return run_checked(family, options, operands)


def _run_directly(backend: str, family: Family, options: Options, operands: Operands) -> Results | None:
    if "running_mean" in operands and running.is_recomputing():
        operands, _ = running.separated(options, operands)
    present, wanted, tensors = [], [], []
    for name, tensor in operands.items() if is_grad_enabled() else ():
        if type(tensor) in PLAIN_TYPES:
            present.append(name)
            if tensor.requires_grad:  # type: ignore[union-attr]
                wanted.append(name)
                tensors.append(tensor)
    names, saving = tuple(wanted), None
    results = FORWARD[backend][family](options, operands, names)
    if names and results is not None:
        saving = decide_once(family, backend, options, tuple(present), names)
        if count_function_modes():
            witnessed(ATTACH[family], (saving, operands, results), *tensors)
        else:
            ATTACH[family]((saving, operands, results), *tensors)
    if listeners:
        for listener in [*listeners.values()]:
            listener(Launch(backend, family, options, operands, names, saving, results))
    return results


@quiet
def run_checked(family: Family, options: Options, operands: Operands, decided: str | None = None) -> Results:
    """`decided` is the backend, if it was chosen for a larger call that this is a part of."""

    def check_and_choose() -> str:
        checks.call(family, options, operands)
        backend = decided or choose(family, options, operands)
        is_empty = not torch.jit.is_tracing() and input_of(operands).numel() == 0
        return "reference" if is_empty else backend  # nothing to compute, only shapes to get right

    backend = once_for_signature(check_and_choose, operands, family, decided, *options)
    if chosen.needs_triton and backend != "triton":
        raise NotFaster(family, options, operands)
    if not is_watched():
        options = checks.with_plain_numbers(family, options)
    if backend in KERNEL_BACKENDS:
        fused = fitted(family, options, operands)
        if fused is None:
            return unfused(family, options, operands, run)
        is_by_verdict = backend == "triton" and chosen.name == "auto" and decided is None and fused[1] is operands
        options, operands = fused
        results = _run_directly(backend, family, options, operands) if are_plain(operands) else None
        if results is not None:
            if is_by_verdict:
                remember_as_faster(family, options, operands)
            return results

    operands, to_update = running.separated(options, operands)
    if backend == "reference":
        results = FORMULAS[family.name](options, operands)
    elif backend == "native":
        results = native.normalize(family, options, operands, to_update)
    else:  # through the dispatcher, where every tool can follow it
        results = forward_operator(backend, family, options, operands)
    if to_update is not None and "moved" in results:
        running.accept(to_update, results["moved"])
    elif to_update is not None:
        running.update(backend, to_update, results.get("statistics"))
    return results
