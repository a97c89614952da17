"""A call's operands as one argument of a kernel, with a field for each row of the table."""

import collections
import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from normkit.kernels.gpu.memory import Block, Pointer, load_wide
from normkit.spec.families import FAMILIES

_NAMES = dict.fromkeys(name for family in FAMILIES for name in family.table)

# Either pointers, with None for an absent operand, or the terms of each one's offsets.
ByName = collections.namedtuple("ByName", _NAMES, defaults=[None] * len(_NAMES))  # type: ignore[misc]
Terms = tuple[tuple[int, int], ...]


def terms_of(tensor: Tensor, outer: Sequence[int], inner_rank: int) -> Terms:
    """Row r of the `outer` axes starts at Σ (r // divisor)·factor. Contiguous axes, and broadcast ones, add no term."""
    missing, terms, divisor, continued = len(outer) + inner_rank - tensor.dim(), [], 1, 0
    for axis in reversed(range(len(outer))):
        if outer[axis] > 1:
            stride = tensor.stride(axis - missing) if axis >= missing and tensor.shape[axis - missing] > 1 else 0
            if stride != continued:
                terms.append((divisor, stride - continued))
            divisor, continued = divisor * outer[axis], stride * outer[axis]
    return tuple(terms)


def span_of(gradient: Tensor, rows: int, features: int) -> int:
    """The consecutive rows that share one set of its values."""
    return rows * features // math.prod(gradient.shape)


@triton.jit
def at_row(pointer: Pointer, terms: tl.tuple, row: Block) -> Pointer:
    for term in tl.static_range(len(terms)):
        pointer += row // terms[term][0] * terms[term][1]
    return pointer


@triton.jit
def load_row(
    pointer: Pointer, terms: tl.tuple, row: Block, offsets: Block, inside: Block, absent: tl.constexpr = 0.0
) -> Block:
    """`load_wide` from a row of an optional operand. Triton 3.6 cannot return None, so `at_row` must not get it."""
    if pointer is not None:
        pointer = at_row(pointer, terms, row)
    return load_wide(pointer, offsets, inside, absent)
