"""A list of instructions on strided views of one arena of float64 numbers."""

import ctypes
import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit.backends.cpu.call import loader
from normkit.backends.cpu.call.variants import Kernel

AXES = 4  # that an instruction loops over. Along the last, each operand's step is 0 or 1
VIEW_WORDS = 1 + AXES  # an offset, and the steps
INSTRUCTION_WORDS = 1 + AXES + 4 * VIEW_WORDS  # the operation, the sizes, the result and three operands
_LINE = 8  # numbers in a cache line


class Operation(enum.IntEnum):
    """Of the operands a, b and c. Truth is 1, and falsehood 0."""

    MULTIPLY_ADD = 0  # a·b + c
    DIVIDE = 1
    ROOT = 2
    EXPONENTIAL = 3
    LESS = 4
    AT_MOST = 5
    WHERE = 6  # b if a, or else c
    ADD_TO = 7  # result += a, which sums over the axes along which the result has a step of 0


class Unsupported(Exception):
    """The rule then runs in torch's operators."""


class View(NamedTuple):
    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Instruction(NamedTuple):
    operation: Operation
    views: tuple[View, ...]  # the result, and the operands. All have one shape


def _loops(views: Sequence[View], leader: View) -> list[tuple[int, tuple[int, ...]]]:
    """Each one's size, and the step of each view. Axes merge where all views allow it."""
    loops: list[tuple[int, tuple[int, ...]]] = []
    for axis in sorted(range(len(leader.shape)), key=lambda axis: -leader.strides[axis]):
        size, steps = leader.shape[axis], tuple(view.strides[axis] for view in views)
        if size > 1 and loops and loops[-1][1] == tuple(size * step for step in steps):
            loops[-1] = loops[-1][0] * size, steps
        elif size > 1:
            loops.append((size, steps))
    if not loops or max(loops[-1][1]) > 1 or loops[-1][1][views.index(leader)] != 1:
        loops.append((1, (1,) * len(views)))
    if len(loops) > AXES:
        raise Unsupported("too many axes")
    return [(1, (0,) * len(views))] * (AXES - len(loops)) + loops


def _needed(instructions: Sequence[Instruction], results: Sequence[View]) -> list[Instruction]:
    live, kept = {view.buffer for view in results}, []
    for instruction in reversed(instructions):
        if instruction.views[0].buffer in live:
            live.update(view.buffer for view in instruction.views)
            kept.append(instruction)
    return kept[::-1]


def _placed(
    instructions: Sequence[Instruction], sizes: dict[int, int], given: Sequence[int], results: Sequence[View]
) -> tuple[dict[int, int], int]:
    """Where each buffer starts, and the arena's size. A dead buffer's place is used again, while it is in the cache."""
    starts, end, free = {}, 0, dict[int, list[int]]()
    for buffer in given:
        starts[buffer], end = end, end + sizes[buffer]
    last_use = {view.buffer: step for step, instruction in enumerate(instructions) for view in instruction.views}
    last_use |= {view.buffer: len(instructions) for view in results}
    for step, instruction in enumerate(instructions):
        if (written := instruction.views[0].buffer) not in starts:
            if free.get(sizes[written]):
                starts[written] = free[sizes[written]].pop()
            else:
                starts[written] = end + -end % _LINE
                end = starts[written] + sizes[written]
        for buffer in {view.buffer for view in instruction.views}:
            if buffer not in starts:
                raise Unsupported("it reads memory that it has not written")
            if last_use[buffer] == step:
                free.setdefault(sizes[buffer], []).append(starts[buffer])
    return starts, end


@functools.cache
def _interpreter() -> Any:
    (address,) = loader.addresses([Kernel("tape.interpreter.run", {})])
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(address)


class Program:
    """The first of the `given` buffers holds the constants. Each call fills the others from its tensors."""

    def __init__(
        self,
        instructions: Sequence[Instruction],
        sizes: dict[int, int],
        constants: Sequence[float],
        given: Sequence[int],
        results: Sequence[View | None],
    ) -> None:
        present = [view for view in results if view is not None]
        instructions = _needed(instructions, present)
        starts, self._size = _placed(instructions, sizes, given, present)
        words: list[int] = []
        for operation, views in instructions:
            views = *views, *views[-1:] * (4 - len(views))
            counts, steps = zip(*_loops(views, views[operation is Operation.ADD_TO]), strict=True)
            words += operation, *counts
            for view, own in zip(views, zip(*steps, strict=True), strict=True):
                words += starts[view.buffer] + view.offset, *own
        self._words, self._count = (ctypes.c_int64 * len(words))(*words), len(instructions)
        self._constants = torch.tensor(constants, dtype=torch.float64, device="cpu")
        self._given = sum(sizes[buffer] for buffer in given)
        self._results = [view and (view.shape, view.strides, starts[view.buffer] + view.offset) for view in results]
        self._run = _interpreter()

    def __call__(self, *flat: Tensor) -> list[Any]:
        """The tensors have one axis and no gradient. The kernel touches only the arena, which the results view."""
        arena = self._constants.new_empty(self._size)
        if torch.cat((self._constants, *flat), out=arena[: self._given]).numel() != self._given:
            raise ValueError("these are not the tensors that the rule was recorded for")
        self._run(self._words, self._count, arena.data_ptr())
        return [layout and arena.as_strided(*layout) for layout in self._results]
