"""Running the instructions of `program.py`."""

from normkit.backends.cpu.simd.functions import helper, routine
from normkit.backends.cpu.simd.memory import Pointer, advance, load, store, valid_lanes
from normkit.backends.cpu.simd.vector import LANES, Vector, square_root, total, where, wide
from normkit.backends.cpu.tape.instructions import Operation
from normkit.backends.cpu.tape.program import AXES, INSTRUCTION_WORDS, VIEW_WORDS

MULTIPLY_ADD, DIVIDE, ROOT, EXPONENTIAL, LESS, AT_MOST, EQUAL, WHERE, ADD_TO = map(int, Operation)
_BEYOND_RANGE, _HALVINGS, _TERMS = 768.0, 10, 18

Row = tuple[Pointer, int]  # its start, and its step


@helper
def exponential(x: Vector) -> Vector:
    """The Taylor series of a small share of x, squared again and again. It keeps 13 digits."""
    small = where(x < -_BEYOND_RANGE, -_BEYOND_RANGE, where(x > _BEYOND_RANGE, _BEYOND_RANGE, x)) * 0.5**_HALVINGS
    result = wide(1.0)
    for term in range(_TERMS, 0, -1):
        result = result * small * (1 / term) + 1.0
    for _ in range(_HALVINGS):
        result *= result
    return result


@helper
def row_of(instruction: Pointer, operand: int, arena: Pointer, first: int, second: int, third: int) -> Row:
    view = advance(instruction, 1 + AXES + operand * VIEW_WORDS)
    return advance(arena, view[0] + first * view[1] + second * view[2] + third * view[3]), view[4]


@helper
def values_at(row: Row, index: int, lanes: int) -> Vector:
    start, step = row
    return load(start, index, lanes) if step else wide(start[0])


@helper
def run_row(operation: int, length: int, result: Row, a: Row, b: Row, c: Row) -> None:
    (target, step), added = result, wide(0.0)
    for index in range(0, length, LANES):
        lanes = length - index
        values, others = values_at(a, index, lanes), values_at(b, index, lanes)
        if operation == MULTIPLY_ADD:
            values = values * others + values_at(c, index, lanes)
        elif operation == ADD_TO:
            if step == 0:
                added += where(valid_lanes(None, 0, lanes), values * others, 0.0)
                continue
            values = values * others + load(target, index, lanes)
        elif operation == WHERE:
            values = where(values > 0.0, others, values_at(c, index, lanes))
        elif operation == DIVIDE:
            values /= others
        elif operation == ROOT:
            values = square_root(values)
        elif operation == EXPONENTIAL:
            values = exponential(values)
        elif operation == LESS:
            values = where(values < others, wide(1.0), 0.0)
        else:
            is_at_least = where(values >= others, wide(1.0), 0.0) if operation == EQUAL else wide(1.0)
            values = where(values <= others, is_at_least, 0.0)
        store(target, index, lanes, values)
    if operation == ADD_TO and step == 0:
        target[0] += total(added)


@routine
def interpret(instructions: Pointer, first: int, end: int, arena: Pointer) -> None:
    """On one thread. Sharing each instruction was slower, since the tables then go back and forth between cores."""
    for number in range(first, end):
        own = advance(instructions, number * INSTRUCTION_WORDS)
        for i in range(own[1]):
            for j in range(own[2]):
                for k in range(own[3]):
                    result, a = row_of(own, 0, arena, i, j, k), row_of(own, 1, arena, i, j, k)
                    run_row(own[0], own[4], result, a, row_of(own, 2, arena, i, j, k), row_of(own, 3, arena, i, j, k))
