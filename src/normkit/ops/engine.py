"""The one path that every call takes: select a backend, run, update the running statistics."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled

from normkit.backends.backend import Backend, Launcher
from normkit.backends.formula import REFERENCE
from normkit.backends.native import NATIVE
from normkit.backends.native.norms import planned
from normkit.backends.observer import announce, observed
from normkit.backends.tensors import are_plain
from normkit.internals import count_function_modes, is_watched
from normkit.ops import running
from normkit.ops.launch import forward_operator
from normkit.ops.library import ATTACH
from normkit.ops.modulation import fitted, unfused
from normkit.ops.saving import Saving, decide_once
from normkit.ops.select import select, usual_backend
from normkit.ops.tracing import quiet
from normkit.recomputation import is_recomputing
from normkit.reference.formulas import FORMULAS
from normkit.reference.running import separated
from normkit.spec import checks
from normkit.spec.families import Family
from normkit.spec.operands import PLAIN_TYPES, Operands, Results
from normkit.spec.options import Options
from normkit.spec.shapes import NeedsGrad


class Launch(NamedTuple):
    backend: Backend
    launcher: Launcher
    family: Family
    options: Options
    operands: Operands
    needs_grad: NeedsGrad
    saving: Saving | None
    results: Results


listeners: dict[int, Callable[[Launch], None]] = {}  # each is told of every launch that no operator wraps


def run(family: Family, options: Options, operands: Operands) -> Results:
    x: Any = operands["x"]
    if not is_watched() and type(x) is Tensor and (backend := usual_backend(x.device)) is not None:
        results = run_directly(backend, family, options, operands)
        if results is not None:
            return results
    return run_on(None, family, options, operands)


@quiet
def run_on(backend: Backend | None, family: Family, options: Options, operands: Operands) -> Results:
    """On the backend that was selected for a larger call, of which this is a part. None selects one for this call."""
    backend = backend or select(family, options, operands).backend
    is_direct = are_plain(operands)
    if not is_watched():
        options = checks.with_plain_numbers(family, options)
    if backend is NATIVE:
        return (is_direct and run_directly(backend, family, options, operands)) or planned(family, options, operands)(
            operands
        )
    if backend is not REFERENCE:
        fused = fitted(family, options, operands)
        if fused is None:
            return unfused(family, options, operands, run)
        if is_direct and (results := run_directly(backend, family, *fused)) is not None:
            return results
        if backend.why_unavailable() is not None:  # a kernel could not be built, and nothing has changed
            return run_on(None, family, options, operands)
        options, operands = fused

    operands, to_update = separated(options, operands)
    if backend is REFERENCE:
        results = FORMULAS[family.name](options, operands)
    else:  # through the dispatcher, where every tool can follow it
        results = forward_operator(backend.name, family, options, operands)
    if to_update is not None:
        running.update(backend, to_update, results["statistics"])
    return results


def run_directly(backend: Backend, family: Family, options: Options, operands: Operands) -> Results | None:
    """The results with their derivative. None if the launcher declines."""
    present, names, tensors = [], [], []
    if backend is not NATIVE:  # torch's operators bring their derivatives, and must save the same in a repeat
        if "running_mean" in operands and is_recomputing():
            operands, _ = separated(options, operands)
        for name, tensor in operands.items() if is_grad_enabled() else ():
            if type(tensor) in PLAIN_TYPES:
                present.append(name)
                if tensor.requires_grad:  # type: ignore[union-attr]
                    names.append(name)
                    tensors.append(tensor)
    launcher, needs_grad, saving = backend.forward[family], tuple(names), None
    if is_observed := needs_grad and count_function_modes():
        announce(operands)
    results = launcher(options, operands, needs_grad)
    if results is None:
        return None
    if needs_grad:
        saving = decide_once(family, backend, options, tuple(present), needs_grad)
        if is_observed:
            observed(ATTACH[family], (saving, operands, results), *tensors)
        else:
            ATTACH[family]((saving, operands, results), *tensors)
    for listener in [*listeners.values()] if listeners else ():
        listener(Launch(backend, launcher, family, options, operands, needs_grad, saving, results))
    return results
