"""A list of instructions on strided views of one arena of float64 numbers."""

import bisect
import enum
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from normkit.spec.operands import ARGUMENTS, RULE_TABLES, THROUGH_MOMENTS

# What a program is for, and then where in the arena each of its results starts.
_TABLES = [row.name for row in (*RULE_TABLES, *THROUGH_MOMENTS)]
HEADER = (
    *("sets", "features", "inputs", *(f"{row.name}_size" for row in ARGUMENTS)),
    *("updates", "tracked_sets"),  # `tracked` is (updates, 3, tracked_sets, features)
    *("arena", "constants", "turn", "end"),
    *("tracked", *_TABLES, *(f"{name}_step" for name in _TABLES), *(f"d{row.name}" for row in ARGUMENTS)),
)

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


def _needed(instructions: Sequence[Instruction], results: Sequence[View]) -> list[int]:
    live, kept = {view.buffer for view in results}, []
    for step, instruction in reversed([*enumerate(instructions)]):
        if instruction.views[0].buffer in live:
            live.update(view.buffer for view in instruction.views)
            kept.append(step)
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


def assembled(
    instructions: Sequence[Instruction],
    turn: int,
    sizes: dict[int, int],
    constants: Sequence[float],
    given: Sequence[int],
    results: Mapping[str, View],
    facts: Mapping[str, int],
) -> bytes:
    """The HEADER, the constants and the instructions. Those before `turn` give the tables, and the rest the derivative.

    The `given` buffers lie at the start of the arena, in that order. The first holds the constants.
    """
    steps = _needed(instructions, [*results.values()])
    needed = [instructions[step] for step in steps]
    starts, size = _placed(needed, sizes, given, [*results.values()])
    header = {"arena": size, "constants": len(constants), "turn": bisect.bisect_left(steps, turn), "end": len(steps)}
    for name, view in results.items():
        header |= {name: starts[view.buffer] + view.offset, f"{name}_step": view.strides[0] if view.strides else 0}
    words: list[int] = []
    for operation, views in needed:
        views = *views, *views[-1:] * (4 - len(views))
        counts, strides = zip(*_loops(views, views[operation is Operation.ADD_TO]), strict=True)
        words += operation, *counts
        for view, own in zip(views, zip(*strides, strict=True), strict=True):
            words += starts[view.buffer] + view.offset, *own
    fields = [(header | dict(facts)).get(name, 0) for name in HEADER]
    return struct.pack(f"{len(fields)}q{len(constants)}d{len(words)}q", *fields, *constants, *words)
