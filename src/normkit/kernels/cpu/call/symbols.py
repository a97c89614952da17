"""The C functions that compiled code may call, by name."""

import ctypes
import sys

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
_DESCRIBE = 5  # the word of `dltensor_from_py_object_no_sync` in DLPack's table of functions


def _dlpack_function(word: int) -> int:
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = torch.Tensor.__dlpack_c_exchange_api__
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    return int((ctypes.c_uint64 * (word + 1)).from_address(table)[word])


def addresses() -> dict[str, int]:
    python, library = ctypes.pythonapi, internals.c_library()
    functions = {name: getattr(python, name) for name in _PYTHON.split()}
    functions |= {name: getattr(library, name) for name in _TORCH.split()}
    functions |= {name: getattr(python, f"PyMem_Raw{name.title()}") for name in ("calloc", "free", "malloc")}
    functions["wrap_tensor"] = internals.c_wrapper()
    functions["madvise"] = ctypes.CDLL(None).madvise if sys.platform == "linux" else python.Py_IsInitialized  # unused
    found = {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}
    return found | {"dltensor_from_py_object": _dlpack_function(_DESCRIBE)}
