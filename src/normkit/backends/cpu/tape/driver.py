"""A whole call of a recorded rule: the channelwise passes, with the tape played between them.

The arena begins with the program's constants, the moments and the rule's tensors. In backward, the tables' gradients
follow. Backward plays the rule again, since keeping all of its results could cost more than a small plane does.
"""

from numba import types

from normkit.backends.cpu.call import cpython, records
from normkit.backends.cpu.call.arguments import (
    SLACK,
    Arguments,
    aligned,
    allocate,
    doubles_at,
    floats_at,
    free,
    plan_at,
    words_at,
)
from normkit.backends.cpu.call.records import DONE, OUT_OF_MEMORY, REFUSED
from normkit.backends.cpu.call.tensors import dtype_of, slot_of
from normkit.backends.cpu.channelwise import schedule
from normkit.backends.cpu.simd.formats import BFLOAT16, FLOAT16
from normkit.backends.cpu.simd.functions import helper, routine
from normkit.backends.cpu.simd.memory import Pointer, load, store
from normkit.backends.cpu.simd.record import (
    WORD,
    Record,
    RecordType,
    address_of,
    at_address,
    call_at,
    copy_bytes,
    in_order,
)
from normkit.backends.cpu.simd.vector import LANES
from normkit.backends.cpu.tape.interpreter import interpret
from normkit.backends.cpu.tape.program import HEADER
from normkit.spec.operands import ARGUMENTS as TENSORS
from normkit.spec.options import Tape

SIGNATURE = schedule.SIGNATURE

_program_at = at_address(RecordType(in_order(dict.fromkeys(HEADER, WORD))))
_bfloat16_at, _float16_at = at_address(types.CPointer(BFLOAT16)), at_address(types.CPointer(FLOAT16))
_FORWARD, _BACKWARD = Tape._fields.index("forward"), Tape._fields.index("backward")
_HEADER_BYTES, _MOST_TENSORS = 8 * len(HEADER), len(TENSORS)
_SIZES, _GRADIENTS = HEADER.index("argument_0_size"), HEADER.index("dargument_0")
_TENSOR_SLOTS, _GRADIENT_SLOTS = records.OPERANDS.index("argument_0"), records.OPERANDS.index("dargument_0")
# As DLPack has them: one lane, the bits, and the kind.
_INT64, _FLOAT32, _FLOAT64, _BFLOAT16 = 0x14000, 0x12002, 0x14002, 0x11004


@routine
def convert(target: Pointer, source: Pointer, count: int) -> None:
    for index in range(0, count, LANES):
        store(target, index, count - index, load(source, index, count - index))


@helper
def is_recorded_for(program: Record, args: Arguments) -> bool:
    matches = program.sets == args.sets and program.features == args.features
    for index in range(_MOST_TENSORS):
        matches &= slot_of(args, _TENSOR_SLOTS + index).span == words_at(address_of(program))[_SIZES + index]
    return matches


@helper
def read_tensors(args: Arguments, start: int) -> None:
    for index in range(_MOST_TENSORS):
        slot, values = slot_of(args, _TENSOR_SLOTS + index), doubles_at(start)
        if dtype_of(slot) == _FLOAT32:
            convert(values, floats_at(slot.data), slot.span)
        elif dtype_of(slot) == _FLOAT64:
            convert(values, doubles_at(slot.data), slot.span)
        elif dtype_of(slot) == _BFLOAT16:
            convert(values, _bfloat16_at(slot.data), slot.span)
        elif dtype_of(slot) == _INT64:
            for element in range(slot.span):
                values[element] = words_at(slot.data)[element]
        else:
            convert(values, _float16_at(slot.data), slot.span)
        start += 8 * slot.span


@helper
def write_gradients(args: Arguments, program: Record, arena: int) -> None:
    for index in range(_MOST_TENSORS):
        slot = slot_of(args, _GRADIENT_SLOTS + index)
        values = doubles_at(arena + 8 * words_at(address_of(program))[_GRADIENTS + index])
        if dtype_of(slot) == _FLOAT32:
            convert(floats_at(slot.data), values, slot.span)
        elif dtype_of(slot) == _FLOAT64:
            convert(doubles_at(slot.data), values, slot.span)
        elif dtype_of(slot) == _BFLOAT16:
            convert(_bfloat16_at(slot.data), values, slot.span)
        else:
            convert(_float16_at(slot.data), values, slot.span)


@helper
def point_at_tables(args: Arguments, program: Record, arena: int) -> None:
    """The passes find them among the operands."""
    args.centre_data, args.centre_step_0 = arena + 8 * program.centre, program.centre_step
    args.scale_data, args.scale_step_0 = arena + 8 * program.scale, program.scale_step
    args.shift_data, args.shift_step_0 = arena + 8 * program.shift, program.shift_step
    args.floor_data, args.floor_step_0 = arena + 8 * program.floor, program.floor_step
    args.dx_factor_data, args.dx_factor_step_0 = arena + 8 * program.dx_factor, program.dx_factor_step
    args.dx_offset_data, args.dx_offset_step_0 = arena + 8 * program.dx_offset, program.dx_offset_step
    first, size = arena + 8 * (program.constants + program.inputs), 8 * args.sets * args.features
    args.dcentre_data, args.dscale_data = first, first + size
    args.dshift_data, args.dfloor_data = first + 2 * size, first + 3 * size


@routine
def run_pass(args: Arguments, index: int) -> int:
    whole = args.plan
    if whole.passes[index] == 0:
        return DONE
    args.plan = plan_at(whole.passes[index])
    status = call_at(args.plan.driver, args)
    args.plan = whole
    return status


@helper
def find_inputs(args: Arguments, program: Record, inputs: int) -> int:
    """The result `statistics`, if it is wanted, keeps them for backward and for a repeat."""
    kept = args.statistics_data
    if args.plan.passes[0] == 0:
        copy_bytes(inputs, kept, 8 * program.inputs)
        return DONE
    args.statistics_data = inputs
    status = run_pass(args, 0)
    read_tensors(args, inputs + 8 * 3 * args.sets * args.features)
    copy_bytes(kept, inputs, 8 * program.inputs if kept else 0)
    return status


@helper
def play(args: Arguments, program: Record, arena: int) -> int:
    constants = address_of(program) + _HEADER_BYTES
    instructions = words_at(constants + 8 * program.constants)
    copy_bytes(arena, constants, 8 * program.constants)
    point_at_tables(args, program, arena)
    status = find_inputs(args, program, arena + 8 * program.constants)
    for index in range(1, 3 if args.dy_data else 2):
        if status == DONE:
            first, end = (0, program.turn) if index == 1 else (program.turn, program.end)
            interpret(instructions, first, end, doubles_at(arena))
            status = run_pass(args, index)
    if status == DONE:
        write_gradients(args, program, arena)
        for update in range(program.updates if args.plan.last_step else 0):
            args.sets = program.tracked_sets
            args.statistics_data = arena + 8 * (program.tracked + update * 3 * args.sets * args.features)
            call_at(args.plan.last_step, args, args)  # which has no use for a tile
    return status


def run(args: Arguments) -> int:
    program = _program_at(cpython.contents_of(cpython.tuple_item(args.tape, _BACKWARD if args.dy_data else _FORWARD)))
    if not is_recorded_for(program, args):
        return REFUSED
    memory = allocate(8 * program.arena + SLACK)
    if memory == 0:
        return OUT_OF_MEMORY
    status = play(args, program, aligned(memory))
    free(memory)
    return status
