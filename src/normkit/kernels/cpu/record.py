"""The record of named arguments that a kernel receives.

A kernel is an ordinary function that is generic over its record. The record's Numba *type* carries the compile-time
constants (dtypes, absent tensors, options), and its *value* carries the addresses and sizes.
"""

import hashlib
import struct
from collections.abc import Mapping
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, lower_getattr_generic, models, register_model

from normkit.kernels.cpu.formats import ELEMENTS
from normkit.kernels.cpu.vector import I64

Arguments = Any  # for annotations in kernels

# For a pointer, the dtype of its tensor or None if that is absent; for any other name, a constant.
Variant = Mapping[str, torch.dtype | bool | int | None]


class Record:
    """Names of 8-byte fields. Pointers change with each call; sizes and reals are fixed when a plan is made."""

    def __init__(self, pointers: str, sizes: str = "", reals: str = "") -> None:
        self.pointers, self.sizes, self.reals = pointers.split(), sizes.split(), reals.split()
        self.pack_pointers = struct.Struct(f"{len(self.pointers)}Q").pack
        self._pack_fixed = struct.Struct(f"{len(self.sizes)}q{len(self.reals)}d").pack

    def pack_fixed(self, values: Mapping[str, float]) -> bytes:
        return self._pack_fixed(*[values[name] for name in self.sizes + self.reals])

    def typed(self, variant: Variant) -> "RecordType":
        """The type for one variant. Each pointer `p` in the variant also gives a constant `has_p`."""
        fields = dict.fromkeys(self.sizes, types.int64) | dict.fromkeys(self.reals, types.float64)
        constants = {}
        for name, value in variant.items():
            if name in self.pointers:
                fields[name] = types.CPointer(ELEMENTS[value]) if isinstance(value, torch.dtype) else types.none
                constants[f"has_{name}"] = value is not None
            else:
                constants[name] = value  # type: ignore[assignment]
        return RecordType(self.pointers + self.sizes + self.reals, fields, constants)


class RecordType(types.Type):
    def __init__(self, order: list[str], fields: dict[str, types.Type], constants: dict[str, Any]) -> None:
        self.order, self.fields, self.constants = order, fields, constants
        digest = hashlib.sha256(repr((order, fields, constants)).encode()).hexdigest()
        super().__init__(f"Record{digest[:16]}")


@register_model(RecordType)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, record: RecordType) -> None:
        super().__init__(manager, record, I64.as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> types.Type | None:
        if name not in record.constants:
            return record.fields.get(name)
        value = record.constants[name]
        return types.boolean if isinstance(value, bool) else types.IntegerLiteral(value)


def _field(context: Any, builder: Any, record: RecordType, base: ir.Value, name: str) -> ir.Value:
    address = builder.gep(base, [I64(record.order.index(name))])
    return builder.bitcast(address, context.get_value_type(record.fields[name]).as_pointer())


@lower_getattr_generic(RecordType)
def _get(context: Any, builder: Any, record: RecordType, base: ir.Value, name: str) -> ir.Value:
    if name in record.constants:
        value = record.constants[name]
        return context.get_constant(types.boolean if isinstance(value, bool) else types.int64, value)
    if record.fields[name] == types.none:
        return context.get_dummy_value()
    loaded = builder.load(_field(context, builder, record, base, name))
    # No store of a kernel changes its arguments. Told so, LLVM keeps them in registers.
    loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
    return loaded


@lower_setattr_generic(RecordType)
def _set(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    """Only for a record that is being filled for another kernel: this kernel must not read it back."""
    record, source = signature.args
    target = record.fields[name]
    builder.store(context.cast(builder, args[1], source, target), _field(context, builder, record, args[0], name))


def stack_allocator(record: RecordType) -> Any:
    """A function for kernels that gives a record of this type on the stack."""

    def typer(_: Any) -> Any:
        return record(), lambda context, builder, *_: cgutils.alloca_once(builder, I64, size=len(record.order))

    return intrinsic(typer)


@intrinsic
def call_kernel(_: Any, address: types.Type, first: RecordType, second: RecordType) -> Any:
    """Call the compiled kernel at `address` on two records."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [args[1].type, args[2].type])
        builder.call(builder.inttoptr(args[0], signature.as_pointer()), args[1:])

    return types.void(types.int64, first, second), emit
