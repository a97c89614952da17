"""Conversions between float32 vectors and the 16-bit formats, as LLVM IR."""

from typing import Any

import torch
from llvmlite import ir
from numba import types

from normkit.kernels.cpu.vector import (
    F32,
    HAS_AVX512,
    HAS_ONLY_AVX2,
    I32,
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


def _decode_bfloat16(builder: Any, stored: ir.Value) -> ir.Value:
    if not HAS_ONLY_AVX2:
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), _words(16)), FLOATS)
    # A load can fill both halves of a register for free, and one byte shuffle then puts all eight values in place.
    order = ir.Constant(ir.VectorType(I8, 32), [byte for low in range(0, 16, 2) for byte in (-1, -1, low, low + 1)])
    doubled = [builder.bitcast(joined(builder, half, half), order.type) for half in halves(builder, stored)]
    pieces = [call(builder, "llvm.x86.avx2.pshuf.b", order.type, [piece, order]) for piece in doubled]
    return builder.bitcast(joined(builder, *pieces), FLOATS)


def _encode_bfloat16(builder: Any, value: ir.Value) -> ir.Value:
    if HAS_AVX512 and has_feature("avx512bf16"):
        name, pair = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", halves(builder, value)[::-1]
        return builder.bitcast(call(builder, name, ir.VectorType(_BFloat(), LANES), pair), HALVES)

    def on_halves(name: str, *operands: ir.Value) -> ir.Value:
        return call(builder, f"llvm.{name}.v{LANES}i16", HALVES, operands)

    # Rounding in 16-bit lanes takes half the instructions. AVX2 gathers them cheaply only within 128 bits, so there
    # the middle quarters change places, and change back at the end.
    order = [*range(4), *range(8, 12), *range(4, 8), *range(12, 16)] if HAS_ONLY_AVX2 else range(LANES)
    parts = builder.bitcast(value, ir.VectorType(I16, 2 * LANES))
    dropped, kept = (shuffled(builder, [2 * lane + part for lane in order], parts) for part in (0, 1))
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
