"""A remembered call, made again by compiled code: `y = take(module, args, kwargs)`, or None if a guard fails.

The builtin's `self` is a tuple with the fields of `records.SHORTCUT`. `ops/shortcuts.py` says what they mean.
"""

from normkit.backends.cpu.call import cpython, records
from normkit.backends.cpu.call.arguments import words_at
from normkit.backends.cpu.call.cpython import Object, Words
from normkit.backends.cpu.call.records import DONE, RAISED, REFUSED
from normkit.backends.cpu.simd.functions import helper, routine
from normkit.backends.cpu.simd.memory import prefetch_line
from normkit.backends.cpu.simd.record import WORD, WORDS, Record, RecordType, at_address, in_order, on_stack

ARGUMENTS = WORD, WORDS, WORD  # those of a builtin with METH_FASTCALL

_shortcut_at = at_address(RecordType(in_order(dict.fromkeys(records.SHORTCUT, WORD))))
_DICT_BYTES = dict.__basicsize__
_EQUAL = 2  # Py_EQ
_three_words, _new_list = on_stack(WORDS, 3), on_stack(WORDS, 1 + len(records.OPERANDS))


@routine
def prefetch_items(values: Object) -> None:
    for index in range(0, cpython.tuple_size(values), 8):
        prefetch_line(cpython.items_of(values) + 8 * index)


@routine
def prefetch_entries(table: Object) -> None:
    """A dict ends in the pointers to its two arrays."""
    pointers = words_at(table + _DICT_BYTES - 16)
    for offset in range(0, 24 * cpython.dict_size(table), 64):
        prefetch_line(pointers[0] + offset + 32)
        prefetch_line((pointers[1] or pointers[0]) + offset)


@helper
def prefetch_guards(shortcut: Record, attributes: Object) -> None:
    """Each guard lies behind a few pointers. Asking for them level by level overlaps the waits for memory."""
    prefetch_items(shortcut.tables)
    prefetch_items(shortcut.questions)
    prefetch_items(shortcut.items)
    prefetch_items(shortcut.operand_questions)
    prefetch_line(shortcut.operands + _DICT_BYTES - 16)
    for index in range(cpython.tuple_size(shortcut.tables)):
        prefetch_line(cpython.tuple_item(shortcut.tables, index))
        prefetch_line(cpython.tuple_item(shortcut.tables, index) + _DICT_BYTES - 16)
    for index in range(cpython.tuple_size(shortcut.questions)):
        prefetch_line(cpython.tuple_item(shortcut.questions, index))
    prefetch_entries(attributes)
    prefetch_entries(shortcut.operands)
    for index in range(cpython.tuple_size(shortcut.tables)):
        prefetch_entries(cpython.tuple_item(shortcut.tables, index))


@helper
def tables_hold(shortcut: Record, attributes: Object) -> bool:
    """Whether the dicts hold the very keys and values that they did. In `items`, `nothing` follows those of each."""
    position, key, value = _three_words(), _three_words(), _three_words()
    expected, index = words_at(cpython.items_of(shortcut.items)), 0
    for number in range(-1, cpython.tuple_size(shortcut.tables)):
        table, position[0] = attributes if number < 0 else cpython.tuple_item(shortcut.tables, number), 0
        for _ in range(cpython.dict_size(table)):
            cpython.next_item(table, position, key, value)
            if key[0] != expected[index] or (
                value[0] != expected[index + 1] and expected[index + 1] != shortcut.nothing
            ):
                return False
            index += 2
        if expected[index] != shortcut.nothing:
            return False
        index += 1
    return True


