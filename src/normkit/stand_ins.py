"""Slower ways, through torch's public interface, to learn what its private names tell. See `private.py`."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from normkit.private import constant_when_compiled


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is dict:
        return {key: tree_map(function, value) for key, value in tree.items()}
    return type(tree)(tree_map(function, item) for item in tree) if type(tree) in (tuple, list) else function(tree)


def tree_map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, tree)


def tree_leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, (dict, tuple, list)):
        return [tree]
    return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in tree_leaves(item)]


class _RefusedByFunctorch(torch.autograd.Function):
    """For its lack of `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


@constant_when_compiled
def is_in_functorch() -> bool:
    with contextlib.suppress(RuntimeError):
        _RefusedByFunctorch.apply()
        return False
    return True


@constant_when_compiled
def _forward_level() -> int:
    """`unpack_dual` gives back its very argument unless a level is open."""
    return -1 if forward_ad.unpack_dual(_SAMPLE).primal is _SAMPLE else 0


class ForwardLevel:
    @property
    def _current_level(self) -> int:
        return _forward_level()


_SAMPLE = torch.empty(0, device="cpu")


def current_backward_pass() -> int:
    """It cannot tell one pass from another."""
    return 0 if importlib.import_module("torch.utils.module_tracker").ModuleTracker().is_bw else -1


def is_any_autocast_enabled() -> bool:
    return any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda", "xpu", "mps"))


def has_kernel(operator: str, key: str) -> bool:
    """Only the rules of autocast, as its manual lists them."""
    if key == "AutocastCPU":
        return operator == "aten::avg_pool3d"
    return key.startswith("Autocast") and operator not in ("aten::batch_norm", "aten::avg_pool3d")


def has_storage(tensor: Tensor) -> bool:
    with contextlib.suppress(RuntimeError):
        tensor.untyped_storage()
        return True
    return False


class NoTensor:
    """For a class of tensor that is gone."""


class TensorGuards:
    def __init__(self, tensor: Tensor, **_: Any) -> None:
        self._type, self._description = type(tensor), self._described(tensor)

    @staticmethod
    def _described(tensor: Tensor) -> Any:
        is_dense = tensor.layout is torch.strided and not tensor.is_nested and has_storage(tensor)
        kind = tensor.dtype, tensor.device, tensor.requires_grad
        return is_dense and (*kind, tensor.shape, tensor.stride(), tensor.is_neg(), tensor.data_ptr() == 0)

    def check(self, other: Any) -> bool:
        return type(other) is self._type and self._described(other) == self._description
