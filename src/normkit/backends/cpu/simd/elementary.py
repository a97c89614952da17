"""exp2 and log2 on float32 vectors, within about one unit in the last place. The polynomials are minimax fits."""

import math

from normkit.backends.cpu.simd.functions import helper
from normkit.backends.cpu.simd.vector import Vector, fraction, narrow, split_exponent, times_power_of_two

LOG2_E = 1 / math.log(2)


@helper
def exp2(t: Vector) -> Vector:
    """2^t. NaN gives NaN. The chain of dependent steps is kept short, since that is what bounds SiLU's speed."""
    f = fraction(t)
    square = f * f
    high = (0.24016445 + f * 0.0557999132) + square * (0.00901703028 + f * 0.00186713009)
    return ((1.0 + f * 0.693151312) + square * high) * times_power_of_two(narrow(1.0), t)


@helper
def log2(value: Vector) -> Vector:
    """For positive normal values; the result for any other is unspecified."""
    mantissa, exponent = split_exponent(value)
    f = mantissa - 1.0
    high = 0.286707457 + f * (-0.250069047 + f * (0.236890367 + f * -0.145744442))
    return exponent + f * (1.44269477 + f * (-0.721357149 + f * (0.480939445 + f * (-0.360087216 + f * high))))
