"""What kernels do with one vector of data. The channelwise steps share these between the two layouts.

`affine` is centre, scale and shift, and `slopes` is unit, slope and offset, as in `schedule.py`.
"""

from normkit.kernels.cpu.activation import activate
from normkit.kernels.cpu.helpers import helper
from normkit.kernels.cpu.memory import Pointer, load, store
from normkit.kernels.cpu.record import Arguments
from normkit.kernels.cpu.sums import Sums
from normkit.kernels.cpu.vector import Vector, where

Coefficients = tuple[Vector, Vector, Vector]


@helper
def normalized_at(x: Pointer, index: int, lanes: int, affine: Coefficients) -> Vector:
    centre, scale, shift = affine
    return (load(x, index, lanes) - centre) * scale + shift


@helper
def write_output(args: Arguments, index: int, lanes: int, valid: Vector, affine: Coefficients) -> None:
    z = normalized_at(args.x, index, lanes, affine) + load(args.skip, index, lanes)
    y, _ = activate(args.act, z, z, args.slope)
    store(args.y, index, lanes, where(valid, y, 0.0))


@helper
def add_gradient(sums: Sums, args: Arguments, index: int, lanes: int, valid: Vector, affine: Coefficients) -> Sums:
    """Add to Σ dz and Σ dz·(x − centre)."""
    (centre, scale, shift), (gradients, products) = affine, sums
    deviation = where(valid, load(args.x, index, lanes) - centre, 0.0)
    z = deviation * scale + shift + load(args.skip, index, lanes)
    _, dz = activate(args.act, z, load(args.dy, index, lanes), args.slope)
    dz = where(valid, dz, 0.0)
    store(args.gated, index, lanes, dz)
    return gradients + dz, products + dz * deviation


@helper
def write_input_gradient(
    args: Arguments, index: int, lanes: int, valid: Vector, affine: Coefficients, slopes: Coefficients
) -> None:
    """dx goes to `args.y`."""
    (centre, scale, shift), (unit, slope, offset) = affine, slopes
    deviation = load(args.x, index, lanes) - centre
    if args.has_gated:
        dz = load(args.gated, index, lanes)
    else:
        z = deviation * scale + shift + load(args.skip, index, lanes)
        _, dz = activate(args.act, z, load(args.dy, index, lanes), args.slope)
        store(args.dskip, index, lanes, where(valid, dz, 0.0))
    dx = dz * scale + (deviation * unit * slope + offset) if args.training else dz * scale
    store(args.y, index, lanes, where(valid, dx, 0.0))
