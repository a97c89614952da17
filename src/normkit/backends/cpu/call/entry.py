"""A whole call in compiled code: `results = builtin(options, operands, needs_grad)`.

It reads the options and the operands, finds the plan for their kinds, allocates the results and runs the plan's driver.
Whatever it cannot serve it refuses by returning None, with nothing changed, and Python then names the cause.

Every reference that it makes goes into the dict of results at once, so that one release frees them all.
"""

import math

from numba import types

from normkit.backends.cpu.call import cpython, geometry, records
from normkit.backends.cpu.call.arguments import Arguments, count_workers, doubles_at, plan_at, record_type, words_at
from normkit.backends.cpu.call.cpython import Object, Words
from normkit.backends.cpu.call.geometry import ANY, BROADCAST, INPUT, axes_on_stack
from normkit.backends.cpu.call.records import (
    CONSTANT,
    DONE,
    IS_UPDATED,
    OUT_OF_MEMORY,
    RAISED,
    REAL,
    REFUSED,
    SHAPE,
    TAPE,
)
from normkit.backends.cpu.call.tensors import (
    Slot,
    dtype_of,
    extent_of,
    holds_its_values,
    item_size,
    new_tensor,
    one_word,
    prefer_huge_pages,
    rank_of,
    slot_of,
    view,
)
from normkit.backends.cpu.simd.functions import external, helper
from normkit.backends.cpu.simd.record import (
    WORD,
    WORDS,
    Record,
    RecordType,
    address_of,
    at_address,
    call_at,
    copy_bytes,
    in_order,
    on_stack,
)
from normkit.backends.cpu.tuning import ELEMENTS_PER_WORKER, FEW_ROWS

ARGUMENTS = WORD, WORDS, WORD  # those of a builtin with METH_FASTCALL

_LIMITS = {"lowest": types.float64, "highest": types.float64}
_context_at = at_address(RecordType(in_order(dict.fromkeys(records.CONTEXT, WORD))))
_option_at = at_address(RecordType(in_order(dict.fromkeys(records.OPTION, WORD) | _LIMITS)))
_result_at = at_address(RecordType(in_order(dict.fromkeys(records.RESULT, WORD))))
_OPTION_BYTES, _RESULT_BYTES = 8 * len(records.OPTION), 8 * len(records.RESULT)

_new_call = on_stack(record_type({}, {}), records.CALL_WORDS, zeroed=True)
_new_list = on_stack(WORDS, len(records.OPERANDS) + len(records.CALL))
_BIAS = records.OPERANDS.index("bias")
_count_threads = external("torch_get_num_threads", types.int32, WORDS)


@helper
def read_options(call: Arguments, context: Record, options: Object, key: Words) -> int:
    """Each goes into the call, and a constant also into the key. Gives their number there, or −1 for a bad one."""
    length = 0
    for index in range(context.option_count):
        option, value = _option_at(context.options + index * _OPTION_BYTES), cpython.tuple_item(options, index)
        target, kind = address_of(call) + 8 * option.word, cpython.type_of(value)
        if option.kind == CONSTANT:
            key[length] = words_at(target)[0] = cpython.index_in(context.constants, value)
            if key[length] < 0:
                return -1
            length += 1
        elif option.kind == TAPE:
            words_at(target)[0] = value
        elif option.kind == SHAPE:
            words_at(target)[0] = value
            for axis in range(cpython.tuple_size(value)):
                if cpython.type_of(cpython.tuple_item(value, axis)) != context.int_type:
                    return -1
        elif value == context.none and option.may_be_none:
            doubles_at(target)[0] = math.nan
        else:
            is_number = kind == context.int_type or (kind == context.float_type and option.kind == REAL)
            number = cpython.as_float(value) if is_number else math.nan
            if not option.lowest <= number <= option.highest:
                return -1
            doubles_at(target)[0] = number
            if option.kind != REAL:
                words_at(target)[0] = int(number)
    return length


@helper
def read_operands(call: Arguments, context: Record, operands: Object, roles: Words) -> int:
    """Each that is present goes into its slot. Gives their number, or −1 if one is no plain CPU tensor."""
    position, name, value, count = one_word(), one_word(), one_word(), 0
    position[0] = 0
    while cpython.next_item(operands, position, name, value):
        if value[0] != context.none:
            index = cpython.index_in(context.names, name[0])
            slot = slot_of(call, index)
            if index < 0 or not view(context, slot, value[0]):
                return -1
            slot.name, slot.role = name[0], words_at(context.roles)[index]
            roles[count] = slot.role
            count += 1
    return count


@helper
def check_operand(call: Arguments, context: Record, slot: Slot, results: Object) -> int:
    """One that cannot be read in place is replaced by a copy that can."""
    for attempt in range(2):
        if not geometry.has_its_shape(call, context, slot):
            return REFUSED
        if geometry.has_its_strides(call, context, slot) and holds_its_values(context, slot):
            return DONE
        if attempt == 1 or slot.role & IS_UPDATED:
            break
        arguments, dtype = _new_list(), dtype_of(slot)
        is_channels_last = extent_of(slot.role) == INPUT and call.channels_last
        arguments[0], arguments[1] = slot.name, slot.object
        copy = cpython.call_with(cpython.tuple_item(context.make_readable, is_channels_last), arguments, 2, 0)
        if not cpython.hand_over(results, slot.name, copy):
            return RAISED
        if not view(context, slot, copy) or dtype_of(slot) != dtype:
            break
    return REFUSED


