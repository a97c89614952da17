"""Which backend serves a call."""

import contextlib
import importlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from normkit import internals
from normkit.errors import ArgumentError, BackendError
from normkit.internals import behind_expansion, is_transformed, is_watched
from normkit.kernels.prepared import Launcher
from normkit.ops import verdicts
from normkit.spec import checks
from normkit.spec.families import PLANE_AFFINE, Family
from normkit.spec.operands import KERNEL_DTYPES, PLAIN_TYPES, Operands
from normkit.spec.options import Options
from normkit.spec.shapes import input_of, output_dtype
from normkit.spec.signature import Cache, signature

NAMES = ("auto", "cpu", "triton", "native", "reference")

IS_JIT_DISABLED = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("0", "")


class _Launchers(dict[Family, Launcher]):
    """Made on first use, which is when the kernels' packages are imported."""

    def __init__(self, backend: str, module: str, is_backward: bool) -> None:
        self.backend, self.module, self.is_backward = backend, module, is_backward

    def __missing__(self, family: Family) -> Launcher:
        try:
            module = importlib.import_module(f"normkit.kernels.{self.module}")
        except ModuleNotFoundError as error:
            raise BackendError(f"the {self.backend} backend needs the package {error.name}") from error
        return self.setdefault(family, module.make_launcher(family, self.is_backward))


_MODULES = {"cpu": "cpu.call.builtin", "triton": "gpu.launchers"}
FORWARD, BACKWARD = (
    {backend: _Launchers(backend, module, is_backward) for backend, module in _MODULES.items()}
    for is_backward in (False, True)
)
KERNEL_BACKENDS = tuple(_MODULES)


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"
        self.needs_triton = False  # see `only_where_faster`
        self.mends_derivatives = True  # see `with_torchs_derivatives`


chosen = _Choice()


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
    previous, chosen.name = chosen.name, name
    try:
        # On a GPU, backward would otherwise recompute checkpoints on another thread, which has its own choice.
        with torch.autograd.set_multithreading_enabled(name == "auto" and internals.is_multithreading_enabled()):
            yield
    finally:
        chosen.name = previous


def is_exported() -> bool:
    """Recording a graph that has to run without normkit."""
    return internals.is_exporting() or torch.jit.is_tracing()


def runs_on_kernels(x: object) -> bool:
    """Whether a norm of `x` would go to a backend that is fused or forced, or may go to Triton by a verdict."""
    if type(x) is not Tensor or x.dtype not in KERNEL_DTYPES:
        return False
    return (x.is_cpu and not IS_JIT_DISABLED) or chosen.name != "auto" or verdicts.may_be_faster(x)


def goes_by_verdicts(x: Tensor) -> bool:
    return (not x.is_cpu or IS_JIT_DISABLED) and chosen.name == "auto"


class NotFaster(ArgumentError):
    """Of a family, options and operands. The message is seldom read, and so is made late."""

    def __str__(self) -> str:
        return verdicts.why_not_faster(*self.args)


def only_where_faster(x: Tensor, function: Callable[..., Any], *arguments: Any) -> Any:
    """For a caller with a cheaper way than `native`: a norm of x that no verdict puts on Triton raises `NotFaster`."""
    if not goes_by_verdicts(x):
        return function(*arguments)
    previous, chosen.needs_triton = chosen.needs_triton, True
    try:
        return function(*arguments)
    finally:
        chosen.needs_triton = previous


@contextlib.contextmanager
def with_torchs_derivatives() -> Iterator[None]:
    """For timing. `native` then adds no autograd node, and costs what the layers do that `accelerate` would replace."""
    previous, chosen.mends_derivatives = chosen.mends_derivatives, False
    try:
        yield
    finally:
        chosen.mends_derivatives = previous


def has_own_dispatch(tensor: Tensor) -> bool:
    """DTensor and its like, which know torch's operators but not ours."""
    kind = type(tensor)
    if kind in PLAIN_TYPES or kind in internals.STAND_INS:
        return False
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ or behind_expansion(tensor) is not tensor


def prefers_torchs_operators(x: Tensor) -> bool:
    """For a method with no kernel of ours: torch's fused operators, or else the formula, which a compiler can fuse."""
    is_native = chosen.name == "native" or (chosen.name == "auto" and not x.is_cpu)
    return is_native and not internals.is_recorded() and not has_own_dispatch(x)


def are_plain(operands: Operands) -> bool:
    """Whether the kernels can be called on them directly, as far as their kinds go."""
    for tensor in operands.values():
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.is_nested):
            return False
    return not is_watched()