@routine
def answers_hold(shortcut: Record, questions: Object, operands: Object) -> int:
    """DONE, REFUSED, or RAISED after Ctrl-C. With `operands`, each question's first argument names one of them."""
    passed = _three_words()
    for index in range(0, cpython.tuple_size(questions), 4):
        question = words_at(cpython.items_of(questions) + 8 * index)
        passed[0], passed[1] = cpython.dict_item(operands, question[1]) if operands else question[1], question[2]
        count = int(question[1] != shortcut.nothing) + int(question[2] != shortcut.nothing)
        answer = cpython.call_with(question[0], passed, count, 0)
        is_same = answer == question[3]
        if answer and not is_same and cpython.type_of(answer) == cpython.type_of(question[3]) == shortcut.int_type:
            is_same = cpython.are_equal(answer, question[3], _EQUAL) == 1
        cpython.release(answer)
        if not is_same:
            if answer == 0 and not cpython.error_matches(shortcut.error_type):
                return RAISED
            cpython.clear_error()  # a question may fail for a sparse input
            return REFUSED
    return DONE


@helper
def add_inputs(shortcut: Record, x: Object, kwargs: Object, operands: Object) -> int:
    """A keyword for which `nothing` is expected is an operand."""
    position, key, value = _three_words(), _three_words(), _three_words()
    expected, position[0] = words_at(cpython.items_of(shortcut.keywords)), 0
    if 2 * cpython.dict_size(kwargs) != cpython.tuple_size(shortcut.keywords):
        return REFUSED
    for index in range(0, cpython.tuple_size(shortcut.keywords), 2):
        cpython.next_item(kwargs, position, key, value)
        is_operand = expected[index + 1] == shortcut.nothing
        if key[0] != expected[index] or not (is_operand or value[0] == expected[index + 1]):
            return REFUSED
        if is_operand and cpython.set_dict_item(operands, key[0], value[0]) != 0:
            return RAISED
    return RAISED if cpython.set_dict_item(operands, shortcut.x_name, x) != 0 else DONE


@helper
def finish(shortcut: Record, operands: Object, results: Object) -> Object:
    """y, or y and h, with their derivative."""
    passed, count = _new_list(), cpython.tuple_size(shortcut.needs_grad)
    if count == 0:
        passed[0] = results
        return cpython.call_with(shortcut.finish, passed, 1, 0)
    call = passed[0] = cpython.new_tuple(3)
    if call == 0:
        return 0
    items = words_at(cpython.items_of(call))
    items[0], items[1], items[2] = shortcut.saving, operands, results
    for index in range(3):
        cpython.retain(items[index])
    for index in range(count):
        passed[1 + index] = cpython.dict_item(operands, cpython.tuple_item(shortcut.needs_grad, index))
    outputs = cpython.call_with(shortcut.finish, passed, 1 + count, 0)
    cpython.release(call)
    return outputs


@helper
def check(shortcut: Record, arguments: Words, attributes: Object, operands: Object) -> int:
    status = answers_hold(shortcut, shortcut.questions, 0) if tables_hold(shortcut, attributes) else REFUSED
    if status == DONE:
        status = add_inputs(shortcut, cpython.tuple_item(arguments[1], 0), arguments[2], operands)
    return answers_hold(shortcut, shortcut.operand_questions, operands) if status == DONE else status


def take(fields: Object, arguments: Words, _count: int) -> Object:
    shortcut, passed = _shortcut_at(cpython.items_of(fields)), _three_words()
    status, outputs = REFUSED, 0
    if cpython.type_of(arguments[0]) == shortcut.module_type and cpython.tuple_size(arguments[1]) == 1:
        attributes = cpython.attributes_of(arguments[0], 0)
        prefetch_guards(shortcut, attributes)
        operands = cpython.copy_dict(shortcut.operands)
        status = check(shortcut, arguments, attributes, operands) if operands else RAISED
        if status == DONE:
            passed[0], passed[1], passed[2] = shortcut.options, operands, shortcut.needs_grad
            results = cpython.call_with(shortcut.launcher, passed, 3, 0)
            if results == shortcut.none:
                status = REFUSED
            elif results:
                outputs = finish(shortcut, operands, results)
            cpython.release(results)
        cpython.release(operands)
        cpython.release(attributes)
    if status == REFUSED:
        cpython.retain(shortcut.none)
        return shortcut.none
    return outputs
