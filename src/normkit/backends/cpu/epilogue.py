"""What is fused after any norm, on one vector: y = act(z + skip)·gate_act(gate), with z = norm·scale + shift.

`operands` is anything with the operands' pointers: the call's record, or one row of it.
"""

from normkit.backends.cpu.activation import activate
from normkit.backends.cpu.call.arguments import Arguments
from normkit.backends.cpu.simd.functions import helper
from normkit.backends.cpu.simd.memory import Pointer, load, load_factor, store, store_result
from normkit.backends.cpu.simd.vector import Vector, where

Affine = tuple[Vector, Vector, Vector]  # centre, gain and offset: (x − centre)·gain + offset


@helper
def applied(x: Vector, affine: Affine) -> Vector:
    centre, gain, offset = affine
    return (x - centre) * gain + offset


@helper
def finished(operands: Arguments, index: int, lanes: int, z: Vector, negative_slope: Vector) -> Vector:
    z += load(operands.skip, index, lanes)
    y, _ = activate(operands.act, z, z, negative_slope)
    if operands.gates_output:
        gate, _ = activate(operands.gate_act, load(operands.gate, index, lanes), z, negative_slope)
        y *= gate
    return y


@helper
def differentiated(
    operands: Arguments, index: int, lanes: int, z: Vector, negative_slope: Vector
) -> tuple[Vector, Vector]:
    """The gradients of z and of the negative slope. That of the gate is stored."""
    z += load(operands.skip, index, lanes)
    dy = load(operands.dy, index, lanes)
    if operands.gates_output:
        activated, _ = activate(operands.act, z, z, negative_slope)
        gate, dgate = activate(operands.gate_act, load(operands.gate, index, lanes), dy * activated, negative_slope)
        store_result(operands.dgate, index, lanes, dgate, operands.streams)
        dy *= gate
    _, dz = activate(operands.act, z, dy, negative_slope)
    return dz, where(z > 0.0, 0.0, dy * z)


# Where scale and shift have one value for each sample and channel, they merge with the weight and the bias.


@helper
def weight_at(weight: Pointer, unit_offset: bool, index: int, lanes: int) -> Vector:
    values = load_factor(weight, index, lanes)
    return values + 1.0 if unit_offset and weight is not None else values


@helper
def modulated(args: Arguments, weight: Vector, sample: int, channel: int, lanes: int) -> tuple[Vector, Vector]:
    """The weight and the bias, after the sample's scale and shift."""
    scale = load_factor(args.scale, sample * args.scale_step_0 + channel, lanes)
    shift = load(args.shift, sample * args.shift_step_0 + channel, lanes)
    return weight * scale, load(args.bias, channel, lanes) * scale + shift


@helper
def differentiate_modulation(
    args: Arguments, weight: Vector, sample: int, channel: int, lanes: int, gradient: Vector, product: Vector
) -> tuple[Vector, Vector]:
    """From a sample's Σ dz and Σ dz·normalized: stores dscale and dshift, and gives its share of dweight and dbias."""
    index = sample * args.features + channel
    store(args.dscale, index, lanes, product * weight + gradient * load(args.bias, channel, lanes))
    store(args.dshift, index, lanes, gradient)
    scale = load_factor(args.scale, sample * args.scale_step_0 + channel, lanes)
    return product * scale, gradient * scale
