"""Moving vectors and scalars through raw pointers.

Every vector access takes `lanes`, the number of elements that remain, and touches no byte beyond them. A pointer may
be None, for an absent tensor: loads then give a neutral value and stores vanish, so kernels need no branch for it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from normkit.backends.cpu.simd.formats import BFLOAT16, FLOAT16, decode, encode
from normkit.backends.cpu.simd.tails import first_lanes, load_tail, merged, store_tail
from normkit.backends.cpu.simd.vector import (
    F32,
    HAS_AVX512,
    HAS_ONLY_AVX2,
    HAS_STREAMING_STORES,
    I1,
    I32,
    I64,
    LANES,
    broadcast,
    call,
    constant,
    convert,
    joined,
    lanes_of,
    narrow_vector,
    predicate,
    shuffled,
    wide_vector,
)

Pointer = Any  # for annotations in kernels

_LINE = 64  # bytes in a cache line


def _vector_at(pointer: types.Type) -> Any:
    return wide_vector if pointer != types.none and pointer.dtype == types.float64 else narrow_vector


def _whole_or_tail(builder: Any, lanes: ir.Value, whole: Callable[[], Any], tail: Callable[[], Any]) -> Any:
    """Inside `each_vector`, LLVM knows which it is."""
    if isinstance(lanes, ir.Constant) and lanes.constant == LANES:
        return whole()
    outcomes = []
    with builder.if_else(builder.icmp_signed(">=", lanes, I64(LANES)), likely=True) as branches:
        for branch, emit in zip(branches, (whole, tail), strict=True):
            with branch:
                outcomes.append((emit(), builder.block))
    return None if outcomes[-1][0] is None else merged(builder, *outcomes)


def _load(builder: Any, pointer: types.Type, base: ir.Value, index: ir.Value, lanes: ir.Value) -> Any:
    start = builder.gep(base, [index])

    def whole() -> ir.Value:
        if HAS_ONLY_AVX2 and pointer.dtype == BFLOAT16:  # as `decode` wants it
            half = builder.bitcast(start, ir.VectorType(start.type.pointee, LANES // 2).as_pointer())
            return joined(builder, *[builder.load(builder.gep(half, [I64(index)]), align=1) for index in (0, 1)])
        return builder.load(builder.bitcast(start, lanes_of(start.type.pointee).as_pointer()), align=1)

    return decode(
        builder, _whole_or_tail(builder, lanes, whole, lambda: load_tail(builder, start, lanes)), pointer.dtype
    )


def _loader(absent: float) -> Any:
    def typer(_: Any, pointer: types.Type, index: types.Type, lanes: types.Type) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
            return constant(F32, absent) if pointer == types.none else _load(builder, pointer, *args)

        return _vector_at(pointer)(pointer, types.int64, types.int64), emit

    return intrinsic(typer)


load = _loader(-0.0)  # (pointer, index, lanes); lanes past the end hold 0. LLVM drops x + -0.0, but not x + 0.0
load_factor = _loader(1.0)


def _stream(builder: Any, encoded: ir.Value, start: ir.Value) -> None:
    """As assembly, because LLVM takes `nontemporal` for a hint and often drops it."""
    element = encoded.type.element
    size, words = 16 if HAS_AVX512 else 8, LANES * (32 if element == F32 else element.width) // 32
    values, first = builder.bitcast(encoded, ir.VectorType(F32, words)), builder.ptrtoint(start, I64)
    for word in range(0, words, size):
        operands = builder.add(first, I64(4 * word)), shuffled(builder, range(word, word + size), values)
        signature = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.asm(signature, "vmovntps $1, ($0)", "r,v", operands, side_effect=True)


def _store_whole(builder: Any, encoded: ir.Value, start: ir.Value, streams: ir.Value | None) -> None:
    address = builder.bitcast(start, encoded.type.as_pointer())
    if streams is None:
        builder.store(encoded, address, align=1)
        return
    off_line = builder.and_(builder.ptrtoint(start, I64), I64(_LINE - 1))
    with builder.if_else(builder.icmp_unsigned("<", off_line, streams)) as (past_caches, as_usual):
        with past_caches:
            _stream(builder, encoded, start)
        with as_usual:
            builder.store(encoded, address, align=1)


def _store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    pointer, _, _, value, *_ = signature.args
    if pointer == types.none:
        return
    start, lanes = builder.gep(args[0], [args[1]]), args[2]
    encoded = encode(builder, convert(context, builder, args[3], value, _vector_at(pointer)), pointer.dtype)
    streams = args[4] if len(args) > 4 and _can_stream(pointer) else None
    _whole_or_tail(
        builder,
        lanes,
        lambda: _store_whole(builder, encoded, start, streams),
        lambda: store_tail(builder, start, lanes, encoded),
    )


def _can_stream(pointer: types.Type) -> bool:
    """Only whole cache lines are worth it."""
    return HAS_STREAMING_STORES and LANES * pointer.dtype.bitwidth // 8 >= _LINE and pointer.dtype != types.float64


@intrinsic
def store(_: Any, pointer: types.Type, index: types.Type, lanes: types.Type, value: types.Type) -> Any:
    return types.void(pointer, types.int64, types.int64, value), _store


@intrinsic
def store_result(_: Any, pointer: Any, index: types.Type, lanes: types.Type, value: Any, streams: types.Type) -> Any:
    """For what the kernel will not read again. If `streams` is 1, whole lines go to memory without first being read."""
    return types.void(pointer, types.int64, types.int64, value, types.int64), _store


@intrinsic
def valid_lanes(_: Any, mask: types.Type, index: types.Type, lanes: types.Type) -> Any:
    """The lanes that exist and that `mask`, if there is one, marks as valid."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
        if mask == types.none:
            return _whole_or_tail(builder, args[2], lambda: constant(I1, 1), lambda: first_lanes(builder, args[2]))
        flags = _load(builder, mask, *args)
        return builder.icmp_unsigned("!=", flags, ir.Constant(flags.type, None))

    return predicate(mask, types.int64, types.int64), emit


