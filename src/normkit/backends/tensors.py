"""Which tensors, and under which circumstances, a kernel can read."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit.internals import FAKE_TYPES, behind_expansion, has_storage, is_exported, is_transformed, is_watched
from normkit.spec.families import RECORDED, Family
from normkit.spec.operands import PLAIN_TYPES, Operands
from normkit.spec.options import Options
from normkit.spec.shapes import input_of, output_dtype

UNDER_TRANSFORMS = "the kernels cannot serve torch.func transforms and forward-mode derivatives"


def is_plain(tensor: Any) -> bool:
    """Whether it is a `Tensor` or a `Parameter` with memory of its own, and so neither nested nor batched."""
    return type(tensor) in PLAIN_TYPES and not tensor.is_nested and has_storage(tensor)


def are_plain(operands: Operands) -> bool:
    """Whether a launcher can be called on them directly: all are plain, and nothing is watching."""
    if is_watched():
        return False
    for tensor in operands.values():  # noqa: SIM110 (a generator takes twice as long)
        if tensor is not None and not is_plain(tensor):
            return False
    return True


def has_own_dispatch(tensor: Tensor) -> bool:
    """DTensor and its like, which know torch's operators but not ours."""
    kind = type(tensor)
    if kind in PLAIN_TYPES or kind in FAKE_TYPES:
        return False
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ or behind_expansion(tensor) is not tensor


class Limit(NamedTuple):
    """What keeps a call from every kernel."""

    reason: str
    needs_formula: bool  # otherwise torch's operators serve it better


def limit_of_kernels(family: Family, options: Options, operands: Operands) -> Limit | None:
    """For checked operands."""
    x, present = input_of(operands), {name: tensor for name, tensor in operands.items() if tensor is not None}
    if is_transformed():
        return Limit(UNDER_TRANSFORMS, True)
    if is_exported():
        return Limit("the kernels cannot serve export and tracing", False)
    if x.is_nested or any(has_own_dispatch(tensor) for tensor in present.values()):
        return Limit("the kernels cannot serve sharded, nested and other special tensors", False)
    if not is_watched() and not all(map(has_storage, present.values())):
        return Limit("the kernels cannot serve batched gradients", True)
    if family is RECORDED and not are_plain(operands):
        return Limit("a recorded rule has no operator", True)
    streamed = [
        t.dtype
        for name, t in present.items()
        if name in family.streamed and not family.table[name].is_updated and t.dim() > 0
    ]
    if torch.float64 in (output_dtype(family, options, operands), *streamed):
        return Limit("the kernels cannot serve float64", True)
    return None
