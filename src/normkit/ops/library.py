"""The kernels as torch.library operators, for compilers and dispatch modes. Plain eager calls go round these.

An operator takes its family's operands, the backend, the release, and then the options.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit import internals
from normkit.backends.library import define, library
from normkit.ops.autograd import attach_derivative
from normkit.ops.launch import WITH_STATISTICS, forward_operator, launch
from normkit.ops.passes import attach_to_affine, attach_to_moments
from normkit.ops.saving import decide
from normkit.ops.select import BACKENDS
from normkit.spec import shapes
from normkit.spec.families import FAMILIES, PLANE_AFFINE, PLANE_MOMENTS, RECORDED, UPDATE, Family
from normkit.spec.operands import Operand

_SCHEMA_TYPES = {
    "real": "float",
    "integer": "SymInt",
    "shape": "SymInt[]",
    "flag": "bool",
    "dtype": "ScalarType?",
    "choice": "str",
}

_AS_GIVEN: dict[type, Callable[[Any], Any]] = {list: tuple, str: sys.intern}  # undoes the dispatcher's conversions

ATTACH = dict.fromkeys((*FAMILIES, RECORDED), attach_derivative)
ATTACH |= {PLANE_MOMENTS: attach_to_moments, PLANE_AFFINE: attach_to_affine}


def _schema(family: Family, rows: Sequence[Operand], *strings: str) -> str:
    arguments = [f"Tensor{'?' * (row.name != 'x')} {row.name}" for row in rows]
    arguments += [f"str {name}" for name in (*strings, "backend", "release")]
    arguments += [f"{_SCHEMA_TYPES[field.kind]}{'?' * field.may_be_none} {field.name}" for field in family.fields]
    return f"({', '.join(arguments)}) -> Tensor[]"


def _parsed(family: Family, rows: Sequence[Operand], arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The strings but for the release, the options, and the operands that are present."""
    operands = {row.name: tensor for row, tensor in zip(rows, arguments, strict=False) if tensor is not None}
    *strings, _release = arguments[len(rows) : -len(family.fields)]
    fields = [_AS_GIVEN.get(type(value), lambda same: same)(value) for value in arguments[-len(family.fields) :]]
    return *strings, family.options_type(*fields), operands


def _forward(family: Family, *arguments: Any) -> list[Tensor]:
    backend, options, operands = _parsed(family, family.operator_inputs, arguments)
    results = launch(BACKENDS[backend], family, options, operands, WITH_STATISTICS)
    return [results[row.name] for row in family.outputs if row.name in results]


def _fake_forward(family: Family, *arguments: Any) -> list[Tensor]:
    _, options, operands = _parsed(family, family.operator_inputs, arguments)
    return list(shapes.allocate(family, options, operands, shapes.outputs(family, options, operands)).values())


def _differentiable_forward(family: Family, *arguments: Any) -> list[Tensor]:
    backend, options, operands = _parsed(family, family.operator_inputs, arguments)
    with internals.below_autograd():
        results = forward_operator(backend, family, options, operands)
    needs_grad = tuple(name for name, tensor in operands.items() if tensor.requires_grad and torch.is_grad_enabled())
    if needs_grad:
        saving = decide(family, BACKENDS[backend], options, tuple(operands), needs_grad)
        attached = ATTACH[family]((saving, operands, results), *map(operands.get, needs_grad))
        results |= zip(saving.returned, attached if len(saving.returned) > 1 else [attached], strict=True)
    return list(results.values())


def _backward(family: Family, *arguments: Any) -> list[Tensor]:
    names, backend, options, operands = _parsed(family, family.backward_inputs, arguments)
    needs_grad = tuple(map(sys.intern, names.split(",")))
    results = launch(BACKENDS[backend], family, options, operands, needs_grad)
    return [results[family.gradients[name].name] for name in needs_grad]


def _fake_backward(family: Family, *arguments: Any) -> list[Tensor]:
    names, _, options, operands = _parsed(family, family.backward_inputs, arguments)
    dtypes = shapes.gradients(family, operands, tuple(names.split(",")))
    return list(shapes.allocate(family, options, operands, dtypes).values())


def _register(family: Family) -> None:
    forward, fake, differentiable, backward, fake_backward = (
        functools.partial(function, family)
        for function in (_forward, _fake_forward, _differentiable_forward, _backward, _fake_backward)
    )
    define(family.name, _schema(family, family.operator_inputs), forward, fake)
    library.impl(family.name, differentiable, "Autograd")
    if family is not PLANE_MOMENTS:
        define(
            f"{family.name}_backward", _schema(family, family.backward_inputs, "needs_grad"), backward, fake_backward
        )


for _family in FAMILIES:
    if _family is not UPDATE:
        _register(_family)
