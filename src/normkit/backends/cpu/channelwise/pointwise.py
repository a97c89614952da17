"""What the steps of both layouts do with one vector of data. The tables are explained in `schedule.py`."""

from normkit.backends.cpu.call.arguments import Arguments
from normkit.backends.cpu.epilogue import applied, differentiated, finished
from normkit.backends.cpu.simd.functions import helper
from normkit.backends.cpu.simd.memory import load, store, store_result
from normkit.backends.cpu.simd.vector import Vector, at_least, narrow, where

Coefficients = tuple[Vector, Vector, Vector, Vector]  # centre, gain, offset, and prelu or else the floor
GradientSums = tuple[Vector, Vector, Vector]  # Σ dz, Σ dz·(x − centre), and the gradient of that prelu or floor
DxTerms = tuple[Vector, Vector, Vector]  # unit, dx_factor and dx_offset


@helper
def write_output(args: Arguments, index: int, lanes: int, valid: Vector, coefficients: Coefficients) -> None:
    centre, gain, offset, prelu = coefficients
    z = applied(load(args.x, index, lanes), (centre, gain, offset))
    z = at_least(z, prelu) if args.has_floor else z
    y = finished(args, index, lanes, z, narrow(prelu) if args.has_prelu else narrow(args.negative_slope))
    store_result(args.y, index, lanes, where(valid, y, 0.0), args.streams)


@helper
def gradients_at(
    args: Arguments, index: int, lanes: int, deviation: Vector, coefficients: Coefficients
) -> tuple[Vector, Vector]:
    """Those of what the skip is added to, and of the negative slope."""
    _, gain, offset, prelu = coefficients
    z = load(args.x, index, lanes) if args.x_is_output else deviation * gain + offset
    z = at_least(z, prelu) if args.has_floor else z
    return differentiated(args, index, lanes, z, narrow(prelu) if args.has_prelu else narrow(args.negative_slope))


@helper
def above_floor(args: Arguments, dz: Vector, deviation: Vector, coefficients: Coefficients) -> Vector:
    """The share of dz that does not go to the floor. At a tie that is half, as in `torch.maximum`."""
    _, gain, offset, floor = coefficients
    z = deviation * gain + offset
    return where(z < floor, 0.0, where(z > floor, dz, dz * 0.5)) if args.has_floor else dz


@helper
def add_gradient(
    sums: GradientSums, args: Arguments, index: int, lanes: int, valid: Vector, coefficients: Coefficients
) -> GradientSums:
    (centre, _, _, _), (gradients, products, learned) = coefficients, sums
    deviation = where(valid, load(args.x, index, lanes) - centre, 0.0)
    whole, dprelu = gradients_at(args, index, lanes, deviation, coefficients)
    whole = where(valid, whole, 0.0)
    store(args.dz, index, lanes, whole)
    dz = above_floor(args, whole, deviation, coefficients)
    learned += whole - dz if args.has_floor else where(valid, dprelu, 0.0)
    return gradients + dz, products + dz * deviation, learned


@helper
def learns_activation(args: Arguments) -> bool:
    """Whether the third of the sums is wanted. Otherwise LLVM drops it."""
    return args.has_dprelu or args.has_dfloor


@helper
def holds_dz(args: Arguments) -> bool:
    """Whether dx's memory does until dx is written. Its lines are then in the cache already."""
    return args.has_dz and not args.has_dskip


@helper
def write_input_gradient(
    args: Arguments, index: int, lanes: int, valid: Vector, coefficients: Coefficients, terms: DxTerms
) -> None:
    (centre, gain, _, _), (unit, dx_factor, dx_offset) = coefficients, terms
    deviation = load(args.x, index, lanes) - centre
    if args.has_dz:
        dz = load(args.dz, index, lanes)
    else:
        dz, _ = gradients_at(args, index, lanes, deviation, coefficients)
        store_result(args.dskip, index, lanes, where(valid, dz, 0.0), args.streams)
    dz = above_floor(args, dz, deviation, coefficients)
    dx = dz * gain + (deviation * unit * dx_factor + dx_offset) if args.through_moments else dz * gain
    store_result(args.dx, index, lanes, where(valid, dx, 0.0), 0 if holds_dz(args) else args.streams)
