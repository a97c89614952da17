"""A row of the call: the record, with each operand's pointer moved to that row.

Operands step from row to row by strides of their own, so views and broadcast modulations are read in place. A row also
has its worker's scratch: `row.dweight_sums` and its like for the reduced gradients, and one line of each of `TABLES`.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, lower_getattr_generic, models, register_model

from normkit.backends.cpu.call.arguments import FLOATS, Arguments, Signature
from normkit.backends.cpu.call.geometry import row_pitch
from normkit.backends.cpu.call.records import AXES, OPERANDS
from normkit.backends.cpu.simd.functions import call_lowered, helper, linked, register
from normkit.backends.cpu.simd.record import WORD, RecordType, get_field
from normkit.backends.cpu.simd.vector import F32, I64
from normkit.backends.cpu.tuning import BLOCK_ELEMENTS, MOST_BLOCK_ROWS, NARROW_ROW, PREFETCH_AHEAD
from normkit.spec.families import ROWWISE
from normkit.spec.operands import Extent

Row = Any  # for annotations in kernels

_SIZES = "width", "pitch", "block", "ahead", "prefetches_x", "scratch_size"
SIGNATURE = Signature(dict.fromkeys(_SIZES, WORD) | {"scratch": FLOATS})

TABLES = "staged", "kept_gate", "kept_gate_slope"  # float32, with a line for each row of a block
_REDUCED = [row.name for row in ROWWISE.gradients.values() if row.extent is not Extent.INPUT]

# The record, the worker's scratch, the row's line in its block, and the indices of the block's first row.
_RECORD, _SCRATCH, _LINE, _INDICES = range(4)
_CURSOR = ir.LiteralStructType([I64.as_pointer(), F32.as_pointer(), I64, ir.ArrayType(I64, AXES)])


class RowType(types.Type):
    def __init__(self, record: RecordType) -> None:
        self.record = record
        super().__init__(f"Row{record}")

    def has_sums(self, name: str) -> bool:
        return self.record.type_of(name) not in (None, types.none) and not self.record.constants["by_columns"]


@register_model(RowType)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: RowType) -> None:
        super().__init__(manager, row, _CURSOR)


@infer_getattr
class _Attributes(AttributeTemplate):
    key = RowType

    def generic_resolve(self, row: RowType, name: str) -> types.Type | None:
        if name.endswith("_sums"):
            return FLOATS if row.has_sums(name.removesuffix("_sums")) else types.none
        return row.record.type_of(name)


@lower_getattr_generic(RowType)
def _get(context: Any, builder: Any, row: RowType, cursor: ir.Value, name: str) -> ir.Value:
    def field(name: str) -> ir.Value:
        return get_field(context, builder, row.record, builder.extract_value(cursor, _RECORD), name)

    scratch, line = builder.extract_value(cursor, _SCRATCH), builder.extract_value(cursor, _LINE)
    if name.endswith("_sums"):
        is_present = row.has_sums(name.removesuffix("_sums"))
        return builder.gep(scratch, [field(name)]) if is_present else context.get_dummy_value()
    if row.record.type_of(name) == types.none or name not in (*TABLES, *OPERANDS) or name == "statistics":
        return field(name)
    if name in TABLES:
        line = builder.add(line, builder.mul(field("block"), I64(TABLES.index(name))))
        return builder.gep(scratch, [builder.add(field("sums_size"), builder.mul(line, field("pitch")))])
    if ROWWISE.table[name].extent is Extent.FEATURES:
        return field(name)
    offset = I64(0)
    for axis in range(AXES):
        offset = builder.add(
            offset, builder.mul(builder.extract_value(cursor, (_INDICES, axis)), field(f"{name}_step_{axis}"))
        )
    return builder.gep(field(name), [builder.add(offset, builder.mul(line, field(f"{name}_step_0")))])


@intrinsic
def row_at(_: Any, args: RecordType, worker: types.Type, number: types.Type) -> Any:
    """The row of that number, as the first of a block."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> ir.Value:
        record, worker, rest = values

        def field(name: str) -> ir.Value:
            return get_field(context, builder, args, record, name)

        scratch = builder.gep(field("scratch"), [builder.mul(worker, field("scratch_size"))])
        cursor = ir.Constant(_CURSOR, None)
        for index, value in ((_RECORD, record), (_SCRATCH, scratch), ((_INDICES, 0), rest)):
            cursor = builder.insert_value(cursor, value, index)
        within, before = cursor, builder.block
        with builder.if_then(builder.icmp_signed(">=", rest, field("size_0"))):  # never, if the rows are contiguous
            for axis in range(AXES - 1):
                cursor = builder.insert_value(cursor, builder.urem(rest, field(f"size_{axis}")), (_INDICES, axis))
                rest = builder.udiv(rest, field(f"size_{axis}"))
            cursor, divided = builder.insert_value(cursor, rest, (_INDICES, AXES - 1)), builder.block
        merged = builder.phi(_CURSOR)
        merged.add_incoming(within, before)
        merged.add_incoming(cursor, divided)
        return merged

    return RowType(args)(args, WORD, WORD), emit


@intrinsic
def on_line(_: Any, first: RowType, line: types.Type) -> Any:
    """Another row of the block."""
    return first(first, WORD), lambda context, builder, _, values: builder.insert_value(*values, _LINE)


@intrinsic
def place_in_run(_: Any, first: RowType) -> Any:
    """Its index along the innermost axis."""
    return WORD(first), lambda context, builder, _, values: builder.extract_value(values[0], (_INDICES, 0))


def each_reduced_gradient(body: Callable[..., None]) -> Callable[..., None]:
    """Kernels call it as `body(row, *others)`. It runs as `body(gradient, sums, span, row, *others)` for each one."""

    def emit(context: Any, builder: Any, kinds: Any, cursor: Any, *others: Any) -> Any:
        row = kinds[0]
        for name in filter(row.has_sums, _REDUCED):
            own = [_get(context, builder, row, cursor, field) for field in (name, f"{name}_sums", f"{name}_span")]
            lowered = linked(context, body, (row.record.type_of(name), FLOATS, WORD, *kinds))
            call_lowered(context, builder, lowered, *own, cursor, *others)
        return context.get_dummy_value()

    register(body, lambda *_: types.none, emit)
    return body


@helper
def arrange_blocks(args: Arguments, tables: int) -> int:
    """Divides the rows among the workers, and into blocks. Gives the bytes of scratch."""
    width = args.width = args.features // args.groups
    args.workers, args.pitch, block = min(args.workers, args.rows), row_pitch(args), MOST_BLOCK_ROWS
    while block > 1 and (block * width > BLOCK_ELEMENTS or width > NARROW_ROW or args.least_span == 1):
        block //= 2
    args.block = block
    args.ahead = PREFETCH_AHEAD if width >= PREFETCH_AHEAD else 0  # beyond a short row may lie another tensor
    # Long adjacent rows that the cache can hold come a fifth faster if forward leaves them to the processor.
    args.prefetches_x = args.streams or args.ahead == 0 or args.x_step_0 != args.features or args.size_0 != args.rows
    args.scratch_size = args.sums_size + tables * block * args.pitch
    return 4 * args.workers * args.scratch_size


@helper
def rows_in_block(args: Arguments, first: Row, number: int, end: int) -> int:
    return min(args.block, end - number, args.size_0 - place_in_run(first))
