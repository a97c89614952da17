"""`min`, `max` and `int` for kernels. Numba's own cost a whole compilation for each combination of types."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _extreme(symbol: str) -> Any:
    def typer(_: Any, *numbers: types.Type) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            best, *others = cgutils.unpack_tuple(builder, args[0])
            for other in others:
                best = builder.select(builder.icmp_signed(symbol, other, best), other, best)
            return best

        are_integers = all(isinstance(number, types.Integer) for number in numbers)
        return (types.int64(types.StarArgUniTuple(types.int64, len(numbers))), emit) if are_integers else None

    return intrinsic(typer)


@intrinsic
def _integer(_: Any, value: types.Type) -> Any:
    return types.int64(value), lambda context, builder, _, args: context.cast(builder, args[0], value, types.int64)


BUILTINS = {"min": _extreme("<"), "max": _extreme(">"), "int": _integer}  # the first two take only integers
