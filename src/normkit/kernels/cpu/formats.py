"""Conversions between float32 vectors and the 16-bit formats, as LLVM IR."""

from typing import Any

import torch
from llvmlite import ir
from numba import types

from normkit.kernels.cpu.vector import F32, I32, TARGET, call, constant, has_feature, joined, lanes_of, registers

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

FLOATS, WORDS, HALVES, IEEE_HALVES = (lanes_of(t) for t in (F32, I32, ir.IntType(16), ir.HalfType()))


class _BFloat(ir.Type):
    """LLVM's bfloat, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


def decode(builder: Any, stored: ir.Value, element: types.Type) -> ir.Value:
    if element == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), _words(16)), FLOATS)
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
    """Round to nearest even. NaN stays NaN."""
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


def _drop_bits(builder: Any, bits: ir.Value, count: int) -> ir.Value:
    odd = builder.and_(builder.lshr(bits, _words(count)), _words(1))
    return builder.lshr(builder.add(builder.add(bits, _words((1 << count - 1) - 1)), odd), _words(count))


def _encode_bfloat16(builder: Any, value: ir.Value) -> ir.Value:
    if has_feature("avx512bf16"):
        name, pieces = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", registers(builder, value)
        pairs = zip(pieces[1::2], pieces[::2], strict=True)
        converted = [call(builder, name, ir.VectorType(_BFloat(), 32), pair) for pair in pairs]
        return builder.bitcast(joined(builder, converted), HALVES)
    rounded = _drop_bits(builder, builder.bitcast(value, WORDS), 16)
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", value, value), _words(0x7FC0), rounded), HALVES)


def _encode_float16(builder: Any, value: ir.Value) -> ir.Value:
    bits = builder.bitcast(value, WORDS)
    magnitude = builder.and_(bits, _words(0x7FFFFFFF))
    # Adding 0.5 leaves a subnormal's rounded digits in the low bits.
    aligned = builder.fadd(builder.bitcast(magnitude, FLOATS), constant(F32, 0.5))
    result = builder.sub(builder.bitcast(aligned, WORDS), _words(0x3F000000))
    normal = _drop_bits(builder, builder.sub(magnitude, _words(112 << 23)), 13)
    for lowest, encoded in ((113 << 23, normal), (143 << 23, _words(0x7C00)), (0x7F800001, _words(0x7E00))):
        result = builder.select(builder.icmp_unsigned(">=", magnitude, _words(lowest)), encoded, result)
    return builder.trunc(builder.or_(result, builder.and_(builder.lshr(bits, _words(16)), _words(0x8000))), HALVES)