def _is_batched(operands: Operands) -> bool:
    return not all(tensor is None or internals.has_storage(tensor) for tensor in operands.values())


def obstacle_to_kernels(family: Family, options: Options, operands: Operands) -> tuple[str, str] | None:
    """What keeps checked operands from any kernel, and the backend that serves them instead."""
    x, present = input_of(operands), {name: tensor for name, tensor in operands.items() if tensor is not None}
    if is_transformed():
        return "torch.func transforms and forward-mode derivatives", "reference"
    if is_exported():
        return "export and tracing", "native"
    if x.is_nested or any(has_own_dispatch(tensor) for tensor in present.values()):
        return "sharded, nested and other special tensors", "native"
    if not is_watched() and _is_batched(operands):
        return "batched gradients", "reference"
    streamed = [
        t.dtype
        for name, t in present.items()
        if name in family.streamed and not family.table[name].is_updated and t.dim() > 0
    ]
    if torch.float64 in (output_dtype(family, options, operands), *streamed):
        return "float64", "reference"
    return None


def choose(family: Family, options: Options, operands: Operands, is_rule: bool = False) -> str:
    """The backend for checked operands. With `is_rule`, for both passes around a pooling rule with these operands."""
    x, forced = input_of(operands), chosen.name
    if forced in ("native", "reference"):
        return forced
    found = obstacle_to_kernels(family, options, operands)
    if found is not None:
        obstacle, fallback = found
    elif forced == "triton":
        return "triton"
    elif x.device.type == "cpu" and not IS_JIT_DISABLED:
        return "cpu"
    elif forced == "auto" and family is not PLANE_AFFINE:  # one pass alone is no kind that `tune` judges
        return "triton" if verdicts.is_faster(PLANE_AFFINE if is_rule else family, options, operands) else "native"
    else:
        obstacle = "a process with NUMBA_DISABLE_JIT set" if x.device.type == "cpu" else f"tensors on {x.device}"
        fallback = "native"
    if forced != "auto":
        raise BackendError(f"the {forced} backend cannot serve {obstacle}; leave the backend on 'auto'")
    return fallback


_checked, _judged = Cache(), Cache()


def _as_judged(family: Family, options: Options, operands: Operands) -> tuple[Any, ...]:
    """All that a verdict depends on. It is less than a signature, since the launcher checks the rest."""
    x: Any = operands["x"]
    key = [family, options, torch.is_grad_enabled(), x.shape, x.stride(), x.device]
    for name, tensor in operands.items():
        if tensor is not None:
            key += name, type(tensor), tensor.dtype, tensor.requires_grad
    return tuple(key)


def remember_choice(family: Family, options: Options, operands: Operands, name: str) -> None:
    x = input_of(operands)
    if name != "reference" and goes_by_verdicts(x) and verdicts.has_any_faster(x.device) and are_plain(operands):
        _judged.add(_as_judged(family, options, operands), name)


def known_choice(family: Family, options: Options, operands: Any) -> str | None:
    """For a call that the CPU's kernels do not get: the backend, if it can be told without checking the operands."""
    name: str | None = chosen.name
    if name == "auto" and not verdicts.has_any_faster(operands["x"].device):
        name = "native"
    elif name == "auto":
        try:
            name = _judged.get(_as_judged(family, options, operands))
        except (AttributeError, TypeError, RuntimeError):  # a bad argument or an exotic tensor: the checks tell which
            return None
    return name if name == "triton" or (name == "native" and not chosen.needs_triton) else None


def forget_choices() -> None:
    """The verdicts have changed."""
    verdicts.known.clear()
    _checked.clear()
    _judged.clear()


def once_for_signature(check_and_choose: Callable[[], str], operands: Operands, *rest: object) -> str:
    """Remembers the backend of a call that has passed its checks. Only the tensors' memory is checked each time."""
    if is_watched():
        return check_and_choose()
    try:
        key = signature(operands, chosen.name, torch.is_grad_enabled(), *rest, *map(type, rest))
        known = _checked.get(key)
        for name, tensor in operands.items() if known else ():
            if tensor is not None and tensor.is_cpu:
                checks.memory(name, tensor)
    except (AttributeError, TypeError, RuntimeError):  # a bad argument or an exotic tensor: the checks tell which
        return check_and_choose()
    if known:
        return known
    backend = check_and_choose()
    return _checked.add(key, backend) if are_plain(operands) and not _is_batched(operands) else backend
