"""Sizes as kernels take them. A plain `int` is read at run time, and the compiler assumes nothing about it."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from normkit.backends.triton.memory import Block


@dataclass(frozen=True)
class Multiple:
    """A size that the compiler may take to be a multiple of a power of two, which is what allows wide loads."""

    value: int
    of: int

    def __post_init__(self) -> None:
        assert self.value % self.of == 0, self


class Reciprocal(NamedTuple):
    value: int
    multiplier: int
    shift: int


@dataclass(frozen=True)
class Divisor:
    """A size to `divide` by. A GPU has no instruction for that, so the kernel gets its reciprocal in fixed point."""

    value: int

    def reciprocal(self, bits: int) -> Reciprocal:
        """Exact for any dividend below 2^(bits − 1), after Granlund and Montgomery."""
        shift = (self.value - 1).bit_length()
        multiplier = ceil_div(1 << bits - 1 + shift, self.value)
        return Reciprocal(self.value, multiplier - (1 << bits), shift)  # its top bit is set, and sizes are signed


@triton.jit
def divide(dividend: Block, divisor: tl.tuple) -> tuple[Block, Block]:
    """The quotient and the remainder."""
    UNSIGNED: tl.constexpr = tl.uint32 if dividend.dtype == tl.int32 else tl.uint64
    multiplier = divisor.multiplier.to(dividend.dtype).to(UNSIGNED)
    quotient = tl.umulhi(dividend.to(UNSIGNED) << 1, multiplier).to(dividend.dtype) >> divisor.shift
    return quotient, dividend - quotient * divisor.value


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, most: int) -> int:
    """The least power of two that covers `count`, up to `most`."""
    return min(most, 1 << max(0, count - 1).bit_length())