@intrinsic
def valid_row(_: Any, mask: types.Type, index: types.Type) -> Any:
    """All lanes or none, by one entry of `mask`. A choice on a plain boolean would compile to a branch."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
        if mask == types.none:
            return constant(I1, 1)
        flag = builder.zext(builder.load(builder.gep(args[0], [args[1]])), I64)
        return first_lanes(builder, builder.mul(flag, I64(LANES)))

    return predicate(mask, types.int64), emit


@intrinsic
def rounded_for(_: Any, pointer: types.Type, value: types.Type) -> Any:
    """`value` as it would come back after a store through `pointer`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
        vector = convert(context, builder, args[1], value, _vector_at(pointer))
        if pointer == types.none:
            return vector
        return decode(builder, encode(builder, vector, pointer.dtype), pointer.dtype)

    return _vector_at(pointer)(pointer, value), emit


@intrinsic
def read(_: Any, pointer: types.Type, index: types.Type, absent: types.Type) -> Any:
    """One element of any format, as float64."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
        if pointer == types.none:
            return args[2]
        value, element = builder.load(builder.gep(args[0], [args[1]])), pointer.dtype
        if element in (BFLOAT16, FLOAT16):
            value = builder.extract_element(decode(builder, broadcast(builder, value), element), I32(0))
            element = types.float32
        return context.cast(builder, value, element, types.float64)

    return types.float64(pointer, types.int64, types.float64), emit


@intrinsic
def write(_: Any, pointer: types.Type, index: types.Type, value: types.Type) -> Any:
    """One element of any format."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        if pointer == types.none:
            return
        if pointer.dtype in (BFLOAT16, FLOAT16):
            vector = convert(context, builder, args[2], value, narrow_vector)
            element = builder.extract_element(encode(builder, vector, pointer.dtype), I32(0))
        else:
            element = context.cast(builder, args[2], value, pointer.dtype)
        builder.store(element, builder.gep(args[0], [args[1]]))

    return types.void(pointer, types.int64, value), emit


@intrinsic
def advance(_: Any, pointer: types.Type, count: types.Type) -> Any:
    """The pointer `count` elements further on."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
        return args[0] if pointer == types.none else builder.gep(args[0], [args[1]])

    return pointer(pointer, types.int64), emit


def _prefetch(builder: Any, line: ir.Value, level: int = 1) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), [line, I32(0), I32(4 - level), I32(1)])  # data, to be read


def _prefetch_vector(context: Any, builder: Any, signature: Any, args: Any, level: int = 1) -> None:
    pointer, (base, index, *streams) = signature.args[0], args
    if pointer != types.none:
        if streams and _can_stream(pointer):
            index = builder.and_(index, builder.sub(streams[0], I64(1)))
        address = builder.bitcast(builder.gep(base, [index]), cgutils.voidptr_t)
        for offset in range(0, LANES * pointer.dtype.bitwidth // 8, _LINE):
            _prefetch(builder, builder.gep(address, [I64(offset)]), level)


@intrinsic
def prefetch(_: Any, pointer: types.Type, index: types.Type) -> Any:
    """Ask for the cache lines of one vector. This is a hint that never faults, so the index may lie past the end."""
    return types.void(pointer, types.int64), _prefetch_vector


@intrinsic
def prefetch_far(_: Any, pointer: types.Type, index: types.Type) -> Any:
    """Into the second-level cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _prefetch_vector(context, builder, signature, args, level=2)

    return types.void(pointer, types.int64), emit


@intrinsic
def prefetch_result(_: Any, pointer: types.Type, index: types.Type, streams: types.Type) -> Any:
    """Before `store_result`. If `streams` is 1 it asks for index 0 each time, which is cheaper than a branch."""
    return types.void(pointer, types.int64, types.int64), _prefetch_vector


@intrinsic
def prefetch_line(_: Any, address: types.Type) -> Any:
    return types.void(types.int64), lambda context, builder, _, args: _prefetch(
        builder, builder.inttoptr(args[0], cgutils.voidptr_t)
    )


@intrinsic
def is_null(_: Any, pointer: types.Type) -> Any:
    """For a tensor whose absence is not worth a variant of the kernel."""
    return types.boolean(pointer), lambda context, builder, _, args: cgutils.is_null(builder, args[0])


@intrinsic
def first_present(_: Any, first: types.Type, second: types.Type) -> Any:
    """Of two pointers, the first unless it is None."""
    chosen = int(first == types.none)
    return (first, second)[chosen](first, second), lambda context, builder, _, args: args[chosen]


def _reinterpreter(element: types.Type) -> Any:
    result = types.CPointer(element)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
        return builder.bitcast(args[0], context.get_value_type(result))

    return intrinsic(lambda _, pointer: (result(pointer), emit))


as_float32, as_float64 = _reinterpreter(types.float32), _reinterpreter(types.float64)
