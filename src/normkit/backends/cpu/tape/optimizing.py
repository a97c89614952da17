"""Fewer instructions for the same results. With many planes each is a pass over memory."""

from collections import Counter
from collections.abc import Sequence

from normkit.backends.cpu.tape.instructions import NOTHING, ONE, Instruction, Operation, View


def needed(instructions: Sequence[Instruction], results: Sequence[View]) -> list[Instruction]:
    live, kept = {view.buffer for view in results}, []
    for instruction in reversed(instructions):
        if instruction.views[0].buffer in live:
            live.update(view.buffer for view in instruction.views)
            kept.append(instruction)
    return kept[::-1]


def with_products_merged(instructions: Sequence[Instruction], results: Sequence[View]) -> list[Instruction]:
    """A product that only one sum reads is computed by that sum."""
    uses = Counter(view.buffer for view in (*results, *[view for each in instructions for view in each.views]))
    last_write = {each.views[0].buffer: step for step, each in enumerate(instructions)}
    products: dict[View, tuple[View, View]] = {}
    merged = []
    for step, instruction in enumerate(instructions):
        result, *operands = instruction.views
        if instruction.operation in (Operation.MULTIPLY_ADD, Operation.ADD_TO) and operands[1].is_constant(ONE):
            first, _, *rest = operands
            if first in products:
                operands = [*products[first], *rest]
            elif rest and rest[0] in products:
                operands = [*products[rest[0]], first]
        if instruction.operation is Operation.MULTIPLY_ADD and operands[2].is_constant(NOTHING):
            stay_the_same = all(last_write.get(view.buffer, -1) < step for view in operands)
            if uses[result.buffer] == 2 and stay_the_same:
                products[result] = operands[0], operands[1]
        merged.append(instruction._replace(views=(result, *operands)))
    return needed(merged, results)
