"""The one path that every call takes: check, choose a backend, run, update the running statistics."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from normkit.ops import checks
from normkit.ops.autograd import FormulaBeyondFirstOrder, apply_fused
from normkit.ops.backend import KERNEL_PACKAGES, PLAIN_TYPES, choose, chosen, is_watched
from normkit.ops.family import Call, Family, Outputs, Tensors
from normkit.ops.plans import Cache, plan_for, require_memory, signature
from normkit.ops.running import is_recomputing, suits_kernels, update
from normkit.reference.running import Running

_prepared = Cache()  # signature → the call, and its plan if the kernels can be called directly


def run(family: Family, options: Any, tensors: Tensors, running: Running | None = None) -> Any:
    """y, or y and the residual sum. A small call spends most of its time here, so the common path calls little."""
    prepared = key = None
    if not is_watched():
        try:
            if running is None:
                key = signature(family, chosen.name, options, tensors)
            else:
                key = signature(family, chosen.name, (options, running.momentum), (*tensors, *running[:4]))
            prepared = _prepared.get(key)
        except (AttributeError, TypeError, RuntimeError):  # a bad argument or an exotic tensor: the checks tell which
            key = None
    if key is None:
        return _run_operators(_checked_call(family, options, tensors, running), tensors, running)
    call, plan = prepared or _prepared.add(key, _prepare(family, options, tensors, running))
    if plan is None:
        return _run_operators(call, tensors, running)

    extra = () if running is None or is_recomputing() else (running,)
    if is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return apply_fused((call, plan, extra), *tensors)
    outputs = plan.forward(False, *tensors, *extra)
    return (outputs[0], outputs[-1]) if call.returns_sum else outputs[0]


def _checked_call(family: Family, options: Any, tensors: Tensors, running: Running | None) -> Call:
    family.check(options, *tensors)
    if running is not None:
        checks.running(running, tensors[0])
    backend = choose(family.name, family.dtype(options, *tensors), tensors)
    if not torch.jit.is_tracing() and tensors[0].numel() == 0 and not family.is_collective(options):
        backend = "reference"  # nothing to compute, only shapes to get right
    return family.call(backend, options, tensors)


def _prepare(family: Family, options: Any, tensors: Tensors, running: Running | None) -> tuple[Call, Any]:
    call = _checked_call(family, options, tensors, running)
    is_direct = call.backend in KERNEL_PACKAGES and _all_plain(tensors) and (running is None or suits_kernels(running))
    if is_direct and running is not None:
        require_memory(running)
    return call, plan_for(*call[:3], tensors) if is_direct else None


def _all_plain(tensors: Tensors) -> bool:
    return all(tensor is None or (type(tensor) in PLAIN_TYPES and not tensor.is_nested) for tensor in tensors)


def _run_operators(call: Call, tensors: Tensors, running: Running | None) -> Any:
    """Run the call through the dispatcher alone, where every tool can follow it."""
    family, backend, options, returns_sum, _ = call
    if backend == "reference":
        outputs = family.reference(options, *tensors)
    elif backend == "native":
        outputs = _run_native(call, tensors)
    else:
        outputs = getattr(torch.ops.normkit, family.name)(tensors[0], list(tensors[1:]), backend, *options)
    if running is not None:
        update(backend, running, outputs[-1])
    return (outputs[0], outputs[-1]) if returns_sum else outputs[0]


def _run_native(call: Call, tensors: Tensors) -> Outputs:
    family, options = call.family, call.options
    outputs = family.native(options, *tensors)
    y: Tensor = outputs[0]
    if y.requires_grad and not is_watched() and _all_plain(tensors) and not family.is_collective(options):
        y = FormulaBeyondFirstOrder.apply(call, y, *tensors)
    return y, *outputs[1:]
