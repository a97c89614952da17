"""Conversions between float32 vectors and the 16-bit formats, as LLVM IR."""

from collections.abc import Iterable
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types

from normkit.backends.cpu.simd.vector import (
    F32,
    HAS_AVX512,
    HAS_ONLY_AVX2,
    I32,
    I64,
    LANES,
    TARGET,
    call,
    constant,
    halves,
    has_feature,
    joined,
    lanes_of,
    shuffled,
)

binding.initialize_native_asmparser()  # for `_shuffled_bytes`

# Numba has no 16-bit floats on the CPU, so two integer types stand for them.
BFLOAT16, FLOAT16 = types.uint16, types.int16

ELEMENTS = {
    torch.float64: types.float64,
    torch.float32: types.float32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.int64: types.int64,
    torch.bool: types.uint8,
}

I8, I16 = ir.IntType(8), ir.IntType(16)
FLOATS, WORDS, HALVES, IEEE_HALVES = (lanes_of(t) for t in (F32, I32, I16, ir.HalfType()))


class _BFloat(ir.Type):
    """LLVM's bfloat, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


def decode(builder: Any, stored: ir.Value, element: types.Type) -> ir.Value:
    if element == BFLOAT16:
        return _decode_bfloat16(builder, stored)
    if element != FLOAT16:
        return stored
    if _converts_float16():
        return builder.fpext(builder.bitcast(stored, IEEE_HALVES), FLOATS)
    bits = builder.zext(stored, WORDS)
    shifted = builder.shl(builder.and_(bits, _words(0x7FFF)), _words(13))
    rebiased = builder.bitcast(builder.fmul(builder.bitcast(shifted, FLOATS), constant(F32, 2.0**112)), WORDS)
    is_special = builder.icmp_unsigned(">=", shifted, _words(0x7C00 << 13))
    magnitude = builder.select(is_special, builder.or_(shifted, _words(0x7F800000)), rebiased)
    return builder.bitcast(builder.or_(magnitude, builder.shl(builder.and_(bits, _words(0x8000)), _words(16))), FLOATS)


def encode(builder: Any, value: ir.Value, element: types.Type) -> ir.Value:
    """Round to nearest even. NaN, which arithmetic always leaves quiet, stays NaN."""
    if element == BFLOAT16:
        return _encode_bfloat16(builder, value)
    if element != FLOAT16:
        return value
    if _converts_float16():
        return builder.bitcast(builder.fptrunc(value, IEEE_HALVES), HALVES)
    return _encode_float16(builder, value)


def _words(value: int) -> ir.Constant:
    return constant(I32, value)


def _converts_float16() -> bool:
    # Without F16C, LLVM would call a compiler runtime that the JIT does not have.
    return has_feature("f16c") or TARGET[0].startswith(("aarch64", "arm64"))


def _shuffled_bytes(builder: Any, register: ir.Value, order: list[int]) -> ir.Value:
    """AVX2's byte shuffle, in which −1 gives zero. As assembly, because LLVM would merge it into slower shuffles."""
    kind = ir.VectorType(I8, 32)
    shuffle = ir.InlineAsm(ir.FunctionType(kind, [kind, kind]), "vpshufb $2, $1, $0", "=x,x,x")
    return builder.call(
        shuffle, [builder.bitcast(register, kind), ir.Constant(kind, order)], attrs=("readnone", "nounwind")
    )


def _decode_bfloat16(builder: Any, stored: ir.Value) -> ir.Value:
    if not HAS_ONLY_AVX2:
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), _words(16)), FLOATS)
    # A load can fill both halves of a register for free, and one byte shuffle then puts all eight values in place.
    order = [byte for low in range(0, 16, 2) for byte in (-1, -1, low, low + 1)]
    pieces = [_shuffled_bytes(builder, joined(builder, half, half), order) for half in halves(builder, stored)]
    return builder.bitcast(joined(builder, *pieces), FLOATS)


def _split_words(builder: Any, value: ir.Value) -> tuple[ir.Value, ir.Value, Iterable[int]]:
    """The low and the high 16 bits of each lane, and the shuffle that puts either in the lanes' order."""
    if not HAS_ONLY_AVX2:
        parts = builder.bitcast(value, ir.VectorType(I16, 2 * LANES))
        low, high = (shuffled(builder, range(part, 2 * LANES, 2), parts) for part in (0, 1))
        return low, high, range(LANES)
    # AVX2 shuffles cheaply only within 128 bits, which leaves the middle quarters exchanged.
    lows_first = [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15] * 2
    quarters = [
        builder.bitcast(_shuffled_bytes(builder, half, lows_first), ir.VectorType(I64, 4))
        for half in halves(builder, value)
    ]
    low, high = (builder.bitcast(shuffled(builder, order, *quarters), HALVES) for order in ((0, 4, 2, 6), (1, 5, 3, 7)))
    return low, high, [*range(4), *range(8, 12), *range(4, 8), *range(12, 16)]


def _encode_bfloat16(builder: Any, value: ir.Value) -> ir.Value:
    if HAS_AVX512 and has_feature("avx512bf16"):
        name, pair = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", halves(builder, value)[::-1]
        return builder.bitcast(call(builder, name, ir.VectorType(_BFloat(), LANES), pair), HALVES)

    def on_halves(name: str, *operands: ir.Value) -> ir.Value:
        return call(builder, f"llvm.{name}.v{LANES}i16", HALVES, operands)

    # Rounding in 16-bit lanes takes half the instructions.
    dropped, kept, order = _split_words(builder, value)
    is_even = builder.and_(builder.not_(kept), constant(I16, 1))
    carry = builder.lshr(on_halves("usub.sat", dropped, is_even), constant(I16, 15))
    # Only a NaN of all ones can overflow: a positive one saturates, and a negative one is caught by the maximum.
    return shuffled(builder, order, on_halves("umax", kept, on_halves("sadd.sat", kept, carry)))


def _encode_float16(builder: Any, value: ir.Value) -> ir.Value:
    bits = builder.bitcast(value, WORDS)
    magnitude = builder.and_(bits, _words(0x7FFFFFFF))
    # Adding 0.5 leaves a subnormal's rounded digits in the low bits.
    aligned = builder.fadd(builder.bitcast(magnitude, FLOATS), constant(F32, 0.5))
    result = builder.sub(builder.bitcast(aligned, WORDS), _words(0x3F000000))
    is_odd = builder.and_(builder.lshr(magnitude, _words(13)), _words(1))
    normal = builder.lshr(builder.add(builder.sub(magnitude, _words((112 << 23) - 0xFFF)), is_odd), _words(13))
    for lowest, encoded in ((113 << 23, normal), (143 << 23, _words(0x7C00)), (0x7F800001, _words(0x7E00))):
        result = builder.select(builder.icmp_unsigned(">=", magnitude, _words(lowest)), encoded, result)
    return builder.trunc(builder.or_(result, builder.and_(builder.lshr(bits, _words(16)), _words(0x8000))), HALVES)
