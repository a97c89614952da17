"""A vector for Numba. LLVM lowers it to two or more registers of AVX-512, AVX2 or NEON.

Vectors hold float32, or float64 once widened. Operators mix them freely with scalars and promote as NumPy does,
except that a scalar never widens a vector. Comparisons give a predicate for `where`.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


def has_feature(feature: str) -> bool:
    """Whether the target has an x86 feature. This follows NUMBA_CPU_FEATURES."""
    return f"+{feature}" in TARGET[2].split(",")


TARGET = cpu_target.target_context.codegen().magic_tuple()  # triple, processor, features

HAS_AVX512 = has_feature("avx512f") and has_feature("avx512dq")
HAS_STREAMING_STORES = has_feature("avx")
HAS_ONLY_AVX2 = has_feature("avx2") and not HAS_AVX512

# Two registers give each loop independent chains to overlap.
# On AVX-512 that is 11% faster than one, and four are no better.
LANES = 32 if HAS_AVX512 else 16

Vector = Any  # for annotations in kernels, which Numba ignores

F32, I1, I32, I64 = ir.FloatType(), ir.IntType(1), ir.IntType(32), ir.IntType(64)
_ALL, _AS_SET = ir.IntType(16)(-1), I32(4)  # for AVX-512 intrinsics: every lane, and the current rounding mode


class VectorType(types.Type):
    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"vector_{element}")


narrow_vector, wide_vector, predicate = (VectorType(t) for t in (types.float32, types.float64, types.boolean))


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), LANES))


def lanes_of(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, LANES)


def constant(element: ir.Type, value: float) -> ir.Constant:
    return ir.Constant(lanes_of(element), [value] * LANES)


def broadcast(builder: Any, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(ir.Constant(lanes_of(scalar.type), ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, constant(I32, 0))


def call(builder: Any, name: str, result: ir.Type, operands: Sequence[ir.Value], **options: Any) -> ir.Value:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands, **options)


def shuffled(builder: Any, indices: Iterable[int], first: ir.Value, second: ir.Value | None = None) -> ir.Value:
    chosen = list(indices)
    order = ir.Constant(ir.VectorType(I32, len(chosen)), chosen)
    return builder.shuffle_vector(first, first if second is None else second, order)


def halves(builder: Any, vector: ir.Value) -> list[ir.Value]:
    """Of a whole vector, these are the two registers that x86's own intrinsics take."""
    size = vector.type.count // 2
    return [shuffled(builder, range(start, start + size), vector) for start in (0, size)]


def joined(builder: Any, low: ir.Value, high: ir.Value) -> ir.Value:
    return shuffled(builder, range(2 * low.type.count), low, high)


def convert(context: Any, builder: Any, value: ir.Value, source: types.Type, target: VectorType) -> ir.Value:
    if source == target:
        return value
    if not isinstance(source, VectorType):
        return broadcast(builder, context.cast(builder, value, source, target.element))
    return (builder.fpext if target == wide_vector else builder.fptrunc)(value, context.get_value_type(target))


def _promoted(*operands: types.Type) -> VectorType:
    return wide_vector if wide_vector in operands else narrow_vector


def _define(python_operator: Callable[..., Any], emit: Callable[..., ir.Value], result: Any = None) -> None:
    # Lowered directly: an @overload would cost a compilation for each pair of operand types.
    @type_callable(python_operator)
    def _(context: Any) -> Any:
        def typer(left: types.Type, right: types.Type) -> Any:
            is_ours = isinstance(left, VectorType) or isinstance(right, VectorType)
            return (result or _promoted(left, right)) if is_ours else None

        return typer

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        common = _promoted(*signature.args)
        operands = [convert(context, builder, *pair, common) for pair in zip(values, signature.args, strict=True)]
        return emit(builder, *operands)

    for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(python_operator, *pair)(lower)


def _arithmetic(instruction: str) -> Callable[..., ir.Value]:
    return lambda builder, left, right: getattr(builder, instruction)(left, right, flags=["contract"])


def _comparison(symbol: str) -> Callable[..., ir.Value]:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define(getattr(operator, _name), _arithmetic(_instruction))
    _define(getattr(operator, f"i{_name}"), _arithmetic(_instruction))
for _name, _symbol in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">=")):
    _define(getattr(operator, _name), _comparison(_symbol), predicate)


def _conversion(target: VectorType) -> Any:
    def typer(_: Any, value: types.Type) -> Any:
        return target(value), lambda context, builder, _, args: convert(context, builder, args[0], value, target)

    return intrinsic(typer)


narrow = _conversion(narrow_vector)  # a float32 vector, from a scalar or a vector
wide = _conversion(wide_vector)  # a float64 vector, likewise


@intrinsic
def lane_numbers(_: Any) -> Any:
    """0, 1, 2 and so on, in float64."""
    return wide_vector(), lambda *_: ir.Constant(lanes_of(ir.DoubleType()), [*map(float, range(LANES))])


@intrinsic
def like(_: Any, model: VectorType, value: types.Type) -> Any:
    """`value` as a vector of the precision of `model`."""
    return model(model, value), lambda context, builder, _, args: convert(context, builder, args[1], value, model)


