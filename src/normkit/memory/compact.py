"""Keeping dropout's masks as bits, and max pooling's indices in as few bytes as they need."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.memory.values import Constant, Recipe

DROPOUTS = frozenset((F.dropout, torch.dropout))
MAX_POOLS = {getattr(F, f"max_pool{rank}d"): rank for rank in (1, 2, 3)}

_GATHERS_LOW_BITS = 0x0102040810204080  # times eight bytes of 0 or 1, it puts them into the top byte


def _bits_of(mask: Tensor) -> Tensor:
    """In the order of its memory."""
    flags = mask.as_strided((mask.numel(),), (1,)).bool()
    words = (F.pad(flags, (0, -len(flags) % 8)) if len(flags) % 8 else flags).view(torch.int64)
    return ((words * _GATHERS_LOW_BITS) >> 56).to(torch.uint8)


def _mask_of(shape: Any, strides: Any, dtype: torch.dtype, rate: float, bits: Tensor) -> Tensor:
    rows = (torch.arange(256, device=bits.device)[:, None] >> torch.arange(8, device=bits.device)) & 1
    table = rows.to(dtype) if dtype is torch.bool else rows.to(dtype).div_(1 - rate)  # as torch scales it
    return table.index_select(0, bits.int()).as_strided(shape, strides)


def of_mask(mask: Tensor, rate: float) -> tuple[Recipe, Constant]:
    """torch saves booleans where it has a fused kernel, and elsewhere the factors themselves."""
    unpack = functools.partial(_mask_of, mask.shape, mask.stride(), mask.dtype, rate)
    return Recipe(unpack, []), Constant(_bits_of(mask))


def dropping(x: Tensor, mask: Tensor, rate: float) -> Recipe:
    if mask.dtype is torch.bool:
        return Recipe(lambda x, mask: torch.ops.aten.native_dropout_backward(x, mask, 1 / (1 - rate)), [x, mask])
    return Recipe(torch.mul, [x, mask])


def of_indices(indices: Tensor, x: Tensor, rank: int) -> tuple[Recipe, Constant]:
    """Each counts the positions of one plane of x."""
    positions = x.shape[-rank:].numel()
    dtype = torch.int16 if positions < 2**15 else torch.int32 if positions < 2**31 else torch.int64
    return Recipe(Tensor.long, []), Constant(indices.to(dtype))
