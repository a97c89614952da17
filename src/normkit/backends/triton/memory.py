"""Loads and stores of optional tensors."""

from typing import TypeAlias

import triton
import triton.language as tl

# For annotations. Triton would take `int` to mean 32 bits.
Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Size: TypeAlias = tl.tensor


@triton.jit
def load(pointer: Pointer, offsets: Block, inside: Block, absent: tl.constexpr = 0.0) -> Block:
    """As float32. Gives 0 outside, and `absent` everywhere if there is no tensor."""
    if pointer is None:
        values = tl.full(offsets.shape, absent, tl.float32)
    else:
        values = tl.load(pointer + offsets, inside, other=0.0).to(tl.float32)
    return values


@triton.jit
def load_wide(pointer: Pointer, offsets: Block, inside: Block, absent: tl.constexpr = 0.0) -> Block:
    """As `load`, in float64."""
    if pointer is None:
        values = tl.full(offsets.shape, absent, tl.float64)
    elif pointer.dtype.element_ty == tl.float64:
        values = tl.load(pointer + offsets, inside, other=0.0)
    else:
        values = load(pointer, offsets, inside).to(tl.float64)
    return values


@triton.jit
def rounded_for(pointer: Pointer, values: Block) -> Block:
    """`values` as they would come back, in float32, after a store through `pointer`."""
    return values.to(tl.float32).to(pointer.dtype.element_ty).to(tl.float32)


@triton.jit
def store(pointer: Pointer, offsets: Block, inside: Block, values: Block) -> None:
    if pointer is not None:
        tl.store(pointer + offsets, values.to(tl.float32).to(pointer.dtype.element_ty), inside)


@triton.jit
def is_finite(values: Block) -> Block:
    return tl.abs(values) < float("inf")


@triton.jit
def inverse_root(variance: Block, eps: float) -> Block:
    """A variance that overflowed gives NaN and not a plausible zero."""
    return tl.where(is_finite(variance), 1.0 / tl.sqrt(variance + tl.cast(eps, tl.float32)), float("nan"))
