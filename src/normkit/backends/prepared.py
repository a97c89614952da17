"""Launchers that are written in Python. A call is checked and prepared once for each kind of operands."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from normkit import fallback, internals
from normkit.backends.backend import Launcher
from normkit.backends.cache import cache, remember
from normkit.backends.tensors import is_plain
from normkit.spec import checks
from normkit.spec.families import Family
from normkit.spec.operands import Operands, Results
from normkit.spec.options import Options
from normkit.spec.shapes import NeedsGrad

Prepared = Callable[[Operands], Results | None]

_MOST_CALLS_OF_ONE_SHAPE = 16  # they differ in dtypes, strides and the like, and are tried in turn

_is_absent = functools.partial(operator.is_, None)


def launcher_of(family: Family, prepare: Callable[[Options, Operands, NeedsGrad], Prepared]) -> Launcher:
    """What `prepare` gives for a checked call then serves all operands of those dtypes, shapes, strides and devices."""

    def launch(options: Options, operands: Any, needs_grad: NeedsGrad) -> Results | None:
        try:
            key = prepare, options, needs_grad, operands["x"].shape, *operands
            known = cache.get(key, ())
        except (TypeError, RuntimeError):  # an option that is no plain value, or nested input
            return None
        for guards, reaches, run in known:
            if all(map(operator.call, guards, operands.values())):
                for name, reach in reaches:  # a view's storage can be freed or shrunk at any time
                    checks.memory(name, operands[name], reach)
                return run(operands)
        if not all(tensor is None or is_plain(tensor) for tensor in operands.values()):
            return None
        checks.call(family, options, operands)
        run = prepare(checks.with_plain_numbers(family, options), operands, needs_grad)
        guards = [_is_absent if tensor is None else internals.likeness_to(tensor) for tensor in operands.values()]
        fallback.warn_of_stand_ins()
        reaches = [(name, checks.reach_of(tensor)) for name, tensor in operands.items() if tensor is not None]
        remember(key, ((guards, reaches, run), *known[: _MOST_CALLS_OF_ONE_SHAPE - 1]))
        return run(operands)

    return launch
