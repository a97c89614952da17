"""Which backend serves a call, and whether something is watching the operators that it runs."""

import contextlib
import importlib
import threading
from collections.abc import Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

from normkit.errors import ArgumentError, BackendError
from normkit.ops.checks import KERNEL_DTYPES

NAMES = ("auto", "cpu", "triton", "native", "reference")
KERNEL_PACKAGES = {"cpu": "normkit.kernels.cpu", "triton": "normkit.kernels.gpu"}

# The families that `auto` runs on Triton. One belongs here once `make gpu-check` has passed on a real GPU and
# measured it faster than `native`. That has not happened yet.
FASTER_ON_TRITON: tuple[str, ...] = ()

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


chosen = _Choice()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run the calls that this thread makes inside the block on one backend.

    `name` is "auto", "cpu", "triton", "native" (torch's operators) or "reference" (the formulas). A backend that
    cannot serve a call raises `BackendError`. Enter the block outside compiled code; with activation checkpointing,
    let it enclose backward too.
    """
    if name not in NAMES:
        raise ArgumentError(f"unknown backend {name!r}; choose from {', '.join(NAMES)}")
    previous, chosen.name = chosen.name, name
    try:
        # On a GPU, backward would otherwise recompute checkpoints on another thread, which has its own choice.
        with torch.autograd.set_multithreading_enabled(name == "auto" and torch._C._is_multithreading_enabled()):
            yield
    finally:
        chosen.name = previous


def is_transformed() -> bool:
    """Inside torch.func or forward-mode AD, where a custom autograd function gives wrong nested derivatives."""
    return bool(_are_functorch_transforms_active()) or forward_ad._current_level >= 0


def is_exported() -> bool:
    """Recording a graph that has to run without normkit."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def is_watched() -> bool:
    """Whether anything records or transforms operators. It would not see a kernel write through a pointer."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _python_dispatch._is_in_torch_dispatch_mode
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_graphed() -> bool:
    """Whether a compiler, an exporter or a transform is turning the running code into a graph."""
    return torch.compiler.is_compiling() or _is_tracing() or is_transformed()


def runs_on_kernels(x: object) -> bool:
    """Whether a norm of `x` would go to a backend that is either fused or forced."""
    if type(x) is not Tensor or x.dtype not in KERNEL_DTYPES:
        return False
    return x.is_cpu or chosen.name != "auto" or (x.is_cuda and len(FASTER_ON_TRITON) > 0)


def has_own_dispatch(tensor: Tensor) -> bool:
    """DTensor and its like, which know torch's operators but not ours."""
    kind = type(tensor)
    if kind in PLAIN_TYPES or kind in (FakeTensor, FunctionalTensor):
        return False
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def choose(family: str, dtype: torch.dtype, tensors: Sequence[Tensor | None]) -> str:
    """The backend for checked tensors, of which the first is the input, and which promote to `dtype`."""
    present = [tensor for tensor in tensors if tensor is not None]
    x, forced = present[0], chosen.name
    if forced in ("native", "reference"):
        return forced

    if is_transformed():
        obstacle, fallback = "torch.func transforms and forward-mode derivatives", "reference"
    elif is_exported():
        obstacle, fallback = "export and tracing", "native"
    elif x.is_nested or any(has_own_dispatch(tensor) for tensor in present):
        obstacle, fallback = "sharded, nested and other special tensors", "native"
    elif dtype not in KERNEL_DTYPES:
        obstacle, fallback = "float64", "reference"
    elif forced == "triton" or (forced == "auto" and x.is_cuda and family in FASTER_ON_TRITON):
        return "triton"
    elif x.device.type == "cpu":
        return "cpu"
    else:
        obstacle, fallback = f"tensors on {x.device}", "native"

    if forced != "auto":
        raise BackendError(f"the {forced} backend cannot serve {obstacle}; leave the backend on 'auto'")
    return fallback


def kernels(backend: str, module: str) -> ModuleType:
    """A file of the backend's kernels. Numba and Triton are first imported here."""
    name = f"{KERNEL_PACKAGES[backend]}.{module}"
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing = f"has no {module} kernel" if error.name == name else f"needs the package {error.name}"
        raise BackendError(f"the {backend} backend {missing}") from error
