"""Which backend serves a call: a kernel, torch's operators or the formula, and why."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from normkit import fallback, internals
from normkit.backends.backend import Backend, forced
from normkit.backends.cache import cache, remember, signature
from normkit.backends.cpu import CPU
from normkit.backends.formula import REFERENCE
from normkit.backends.native import NATIVE
from normkit.backends.tensors import UNDER_TRANSFORMS, Limit, are_plain, has_own_dispatch, limit_of_kernels
from normkit.backends.triton import TRITON, tuned
from normkit.errors import ArgumentError, BackendError
from normkit.internals import is_watched
from normkit.spec import checks
from normkit.spec.families import Family
from normkit.spec.operands import KERNEL_DTYPES, Operands
from normkit.spec.options import Options
from normkit.spec.shapes import input_of

BACKENDS = {each.name: each for each in (CPU, TRITON, NATIVE, REFERENCE)}
NAMES = "auto", *BACKENDS
# As "auto", but a call that no kernel would serve raises `BackendError`: for a caller with a cheaper way of its own.
KERNELS_ONLY = "kernels"


class Choice(NamedTuple):
    backend: Backend
    reason: str = ""  # why it is no kernel


def select(family: Family, options: Options, operands: Operands) -> Choice:
    """Checks a call, and chooses. Of a call like an earlier one, only the tensors' memory is checked again."""
    if is_watched():
        return _check_and_choose(family, options, operands)
    try:
        key = signature(operands, family, forced.name, torch.is_grad_enabled(), *options, *map(type, options))
        known = cache.get(key)
        for name, tensor in operands.items() if known else ():
            if tensor is not None and tensor.is_cpu:
                checks.memory(name, tensor)
    except (AttributeError, TypeError, RuntimeError):  # a bad argument or an exotic tensor: the checks tell which
        return _check_and_choose(family, options, operands)
    if known:
        return known
    choice = _check_and_choose(family, options, operands)
    return remember(key, choice) if are_plain(operands) else choice


def usual_backend(device: torch.device) -> Backend | None:
    """What `select` gives for each ordinary call on the device, or None where that depends on the kind and size.

    Its launcher makes its own checks, and declines any call that is not ordinary. A new shape thus costs nothing.
    """
    try:
        return cache[forced.name, device]
    except KeyError:
        if forced.name in BACKENDS:
            usual: Backend | None = BACKENDS[forced.name]
        elif _kernels_for(device) is CPU:
            usual = CPU
        else:
            usual = NATIVE if forced.name == "auto" and not tuned.has_any_faster(device) else None
        fallback.warn_of_stand_ins()
        return remember((forced.name, device), usual)


def _kernels_for(device: torch.device) -> Backend:
    if forced.name in (CPU.name, TRITON.name):
        return BACKENDS[forced.name]
    return CPU if device.type == "cpu" and CPU.why_unavailable() is None else TRITON


def _check_and_choose(family: Family, options: Options, operands: Operands) -> Choice:
    checks.call(family, options, operands)
    choice = _choose(family, options, operands)
    fallback.warn_of_stand_ins()
    if forced.name == KERNELS_ONLY and choice.reason:
        raise BackendError(choice.reason)
    return choice


def _choose(family: Family, options: Options, operands: Operands) -> Choice:
    x = input_of(operands)
    if not torch.jit.is_tracing() and x.numel() == 0:  # nothing to compute, only shapes to get right
        return Choice(REFERENCE, "its input is empty")
    if forced.name in (NATIVE.name, REFERENCE.name):
        limit = Limit(f"the {forced.name} backend is forced", forced.name == REFERENCE.name)
    elif (found := limit_of_kernels(family, options, operands)) is not None:
        limit = found
    else:
        kernels = _kernels_for(x.device)
        if (reason := _why_not(kernels, family, options, operands)) is None:
            return Choice(kernels)
        limit = Limit(reason, False)
    if forced.name in (CPU.name, TRITON.name):
        raise BackendError(f"the {forced.name} backend cannot serve this call: {limit.reason}")
    has_operator = not limit.needs_formula and NATIVE.why_unsupported(family, options, operands) is None
    return Choice(NATIVE if has_operator else REFERENCE, limit.reason)


def _why_not(kernels: Backend, family: Family, options: Options, operands: Operands) -> str | None:
    device = input_of(operands).device
    if kernels is CPU and device.type != "cpu":
        return f"its tensors are on {device}"
    if kernels is TRITON and forced.name != TRITON.name:
        if device.type == "cpu" and not tuned.has_any_faster(device):
            return _why_cpu_is_off()
        if (reason := tuned.why_not_faster(family, options, operands)) is not None:
            return reason
    return kernels.why_unsupported(family, options, operands) or kernels.why_unavailable()


def why_no_kernels(x: Tensor) -> str | None:
    """What `select` would say of any norm of x, or None if it may give a kernel. This spares describing the call."""
    if x.dtype not in KERNEL_DTYPES:
        return f"the kernels do not serve {str(x.dtype).removeprefix('torch.')} on the {x.device.type} device here"
    if internals.is_transformed():
        return UNDER_TRANSFORMS
    if forced.name in BACKENDS:
        return None if BACKENDS[forced.name].implementation == "kernel" else f"the {forced.name} backend is forced"
    if (x.is_cpu and CPU.why_unavailable() is None) or tuned.may_be_faster(x):
        return None
    if x.is_cpu and not tuned.has_any_faster(x.device):
        return _why_cpu_is_off()
    return f"`normkit tune` has found no kernel faster than torch's operator on the {x.device.type} device at this size"


def _why_cpu_is_off() -> str:
    return f"the CPU kernels are off ({CPU.why_unavailable()})"


def goes_by_tuning(x: Tensor) -> bool:
    """Whether a norm of x gets a kernel only if `tune` found that faster."""
    return forced.name == "auto" and not (x.is_cpu and CPU.why_unavailable() is None)


def prefers_torchs_operators(x: Tensor) -> bool:
    """For a method with no kernel of ours: torch's fused operators, or else the formula, which a compiler can fuse."""
    is_native = forced.name == NATIVE.name or (forced.name == "auto" and not x.is_cpu)
    return is_native and not internals.is_recorded() and not has_own_dispatch(x)


@contextlib.contextmanager
def forcing(name: str) -> Iterator[None]:
    previous, forced.name = forced.name, name
    try:
        yield
    finally:
        forced.name = previous


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run the calls that this thread makes inside the block on one backend.

    Enter the block outside compiled code. With activation checkpointing, let it enclose backward too.

    Args:
        name: "auto", "cpu", "triton", "native" (torch's operators) or "reference" (the formulas). A backend that
            cannot serve a call raises `BackendError`.

    Example:
        >>> with normkit.backend("reference"):
        ...     y = normkit.LayerNorm(8)(torch.randn(2, 8))
    """
    if name not in NAMES:
        raise ArgumentError(f"unknown backend {name!r}; choose from {', '.join(NAMES)}")
    # On a GPU, backward would otherwise recompute checkpoints on another thread, which has its own choice.
    is_threaded = name == "auto" and internals.is_multithreading_enabled()
    with forcing(name), torch.autograd.set_multithreading_enabled(is_threaded):
        yield