@intrinsic
def where(_: Any, condition: types.Type, chosen: types.Type, other: types.Type) -> Any:
    """A choice for each lane, or for all of them if the condition is a plain boolean. Scalars alone give a scalar."""
    if not any(isinstance(operand, VectorType) for operand in (condition, chosen, other)):
        signature = types.float64(types.boolean, types.float64, types.float64)
        return signature, lambda context, builder, _, args: builder.select(*args)
    result = _promoted(chosen, other)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
        branches = convert(context, builder, args[1], chosen, result), convert(context, builder, args[2], other, result)
        return builder.select(args[0], *branches)

    return result(condition, chosen, other), emit


def _suffix(kind: types.Type) -> str:
    return f"v{LANES}f{kind.element.bitwidth}" if isinstance(kind, VectorType) else f"f{kind.bitwidth}"


def _elementwise(name: str) -> Any:
    def typer(_: Any, value: VectorType) -> Any:
        function = f"llvm.{name}.{_suffix(value)}"
        return value(value), lambda context, builder, _, args: call(builder, function, args[0].type, args)

    return intrinsic(typer)


absolute = _elementwise("fabs")
square_root = _elementwise("sqrt")


@intrinsic
def count_lanes(_: Any, condition: VectorType) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
        return builder.zext(builder.ctpop(builder.bitcast(args[0], ir.IntType(LANES))), I64)

    return types.int64(condition), emit


@intrinsic
def total(_: Any, value: VectorType) -> Any:
    """The sum of the lanes, in a fixed order."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
        element = args[0].type.element
        name = f"llvm.vector.reduce.fadd.{_suffix(value)}"
        return call(builder, name, element, [element(-0.0), args[0]], fastmath=["reassoc"])

    return value.element(value), emit


def _bounded(builder: Any, name: str, value: ir.Value, bound: ir.Value) -> ir.Value:
    """The "min" or "max" of the two. NaN stays NaN."""
    if HAS_ONLY_AVX2:  # for a bound of zero, LLVM would choose two instructions
        pairs = zip(halves(builder, bound), halves(builder, value), strict=True)
        return joined(builder, *[call(builder, f"llvm.x86.avx.{name}.ps.256", pair[0].type, pair) for pair in pairs])
    return builder.select(builder.fcmp_ordered("<" if name == "max" else ">", value, bound), bound, value)


def _bound(name: str) -> Any:
    def typer(_: Any, value: VectorType, bound: types.Type) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
            return _bounded(builder, name, args[0], convert(context, builder, args[1], bound, narrow_vector))

        return narrow_vector(narrow_vector, bound), emit

    return intrinsic(typer)


at_least = _bound("max")  # (value, bound) in float32. NaN stays NaN
at_most = _bound("min")


def _floor_within(builder: Any, value: ir.Value, lowest: float, highest: float) -> tuple[ir.Value, ir.Value]:
    """The clamped value, and its floor. NaN stays NaN."""
    value = _bounded(builder, "min", _bounded(builder, "max", value, constant(F32, lowest)), constant(F32, highest))
    return value, call(builder, f"llvm.floor.v{LANES}f32", value.type, [value])


@intrinsic
def fraction(_: Any, exponent: VectorType) -> Any:
    """exponent − ⌊exponent⌋, or any finite number where 2^exponent is beyond float32. NaN stays NaN."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
        if not HAS_AVX512:
            return builder.fsub(*_floor_within(builder, args[0], -127, 128))
        name, round_down = "llvm.x86.avx512.mask.reduce.ps.512", I32(9)
        pieces = [call(builder, name, x.type, [x, round_down, x, _ALL, _AS_SET]) for x in halves(builder, args[0])]
        return joined(builder, *pieces)

    return narrow_vector(exponent), emit


@intrinsic
def times_power_of_two(_: Any, value: VectorType, exponent: VectorType) -> Any:
    """value · 2^⌊exponent⌋. Below −126 the result may be flushed to zero."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
        if HAS_AVX512:
            name = "llvm.x86.avx512.mask.scalef.ps.512"
            pairs = zip(halves(builder, args[0]), halves(builder, args[1]), strict=True)
            return joined(builder, *[call(builder, name, x.type, [x, n, x, _ALL, _AS_SET]) for x, n in pairs])
        # Adding 2^23 leaves the biased exponent in the low bits, with no conversion that NaN could upset.
        biased = builder.fadd(_floor_within(builder, args[1], -127, 128)[1], constant(F32, 2**23 + 127))
        power = builder.shl(builder.bitcast(biased, lanes_of(I32)), constant(I32, 23))
        return builder.fmul(args[0], builder.bitcast(power, args[0].type), flags=["contract"])

    return narrow_vector(value, exponent), emit


@intrinsic
def split_exponent(_: Any, value: VectorType) -> Any:
    """(m, e) with value = m · 2^e and m in [√½, √2), for positive normal float32 values."""
    result = types.UniTuple(narrow_vector, 2)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> ir.Value:
        bits, shift = builder.bitcast(args[0], lanes_of(I32)), constant(I32, 23)
        exponent = builder.ashr(builder.sub(bits, constant(I32, 0x3F3504F3)), shift)  # the bits of √½
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), args[0].type)
        return context.make_tuple(builder, result, [mantissa, builder.sitofp(exponent, args[0].type)])

    return result(value), emit
