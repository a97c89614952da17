"""Activations and their derivatives on vectors. All of them pass NaN through."""

import math

from normkit.backends.cpu.call.records import CODES
from normkit.backends.cpu.simd.elementary import LOG2_E, exp2
from normkit.backends.cpu.simd.functions import helper, one_of
from normkit.backends.cpu.simd.vector import Vector, absolute, at_least, at_most, where
from normkit.spec.activations import ACTIVATIONS

# gelu_tanh(z) = z·sigmoid(z·(LINEAR + CUBIC·z²))
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR
PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)


@helper
def normal_distribution(z: Vector) -> tuple[Vector, Vector]:
    """Φ(z) within 1e-7 (Abramowitz and Stegun 26.2.17), and the density φ(z)."""
    density = PEAK_DENSITY * exp2(z * z * (-0.5 * LOG2_E))
    t = 1.0 / (1.0 + 0.2316419 * absolute(z))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return where(z < 0.0, tail, 1.0 - tail), density


# Each function gives the activation of z, and dy times its derivative. LLVM drops the half that is not used.


def identity(z: Vector, dy: Vector, negative_slope: Vector) -> tuple[Vector, Vector]:
    return z, dy


def relu(z: Vector, dy: Vector, negative_slope: Vector) -> tuple[Vector, Vector]:
    return at_least(z, 0.0), where(z <= 0.0, 0.0, dy)


def relu6(z: Vector, dy: Vector, negative_slope: Vector) -> tuple[Vector, Vector]:
    return at_most(at_least(z, 0.0), 6.0), where(z <= 0.0, 0.0, where(z >= 6.0, 0.0, dy))


def leaky_relu(z: Vector, dy: Vector, negative_slope: Vector) -> tuple[Vector, Vector]:
    return where(z > 0.0, z, z * negative_slope), where(z > 0.0, dy, dy * negative_slope)


def silu(z: Vector, dy: Vector, negative_slope: Vector) -> tuple[Vector, Vector]:
    divisor = 1.0 + exp2(z * -LOG2_E)
    gate = 1.0 / divisor
    gated = dy * gate
    return z / divisor, gated + gated * (z - z * gate)


def gelu(z: Vector, dy: Vector, negative_slope: Vector) -> tuple[Vector, Vector]:
    gate, density = normal_distribution(z)
    return z * gate, dy * (gate + z * density)


def gelu_tanh(z: Vector, dy: Vector, negative_slope: Vector) -> tuple[Vector, Vector]:
    square = z * z
    divisor = 1.0 + exp2(z * (-LOG2_E * LINEAR - LOG2_E * CUBIC * square))
    gate = 1.0 / divisor
    return z / divisor, dy * (gate + gate * (z - z * gate) * (LINEAR + 3 * CUBIC * square))


def hardswish(z: Vector, dy: Vector, negative_slope: Vector) -> tuple[Vector, Vector]:
    y = z * at_most(at_least((z + 3.0) * (1 / 6), 0.0), 1.0)
    return y, where(z <= -3.0, 0.0, where(z >= 3.0, dy, dy * (z * (1 / 3) + 0.5)))


def sigmoid(z: Vector, dy: Vector, negative_slope: Vector) -> tuple[Vector, Vector]:
    # From the smaller of y and 1 − y, which keeps the precision of both tails.
    decay = exp2(absolute(z) * -LOG2_E)
    larger = 1.0 / (1.0 + decay)
    return where(z < 0.0, decay * larger, larger), dy * decay * larger * larger


activate = one_of({CODES[name]: globals()[name] for name in ACTIVATIONS})  # (code, z, dy, negative_slope)
