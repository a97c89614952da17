"""The Python side of `entry.py` and `shortcut.py`: making their builtins, and answering what they ask."""

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit import internals
from normkit.backends.backend import Launcher
from normkit.backends.cpu import CPU
from normkit.backends.cpu.call import loader, machine, records
from normkit.backends.cpu.call.records import CODES, role_of
from normkit.backends.cpu.call.variants import Kernel
from normkit.backends.cpu.plans import Plan, plan_for
from normkit.backends.cpu.tuning import STREAMING_SHARE
from normkit.backends.readable import readable
from normkit.spec import checks, shapes
from normkit.spec.families import Family
from normkit.spec.operands import BIAS_COPY, Operand, Operands
from normkit.spec.options import Field, Options, Rowwise
from normkit.spec.shapes import NeedsGrad

_FASTCALL = 0x80
_KINDS = {"real": records.REAL, "integer": records.INTEGER, "shape": records.SHAPE, "tape": records.TAPE}
_LARGEST = {"real": sys.float_info.max, "integer": 2.0**53}

_forever: list[object] = []  # whatever compiled code has the address of
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_forever))  # at exit, a builtin can outlive this module's variables


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_new_builtin: Any = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@functools.cache
def _definition(kernel: str, name: str) -> int:
    """The address of what CPython needs to make a builtin of it."""
    (code,) = loader.addresses([Kernel(kernel, {})])
    _forever.append(definition := _MethodDefinition(name.encode(), code, _FASTCALL, None))
    return ctypes.addressof(definition)


def _object(value: object) -> int:
    _forever.append(value)
    return id(value)


def _words(values: Iterable[float]) -> int:
    """The address of a copy."""
    memory = ctypes.create_string_buffer(b"".join(struct.pack("d" if isinstance(v, float) else "q", v) for v in values))
    _forever.append(memory)
    return ctypes.addressof(memory)


def _records(fields: Sequence[str], rows: Iterable[Mapping[str, float]]) -> int:
    return _words(row[name] for row in rows for name in fields)


def _option(field: Field) -> dict[str, float]:
    largest = _LARGEST.get(field.kind, 0.0)
    return {
        "kind": _KINDS.get(field.kind, records.CONSTANT),
        "word": records.CALL_START + records.CALL.index(field.name),
        "lowest": float(max(field.range.lowest, -largest)),
        "highest": float(min(field.range.highest, largest)),
        "may_be_none": field.may_be_none,
    }


def _result(family: Family, row: Operand, dtype: torch.dtype) -> dict[str, float]:
    owners = {gradient: name for name, gradient in family.gradients.items()}
    return {
        "name": _object(sys.intern(row.name)),
        "role": role_of(row, is_gradient=row in owners),
        "dtype": getattr(internals.c_library(), f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}")(),
        "owner": records.OPERANDS.index(owners.get(row, "x")),
    }


def _packed(family: Family, plan: Plan, results: dict[Operand, torch.dtype]) -> int:
    last = [] if plan.last_step is None else [plan.last_step]
    driver, *steps = loader.addresses([plan.driver, *[step.kernel for step in plan.steps], *last])
    fields = {
        "driver": driver,
        "results": _records(records.RESULT, [_result(family, *item) for item in results.items()]),
        "result_count": len(results),
        "steps": _words(steps),
        "step_count": len(plan.steps),
        "sweeping_steps": sum(step.sweeps << index for index, step in enumerate(plan.steps)),
        "last_step": steps[-1] if last else 0,
        "least_values": plan.least_values,
        "passes": _words([0 if each is None else _packed(family, each, {}) for each in plan.passes]),
    }
    return _records(records.PLAN, [fields])


def _make_plan(
    family: Family,
    is_backward: bool,
    plans: dict[bytes, int | None],
    key: bytes,
    options: Options,
    operands: Operands,
    needs_grad: NeedsGrad,
) -> int | None:
    """None where no kernel has the dtypes, or one cannot be built."""
    checks.call(family, options, operands)
    results = shapes.launch_results(family, options, operands, needs_grad, is_backward)
    if results is None:
        return plans.setdefault(key, None)
    dtypes = {name: tensor.dtype for name, tensor in operands.items() if tensor is not None}
    dtypes |= {row.name: dtype for row, dtype in results.items()}
    if not is_backward and shapes.needs_bias_copy(options, dtypes, needs_grad):
        results[BIAS_COPY] = dtypes["bias"]
    (route,) = struct.unpack("q", key[-8:])
    with CPU.building():
        return plans.setdefault(
            key, _packed(family, plan_for(family, options, dtypes, is_backward, bool(route)), results)
        )
    return None


def make_launcher(family: Family, is_backward: bool) -> Launcher:
    plans: dict[bytes, int | None] = {}
    objects = {
        "none": None,
        "tensor_type": Tensor,
        "parameter_type": torch.nn.Parameter,
        "float_type": float,
        "int_type": int,
        "names": records.OPERANDS,
        "constants": tuple(CODES),
        "plans": plans,
        "make_plan": functools.partial(_make_plan, family, is_backward, plans),
        "make_readable": tuple(functools.partial(readable, layout) for layout in (False, True)),
    }
    fields = {name: _object(value) for name, value in objects.items()} | {
        **internals.tensor_layout()._asdict(),
        "roles": _words(role_of(family.table[name]) if name in family.table else 0 for name in records.OPERANDS),
        "by_rows": family.by_rows,
        "has_row_statistics": family.options_type is Rowwise,
        "advises_huge_pages": sys.platform == "linux" and os.environ.get("NORMKIT_MADVISE_HUGEPAGE") != "0",
        "streams_from": int(STREAMING_SHARE * machine.last_cache_bytes()),
        "options": _records(records.OPTION, map(_option, family.fields)),
        "option_count": len(family.fields),
    }
    definition = _definition("call.entry.enter", f"{family.name}{'_backward' * is_backward}")
    return _new_builtin(definition, _records(records.CONTEXT, [fields]), None)


def make_shortcut(**fields: object) -> Callable[..., Any]:
    fields |= {"none": None, "int_type": int, "error_type": Exception, "x_name": "x"}
    return _new_builtin(_definition("call.shortcut.take", "shortcut"), tuple(map(fields.get, records.SHORTCUT)), None)
