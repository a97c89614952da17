"""Loading and storing fewer lanes than a vector has, as LLVM IR, without touching a byte beyond them.

AVX-512 has masks for that. Elsewhere LLVM would go lane by lane, so the lanes move in pieces: one for each binary digit
of their number. A loop's tails are all alike, which makes those branches predictable.
"""

from typing import Any

from llvmlite import ir

from normkit.backends.cpu.simd.vector import HAS_AVX512, I32, I64, LANES, broadcast, call, halves, joined, lanes_of

_PIECES = [2**digit for digit in range(LANES.bit_length() - 1)]


def first_lanes(builder: Any, lanes: ir.Value) -> ir.Value:
    indices = ir.Constant(lanes_of(I32), list(range(LANES)))
    return builder.icmp_signed("<", indices, broadcast(builder, builder.trunc(lanes, I32)))


def _piece(builder: Any, start: ir.Value, lanes: ir.Value, size: int) -> tuple[ir.Value, ir.Value]:
    """Whether the lanes have a piece of this size, and its address. Larger pieces come first."""
    address = builder.gep(start, [builder.and_(lanes, I64(-2 * size))])
    exists = builder.icmp_unsigned("!=", builder.and_(lanes, I64(size)), I64(0))
    return exists, builder.bitcast(address, ir.VectorType(start.type.pointee, size).as_pointer())


def merged(builder: Any, *outcomes: tuple[ir.Value, ir.Block]) -> ir.Value:
    merged = builder.phi(outcomes[0][0].type)
    for outcome in outcomes:
        merged.add_incoming(*outcome)
    return merged


def load_tail(builder: Any, start: ir.Value, lanes: ir.Value) -> ir.Value:
    """The other lanes hold zero."""
    element = start.type.pointee
    if HAS_AVX512:
        operands = [start, I32(1), first_lanes(builder, lanes), ir.Constant(lanes_of(element), None)]
        return call(builder, f"llvm.masked.load.v{LANES}{element.intrinsic_name}.p0", lanes_of(element), operands)
    rest = ir.Constant(ir.VectorType(element, 1), None)
    for size in _PIECES:
        exists, address = _piece(builder, start, lanes, size)
        without = joined(builder, rest, ir.Constant(rest.type, None)), builder.block
        with builder.if_then(exists):
            with_piece = joined(builder, builder.load(address, align=1), rest), builder.block
        rest = merged(builder, without, with_piece)
    return rest


def store_tail(builder: Any, start: ir.Value, lanes: ir.Value, rest: ir.Value) -> None:
    if HAS_AVX512:
        name = f"llvm.masked.store.v{LANES}{start.type.pointee.intrinsic_name}.p0"
        call(builder, name, ir.VoidType(), [rest, start, I32(1), first_lanes(builder, lanes)])
        return
    for size in reversed(_PIECES):
        exists, address = _piece(builder, start, lanes, size)
        (low, high), before = halves(builder, rest), builder.block
        with builder.if_then(exists):
            builder.store(low, address, align=1)
            stored = builder.block
        rest = merged(builder, (low, before), (high, stored))
