"""What a row is divided by, for scalars and for vectors. See `Divisor` in `spec/options.py`."""

from normkit.backends.cpu.call.arguments import Arguments
from normkit.backends.cpu.call.records import CODES
from normkit.backends.cpu.simd.functions import helper
from normkit.backends.cpu.simd.vector import Vector, square_root, where

STD, RMS, CLAMPED_LENGTH = CODES["std"], CODES["rms"], CODES["clamped_length"]
_ONE_BUT_FOR_ROUNDING = 1 - 2.0**-22


@helper
def share_of_each(args: Arguments, width: int) -> float:
    """What one square counts for under the root."""
    return 1 / width if args.divisor == STD or args.divisor == RMS else 1.0


@helper
def inverse_spread_of(args: Arguments, squares: Vector, width: int) -> Vector:
    if args.divisor == CLAMPED_LENGTH:
        length = square_root(squares)
        return 1.0 / where(length < args.eps, args.eps, length)
    inverse = 1.0 / square_root(squares * share_of_each(args, width) + args.eps)
    return where(args.divisor == STD and width == 1, 0.0, inverse)  # so that a lone element's gradient is exactly zero


@helper
def mean_terms(
    args: Arguments, inverse_spread: Vector, gradients: Vector, products: Vector, width: int
) -> tuple[Vector, Vector]:
    """From Σ g and Σ g·normalized, the a and b of dx = (g − a − normalized·b)·inverse_spread."""
    product = products * share_of_each(args, width)
    if args.divisor == CLAMPED_LENGTH:  # a clamped length does not depend on x
        product = where(inverse_spread * args.eps >= _ONE_BUT_FOR_ROUNDING, 0.0, product)
    return where(args.divisor == STD, gradients * (1 / width), 0.0), product
