"""Records of named 8-byte fields, through which kernels get their arguments.

A kernel is an ordinary function that is generic over its record. The record's Numba *type* carries the compile-time
constants (dtypes, absent tensors, options), and its *value* points to the addresses and sizes.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, lower_getattr_generic, models, register_model

from normkit.backends.cpu.simd.vector import I64

Record = Any  # for annotations in kernels
Fields = Mapping[str, tuple[int, types.Type]]  # each one's word, and its type: `types.none` for an absent tensor

WORD = types.int64
WORDS = types.CPointer(WORD)


class RecordType(types.Type):
    """A *frozen* record is one that nothing changes while the function that reads it runs."""

    def __init__(self, fields: Fields, constants: Mapping[str, int] | None = None, is_frozen: bool = False) -> None:
        self.fields, self.constants, self.is_frozen = dict(fields), dict(constants or {}), is_frozen
        digest = hashlib.sha256(repr((self.fields, self.constants, is_frozen)).encode()).hexdigest()
        super().__init__(f"Record{digest[:16]}")

    def frozen(self) -> "RecordType":
        return RecordType(self.fields, self.constants, is_frozen=True)

    def type_of(self, name: str) -> types.Type | None:
        if name in self.constants:
            value = self.constants[name]
            return types.boolean if isinstance(value, bool) else types.IntegerLiteral(value)
        return self.fields[name][1] if name in self.fields else None


def in_order(fields: Mapping[str, types.Type], start: int = 0) -> Fields:
    return {name: (word, kind) for word, (name, kind) in enumerate(fields.items(), start)}


@register_model(RecordType)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, record: RecordType) -> None:
        super().__init__(manager, record, I64.as_pointer())


@infer_getattr
class _Attributes(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> types.Type | None:
        return record.type_of(name)


def _address(context: Any, builder: Any, record: RecordType, base: ir.Value, name: str) -> ir.Value:
    word, kind = record.fields[name]
    return builder.bitcast(builder.gep(base, [I64(word)]), context.get_value_type(kind).as_pointer())


@lower_getattr_generic(RecordType)
def get_field(context: Any, builder: Any, record: RecordType, base: ir.Value, name: str) -> ir.Value:
    if name in record.constants:
        value = record.constants[name]
        return context.get_constant(types.boolean if isinstance(value, bool) else WORD, value)
    if record.fields[name][1] == types.none:
        return context.get_dummy_value()
    loaded = builder.load(_address(context, builder, record, base, name))
    if record.is_frozen:  # told so, LLVM keeps the field in a register
        loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
    return loaded


@lower_setattr_generic(RecordType)
def _set_field(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    record, source = signature.args
    assert not record.is_frozen, name
    value = context.cast(builder, args[1], source, record.fields[name][1])
    builder.store(value, _address(context, builder, record, args[0], name))


def on_stack(kind: types.Type, words: int, zeroed: bool = False) -> Any:
    """A function for kernels that gives a record, or a pointer, of this type to that many words on the stack."""

    def emit(context: Any, builder: Any, *_: Any) -> ir.Value:
        with builder.goto_entry_block():
            builder.position_at_start(builder.block)
            memory = builder.alloca(I64, words)
        if zeroed:
            cgutils.memset(builder, memory, I64(8 * words), 0)
        return builder.bitcast(memory, context.get_value_type(kind))

    return intrinsic(lambda _: (kind(), emit))


def at_address(kind: types.Type) -> Any:
    """A function for kernels that takes an integer for the address of a record, or a pointer, of this type."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return intrinsic(lambda _, address: (kind(WORD), emit))


@intrinsic
def address_of(_: Any, value: types.Type) -> Any:
    """Of a record or a pointer, as an integer."""
    return WORD(value), lambda context, builder, _, args: builder.ptrtoint(args[0], I64)


@intrinsic
def copy_bytes(_: Any, target: types.Type, source: types.Type, count: types.Type) -> Any:
    """Between two addresses."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, *[builder.inttoptr(each, cgutils.voidptr_t) for each in args[:2]], args[2], 1)

    return types.void(WORD, WORD, WORD), emit


@intrinsic
def call_at(_: Any, address: types.Type, *records: types.Type) -> Any:
    """Call the compiled function at `address` on some records. It returns a word."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
        values = cgutils.unpack_tuple(builder, args[1])
        signature = ir.FunctionType(I64, [value.type for value in values])
        return builder.call(builder.inttoptr(args[0], signature.as_pointer()), values)

    return WORD(WORD, types.StarArgTuple.from_types(records)), emit
