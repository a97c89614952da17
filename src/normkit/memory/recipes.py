"""What each of torch's functions means for memory, and how to repeat those that are one cheap pass."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.internals import never_compile_alone, version_of
from normkit.memory.layout import Layout, is_ordinary
from normkit.memory.values import Recipe

Function = Callable[..., Any]

# These draw no random numbers, and sum nothing whose order could vary.
_ACTIVATIONS = "relu relu6 leaky_relu prelu hardtanh elu selu celu silu gelu mish hardswish hardsigmoid softplus"
_ARITHMETIC = "sigmoid tanh clamp clamp_min add sub mul div addcmul __rsub__ cat concat pad"


def _named(names: str) -> list[Function]:
    return [getattr(owner, name) for owner in (F, torch, Tensor) for name in names.split() if hasattr(owner, name)]


_OUT_OF_PLACE = {
    getattr(owner, f"{name}_"): getattr(owner, name)
    for owner in (F, torch, Tensor)
    for name in f"{_ACTIVATIONS} {_ARITHMETIC}".split()
    if hasattr(owner, f"{name}_")
}
REPEATABLE = frozenset((*_named(_ACTIVATIONS), *_named(_ARITHMETIC), *_OUT_OF_PLACE))
COPIES = frozenset(_named("clone contiguous reshape flatten")) | {
    getattr(Tensor, name) for name in ("to", "type", "type_as", "float", "half", "bfloat16", "double")
}


SAVING_NOTHING = COPIES | frozenset(_named("add sub cat concat __rsub__"))


class Effect(enum.Enum):
    NONE = enum.auto()  # it saves nothing that concerns us
    COMPUTES = enum.auto()
    OVERWRITES = enum.auto()  # its first argument
    EXPOSES = enum.auto()  # after it, the memory of its arguments can change without torch's counting that


_EXPOSING = frozenset(
    (
        *_named("data_ptr storage untyped_storage set_ numpy __array__ __dlpack__"),
        *_named("unsafe_chunk unsafe_split unsafe_split_with_sizes"),
        Tensor.data.__get__,  # type: ignore[attr-defined]
        Tensor.data.__set__,  # type: ignore[attr-defined]
        Tensor.__cuda_array_interface__.__get__,
    )
)
_HARMLESS = frozenset(("__get__", "size", "dim", "numel", "stride", "is_contiguous", "backward", "grad"))
_HARMLESS |= {"view", "view_as", "transpose", "permute", "unsqueeze", "squeeze", "expand", "chunk", "split", "unbind"}
_HARMLESS |= {"detach", "t", "unflatten", "narrow", "select", "__len__", "is_floating_point"}


@functools.lru_cache(maxsize=4096)
@never_compile_alone
def effect_of(function: Function) -> Effect:
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    # Collectives and the operators of extensions may write through pointers.
    if function in _EXPOSING or module.startswith(("torch._ops", "torch.distributed")):
        return Effect.EXPOSES
    if name in _HARMLESS:
        return Effect.NONE
    is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return Effect.OVERWRITES if is_in_place else Effect.COMPUTES


def tensors_among(arguments: Sequence[Any]) -> list[Tensor]:
    """Lists are opened, as `torch.cat` needs."""
    opened = [item for value in arguments for item in (value if isinstance(value, (list, tuple)) else (value,))]
    return [item for item in opened if isinstance(item, Tensor)]


def _replacing(kind: type, replace: Callable[[], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [replace() if isinstance(item, kind) else item for item in value]
    return replace() if isinstance(value, kind) else value


class _Blank:
    """The place of a tensor among a call's arguments."""


def _call(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], *tensors: Tensor) -> Tensor:
    fill = functools.partial(_replacing, _Blank, iter(tensors).__next__)
    positional = [fill(value) for value in args]  # they come first among the tensors
    return function(*positional, **{name: fill(value) for name, value in kwargs.items()})


def repeating(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Recipe:
    """The same call again."""
    blank = functools.partial(_replacing, Tensor, _Blank)
    positional, keywords = [blank(value) for value in args], {name: blank(value) for name, value in kwargs.items()}
    again, inputs = functools.partial(_call, function, positional, keywords), tensors_among((*args, *kwargs.values()))
    if kwargs.get("inplace"):
        return Recipe(functools.partial(_call, function, positional, keywords | {"inplace": False}), inputs, again)
    if function in _OUT_OF_PLACE:
        return Recipe(functools.partial(_call, _OUT_OF_PLACE[function], positional, keywords), inputs, again)
    return Recipe(again, inputs)


def copying(original: Tensor, copy: Tensor) -> Recipe | None:
    """For a copy in another layout, shape or dtype."""
    is_alike = is_ordinary(original) and original.device == copy.device and original.numel() == copy.numel()
    return Recipe(Layout.of(copy).copy_of, [original]) if is_alike else None


Edge = tuple[Any, int]  # a node of autograd's graph, and one of its outputs

_REORDERS_NOTHING = ("CloneBackward0", "UnsafeViewBackward0", "ViewBackward0")


def edge_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def copied_from(copy: Tensor, edges: Sequence[Edge]) -> int | None:
    """Which of a function's arguments it has copied, as autocast does, and an activation that works in place."""
    edge, casts = edge_of(copy), 0
    while version_of(copy) == 0 and edge[0] is not None:
        is_cast = edge[0].name() == "ToCopyBackward0"
        casts += is_cast
        if casts > 1 or not (is_cast or edge[0].name() in _REORDERS_NOTHING):  # two casts may round twice
            break
        edge = edge[0].next_functions[0]
        if edge[0] is not None and edge in edges:
            return edges.index(edge)
    return None
