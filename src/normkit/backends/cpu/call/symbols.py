"""The C functions that compiled code may call, by name."""

import ctypes
import sys
from typing import Any

import torch

from normkit import internals

_PYTHON = """
    Py_DecRef Py_IncRef PyBytes_FromStringAndSize PyDict_Copy PyDict_GetItem PyDict_New PyDict_Next PyDict_SetItem
    PyDict_Size PyErr_Clear PyErr_NoMemory PyEval_RestoreThread PyEval_SaveThread PyFloat_AsDouble PyLong_AsLongLong
    PyErr_ExceptionMatches PyObject_GenericGetDict PyObject_RichCompareBool PyObject_Vectorcall PyTuple_New
"""
_TORCH = """
    aoti_torch_delete_tensor_object aoti_torch_empty_strided aoti_torch_get_storage_offset aoti_torch_get_storage_size
    torch_get_num_threads torch_parallel_for
"""
_DLPACK_MAJOR_VERSION = 1


class _ExchangeHeader(ctypes.Structure):
    """The start of DLPack's table of functions, which is the same in every version."""

    _fields_ = (("major", ctypes.c_uint32), ("minor", ctypes.c_uint32), ("earlier_table", ctypes.c_void_p))


class _ExchangeTable(ctypes.Structure):
    _fields_ = (
        ("header", _ExchangeHeader),
        ("owning_functions", ctypes.c_void_p * 3),
        ("dltensor_from_py_object_no_sync", ctypes.c_void_p),
    )


def _dlpack_function() -> int | None:
    """A table of another major version may lead to an earlier one."""
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = torch.Tensor.__dlpack_c_exchange_api__
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    while table and (header := _ExchangeHeader.from_address(table)).major != _DLPACK_MAJOR_VERSION:
        table = header.earlier_table
    if not table:
        raise LookupError(f"this release of torch has no DLPack table of version {_DLPACK_MAJOR_VERSION}")
    return _ExchangeTable.from_address(table).dltensor_from_py_object_no_sync


def addresses() -> dict[str, int]:
    """Raises unless every one is there."""
    python, library = ctypes.pythonapi, internals.c_library()
    functions = {name: getattr(python, name) for name in _PYTHON.split()}
    functions |= {name: getattr(library, name) for name in _TORCH.split()}
    functions |= {name: getattr(python, f"PyMem_Raw{name.title()}") for name in ("calloc", "free", "malloc")}
    functions["wrap_tensor"] = internals.c_wrapper()
    functions["madvise"] = ctypes.CDLL(None).madvise if sys.platform == "linux" else python.Py_IsInitialized  # unused
    found: dict[str, Any] = {name: ctypes.cast(function, ctypes.c_void_p).value for name, function in functions.items()}
    found["dltensor_from_py_object"] = _dlpack_function()
    if null := [name for name, address in found.items() if not address]:
        raise LookupError(f"the C function {null[0]} is null in this release of torch")
    return found
