"""CPython's C functions, for compiled code. An object is its address, and 0 means that an exception is set."""

from typing import Any

from numba import types

from normkit.kernels.cpu.simd.functions import external, helper, routine
from normkit.kernels.cpu.simd.record import WORD, WORDS

Object = int
Words = Any  # for annotations

retain = external("Py_IncRef", types.void, WORD)
release = external("Py_DecRef", types.void, WORD)  # also takes 0
clear_error = external("PyErr_Clear", types.void)
raise_memory_error = external("PyErr_NoMemory", WORD)
unlock = external("PyEval_SaveThread", WORD)
relock = external("PyEval_RestoreThread", types.void, WORD)

# These return a new reference.
_type_of = external("PyObject_Type", WORD, WORD)
attribute = external("PyObject_GetAttr", WORD, WORD, WORD)
call_with_one = external("PyObject_CallOneArg", WORD, WORD, WORD)
call_with = external("PyObject_Vectorcall", WORD, WORD, WORDS, WORD, WORD)  # (function, arguments, count, keywords)
new_bytes = external("PyBytes_FromStringAndSize", WORD, WORDS, WORD)
new_dict = external("PyDict_New", WORD)
_new_int = external("PyLong_FromLongLong", WORD, WORD)
_new_tuple = external("PyTuple_New", WORD, WORD)

# These return a borrowed one.
dict_item = external("PyDict_GetItem", WORD, WORD, WORD)  # 0, with no exception, if there is none
next_item = external("PyDict_Next", types.int32, WORD, WORDS, WORDS, WORDS)
tuple_item = external("PyTuple_GetItem", WORD, WORD, WORD)

as_float = external("PyFloat_AsDouble", types.float64, WORD)
as_int = external("PyLong_AsLongLong", WORD, WORD)
is_true = external("PyObject_IsTrue", types.int32, WORD)
tuple_size = external("PyTuple_Size", WORD, WORD)
_set_dict_item = external("PyDict_SetItem", types.int32, WORD, WORD, WORD)
_set_tuple_item = external("PyTuple_SetItem", types.int32, WORD, WORD, WORD)


@helper
def type_of(value: Object) -> Object:
    """Borrowed."""
    kind = _type_of(value)
    release(kind)
    return kind


@helper
def look_up(table: Object, key: Object) -> int:
    """In a dict of natural numbers. −1 if there is none."""
    found = dict_item(table, key)
    return as_int(found) if found else -1


@helper
def hand_over(owner: Object, key: Object, value: Object) -> bool:
    """Moves a new reference, or 0, into a dict. False if an exception is set."""
    is_stored = value != 0 and _set_dict_item(owner, key, value) == 0
    release(value)
    return is_stored


@routine
def new_tuple_of(values: Words, count: int) -> Object:
    result = _new_tuple(count)
    for index in range(count if result else 0):
        item = _new_int(values[index])
        if item == 0:
            release(result)
            return 0
        _set_tuple_item(result, index, item)
    return result
