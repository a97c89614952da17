"""Laying out a tape's buffers in one arena, and its instructions as the words that the interpreter reads."""

import struct
from collections.abc import Mapping, Sequence

from normkit.backends.cpu.tape.instructions import CONSTANTS, Instruction, Operation, Unsupported, View
from normkit.backends.cpu.tape.optimizing import needed, with_products_merged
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


def _placed(
    instructions: Sequence[Instruction], sizes: dict[int, int], given: Sequence[int], results: Sequence[View]
) -> tuple[dict[int, int], int]:
    """Where each buffer starts, and the arena's size. A dead buffer's place is used again, while it is in the cache."""
    starts, end, free = {}, 0, dict[int, list[int]]()
    for buffer in given:
        starts[buffer], end = end, end + sizes[buffer]
    last_use = {view.buffer: step for step, instruction in enumerate(instructions) for view in instruction.views}
    last_use |= {view.buffer: len(instructions) for view in results} | {CONSTANTS: len(instructions)}
    for step, instruction in enumerate(instructions):
        result, *operands = instruction.views
        if any(view.buffer not in starts for view in operands):
            raise Unsupported("it reads memory that it has not written")
        dying = {view.buffer for view in instruction.views if last_use[view.buffer] == step}
        if result.buffer not in starts:
            size = sizes[result.buffer]
            if overwritten := [each for each in dying if sizes[each] == size and _is_in_step(each, result, operands)]:
                starts[result.buffer] = starts[overwritten[0]]
                dying.remove(overwritten[0])
            elif free.get(size):
                starts[result.buffer] = free[size].pop()
            else:
                starts[result.buffer] = end + -end % _LINE
                end = starts[result.buffer] + size
        for buffer in dying:
            free.setdefault(sizes[buffer], []).append(starts[buffer])
    return starts, end


def _is_in_step(buffer: int, result: View, operands: Sequence[View]) -> bool:
    """Whether each element of the buffer is read only for the result's element in the same place."""
    return buffer != result.buffer and all(view[1:] == result[1:] for view in operands if view.buffer == buffer)


def assembled(
    instructions: Sequence[Instruction],
    sizes: dict[int, int],
    constants: Sequence[float],
    given: Sequence[int],
    results: Mapping[str, View],
    facts: Mapping[str, int],
) -> bytes:
    """The HEADER, the constants and the instructions, of which those from `turn` on are the derivative.

    The `given` buffers lie at the start of the arena, in that order. The first holds the constants.
    """
    constants = [*constants, *[0.0] * (-len(constants) % _LINE)]  # so that the moments begin on a line
    wanted, sizes = [*results.values()], sizes | {CONSTANTS: len(constants)}
    instructions = with_products_merged(needed(instructions, wanted), wanted)
    starts, size = _placed(instructions, sizes, given, wanted)
    turn = sum(not instruction.is_derivative for instruction in instructions)
    header = {**facts, "arena": size, "constants": len(constants), "turn": turn, "end": len(instructions)}
    for name, view in results.items():
        header |= {name: starts[view.buffer] + view.offset, f"{name}_step": view.strides[0] if view.strides else 0}
    words: list[int] = []
    for operation, views, _ in instructions:
        views = *views, *views[-1:] * (4 - len(views))
        counts, steps = zip(*_loops(views, _leader(operation, views)), strict=True)
        words += operation, *counts
        for view, own in zip(views, zip(*steps, strict=True), strict=True):
            words += starts[view.buffer] + view.offset, *own
    fields = [header.get(name, 0) for name in HEADER]
    return struct.pack(f"{len(fields)}q{len(constants)}d{len(words)}q", *fields, *constants, *words)


def _leader(operation: Operation, views: Sequence[View]) -> View:
    """The one in whose order the loops go. For a sum that is the factor that covers most memory."""
    return max(views[1:3], key=lambda view: sum(map(bool, view.strides))) if operation is Operation.ADD_TO else views[0]
