"""Launchers that are written in Python. A call is checked and prepared once for each kind of operands."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from normkit import internals
from normkit.spec import checks
from normkit.spec.families import Family
from normkit.spec.operands import PLAIN_TYPES, Operands, Results
from normkit.spec.options import Options
from normkit.spec.shapes import Wanted
from normkit.spec.signature import Cache

# None means that the call was refused, and that nothing has changed.
Launcher = Callable[[Options, Operands, Wanted], Results | None]
Prepared = Callable[[Operands], Results | None]

_MOST_CALLS_OF_ONE_SHAPE = 16  # they differ in dtypes, strides and the like, and are tried in turn

# For each launcher, options, shape and names of operands: guards, the memory that each spans, and what to run.
prepared = Cache()

_is_absent = functools.partial(operator.is_, None)


def refuse(operands: Operands) -> None:
    return None


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and not tensor.is_nested and internals.has_storage(tensor)


def launcher_of(family: Family, prepare: Callable[[Options, Operands, Wanted], Prepared]) -> Launcher:
    """What `prepare` gives for a checked call then serves all operands of those dtypes, shapes, strides and devices."""

    def launch(options: Options, operands: Any, wanted: Wanted) -> Results | None:
        try:
            key = prepare, options, wanted, operands["x"].shape, *operands
            known = prepared.get(key, ())
        except (TypeError, RuntimeError):  # an option that is no plain value, or nested input
            return None
        for guards, reaches, run in known:
            if all(map(operator.call, guards, operands.values())):
                for name, reach, itemsize in reaches:  # a view's storage can be freed or shrunk at any time
                    tensor = operands[name]
                    if (tensor.storage_offset() + reach) * itemsize > tensor.untyped_storage().nbytes():
                        checks.memory(name, tensor)
                return run(operands)
        if not all(tensor is None or _is_plain(tensor) for tensor in operands.values()):
            return None
        checks.call(family, options, operands)
        run = prepare(checks.with_plain_numbers(family, options), operands, wanted)
        guards = [_is_absent if tensor is None else internals.likeness_to(tensor) for tensor in operands.values()]
        reaches = [(name, checks.reach_of(t), t.itemsize) for name, t in operands.items() if t is not None]
        prepared.add(key, ((guards, reaches, run), *known[: _MOST_CALLS_OF_ONE_SHAPE - 1]))
        return run(operands)

    return launch
