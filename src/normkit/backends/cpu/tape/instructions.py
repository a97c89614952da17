"""What a tape is made of: operations on strided views of buffers of float64 numbers."""

import enum
from typing import NamedTuple

CONSTANTS = 0  # the number of their buffer
FIRST_CONSTANTS = 1.0, -0.0  # which change no product and no sum
ONE, NOTHING = range(2)


class Operation(enum.IntEnum):
    """Of the operands a, b and c. Truth is 1, and falsehood 0."""

    MULTIPLY_ADD = 0  # a·b + c
    DIVIDE = 1
    ROOT = 2
    EXPONENTIAL = 3
    LESS = 4
    AT_MOST = 5
    EQUAL = 6
    WHERE = 7  # b if a, or else c
    ADD_TO = 8  # result += a·b, which sums over the axes along which the result has a step of 0


class Unsupported(Exception):
    """The rule then runs in torch's operators."""


class View(NamedTuple):
    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def is_constant(self, which: int) -> bool:
        return self.buffer == CONSTANTS and self.offset == which


class Instruction(NamedTuple):
    operation: Operation
    views: tuple[View, ...]  # the result, and the operands. All have one shape
    is_derivative: bool