@helper
def find_plan(context: Record, key: Words, length: int, arguments: Words) -> Object:
    """Borrowed: the plan's address, or None. Python makes it the first time, after checking the dtypes."""
    name = cpython.new_bytes(key, 8 * length)
    if name == 0:
        return 0
    plan = cpython.dict_item(context.plans, name)
    if plan == 0:
        passed = _new_list()
        passed[0], passed[1], passed[2], passed[3] = name, arguments[0], arguments[1], arguments[2]
        plan = cpython.call_with(context.make_plan, passed, 4, 0)
        cpython.release(plan)  # `plans` holds it now
    cpython.release(name)
    return plan


@helper
def add_result(call: Arguments, context: Record, result: Record, results: Object) -> bool:
    slot, owner, extent = slot_of(call, result.role), slot_of(call, result.owner), extent_of(result.role)
    shape, strides = axes_on_stack(), axes_on_stack()
    if extent == BROADCAST or extent == ANY:  # noqa: SIM109 (Numba would compile a loop)
        shape, rank = owner.shape, rank_of(owner)
    else:
        rank = geometry.expected_shape(call, context, extent, shape)
    geometry.dense_strides(rank, shape, extent == INPUT and call.channels_last != 0, strides)
    slot.role, slot.span = result.role, owner.span
    if not cpython.hand_over(results, result.name, new_tensor(slot, result.dtype, rank, shape, strides)):
        return False
    if extent == INPUT and context.advises_huge_pages:
        prefer_huge_pages(slot, call.elements)
    return True


@helper
def route_of(call: Arguments, context: Record) -> bool:
    """The one fact about the sizes that decides which kernels run: whether the rows are few, or the layout."""
    if context.by_rows:
        return call.rows < FEW_ROWS * call.workers and call.elements >= 2 * ELEMENTS_PER_WORKER and call.groups == 1
    return call.channels_last != 0 or call.positions == 1  # then only the channels have anything to vectorize


@helper
def exceeds_caches(call: Arguments, context: Record, roles: Words, count: int) -> bool:
    """Then the start of a result would be evicted before anyone could read it."""
    element_bytes = 0
    for index in range(count):
        element_bytes += item_size(slot_of(call, roles[index])) if extent_of(roles[index]) == INPUT else 0
    return element_bytes * call.elements >= context.streams_from


@helper
def serve(context: Record, arguments: Words, results: Object) -> int:
    call, key, roles, threads = _new_call(), _new_list(), _new_list(), one_word()
    length, count = read_options(call, context, arguments[0], key), read_operands(call, context, arguments[1], roles)
    if length < 0 or count < 0 or slot_of(call, 0).object == 0:
        return REFUSED
    if not geometry.measure_input(call, context, slot_of(call, 0)):
        return REFUSED
    for index in range(count):
        slot = slot_of(call, roles[index])
        status = check_operand(call, context, slot, results)
        if status != DONE:
            return status
        key[length + index] = slot.role | dtype_of(slot) << 32

    needs_grad, threads[0] = 0, 0
    for index in range(cpython.tuple_size(arguments[2])):
        needs_grad |= 1 << (cpython.index_in(context.names, cpython.tuple_item(arguments[2], index)) & 63)
    _count_threads(threads)
    call.workers = count_workers(threads[0], call.elements)
    key[length + count], key[length + count + 1] = needs_grad, route_of(call, context)
    found = find_plan(context, key, length + count + 2, arguments)
    if found == 0 or found == context.none:
        return REFUSED if found else RAISED

    plan = call.plan = plan_at(cpython.as_int(found))
    for index in range(plan.result_count):
        result = _result_at(plan.results + index * _RESULT_BYTES)
        roles[count + index] = result.role
        if not add_result(call, context, result, results):
            return RAISED
    if call.bias_copy_data:
        copy_bytes(call.bias_copy_data, call.bias_data, call.features * item_size(slot_of(call, _BIAS)))
    call.streams = exceeds_caches(call, context, roles, count + plan.result_count)
    if context.by_rows:
        geometry.arrange_rows(call, roles, count + plan.result_count)

    state = cpython.unlock() if call.elements >= ELEMENTS_PER_WORKER else 0
    status = call_at(plan.driver, call)
    if state:
        cpython.relock(state)
    return status


def enter(context_address: Object, arguments: Words, _count: int) -> Object:
    context, results = _context_at(cpython.as_int(context_address)), cpython.new_dict()
    status = serve(context, arguments, results) if results else RAISED
    if status == DONE:
        return results
    cpython.release(results)
    if status == REFUSED:
        cpython.clear_error()  # of a number too large to convert
        cpython.retain(context.none)
        return context.none
    return cpython.raise_memory_error() if status == OUT_OF_MEMORY else 0
