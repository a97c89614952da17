"""CPython's C functions, for compiled code. An object is its address, and 0 means that an exception is set."""

from typing import Any

from numba import types

from normkit.backends.cpu.simd.functions import external, helper, routine
from normkit.backends.cpu.simd.record import WORD, WORDS, at_address

Object = int
Words = Any  # for annotations

retain = external("Py_IncRef", types.void, WORD)
release = external("Py_DecRef", types.void, WORD)  # also takes 0
clear_error = external("PyErr_Clear", types.void)
error_matches = external("PyErr_ExceptionMatches", types.int32, WORD)
raise_memory_error = external("PyErr_NoMemory", WORD)
unlock = external("PyEval_SaveThread", WORD)
relock = external("PyEval_RestoreThread", types.void, WORD)

# These return a new reference.
call_with = external("PyObject_Vectorcall", WORD, WORD, WORDS, WORD, WORD)  # (function, arguments, count, keywords)
new_bytes = external("PyBytes_FromStringAndSize", WORD, WORDS, WORD)
new_dict = external("PyDict_New", WORD)
new_tuple = external("PyTuple_New", WORD, WORD)
copy_dict = external("PyDict_Copy", WORD, WORD)
attributes_of = external("PyObject_GenericGetDict", WORD, WORD, WORD)  # (object, 0)

# These return a borrowed one.
dict_item = external("PyDict_GetItem", WORD, WORD, WORD)  # 0, with no exception, if there is none
next_item = external("PyDict_Next", types.int32, WORD, WORDS, WORDS, WORDS)

as_float = external("PyFloat_AsDouble", types.float64, WORD)
as_int = external("PyLong_AsLongLong", WORD, WORD)
are_equal = external("PyObject_RichCompareBool", types.int32, WORD, WORD, types.int32)
dict_size = external("PyDict_Size", WORD, WORD)
set_dict_item = external("PyDict_SetItem", types.int32, WORD, WORD, WORD)


# These words of an object are read in place, as CPython's own macros do.
_TYPE, _SIZE, _ITEMS = object.__basicsize__ // 8 - 1, object.__basicsize__ // 8, tuple.__basicsize__ // 8
_BYTES = bytes.__basicsize__ - 1
_words_of = at_address(WORDS)


@helper
def type_of(value: Object) -> Object:
    return _words_of(value)[_TYPE]


@helper
def tuple_size(values: Object) -> int:
    return _words_of(values)[_SIZE]


@helper
def tuple_item(values: Object, index: int) -> Object:
    return _words_of(values)[_ITEMS + index]


@helper
def items_of(values: Object) -> int:
    """The address of a tuple's first item."""
    return values + 8 * _ITEMS


@helper
def contents_of(data: Object) -> int:
    """The address of the first of some `bytes`."""
    return data + _BYTES


@routine
def index_in(values: Object, value: Object) -> int:
    """Of that very object in a tuple, or −1."""
    for index in range(tuple_size(values)):
        if tuple_item(values, index) == value:
            return index
    return -1


@helper
def hand_over(owner: Object, key: Object, value: Object) -> bool:
    """Moves a new reference, or 0, into a dict. False if an exception is set."""
    is_stored = value != 0 and set_dict_item(owner, key, value) == 0
    release(value)
    return is_stored
