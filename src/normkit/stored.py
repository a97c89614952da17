"""The one table of the names in older pickles, and what each is today.

`pickle` imports `normkit` before any module inside it, so by then the old modules are there to be found.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_TODAYS_NAMES = {
    # Formats 1 and 2
    "surgery.convert:WithTail": "rewrites.convert:WithTail",
    "surgery.freeze:Frozen": "stored:_Frozen",
    "surgery.rewrite:Entry": "analysis.report:Entry",
    "surgery.rewrite:Report": "analysis.report:Report",
    "surgery.traits:_blank": "stored:_blank",
    # Format 1
    "surgery.programs:Accelerated": "stored:_Accelerated",
    "surgery.programs:FusesOnlyResiduals": "stored:_FusesOnlyResiduals",
    # Format 2
    "surgery.calls:NormCall": "acceleration.calls:NormInterceptor",
    "surgery.calls:SequenceCall": "acceleration.calls:SequenceInterceptor",
    "surgery.convert:InWeightDtype": "rewrites.convert:InWeightDtype",
    "surgery.guards:RankCheck": "rewrites.guards:RankCheck",
    "surgery.interception:rebuild": "stored:_accelerated",
    "surgery.paths.closing:ClosedMethod": "rewrites.closing:ClosedMethod",
    "surgery.paths.settings:Pinned": "rewrites.settings:Pinned",
}


def _today(name: str) -> Any:
    return pkgutil.resolve_name(f"normkit.{name}")


def _find(module: str, name: str) -> Any:
    if f"{module}:{name}" not in _TODAYS_NAMES:
        raise AttributeError(f"module 'normkit.{module}' has no attribute {name!r}")
    return _today(_TODAYS_NAMES[f"{module}:{name}"])


def register() -> None:
    for old in _TODAYS_NAMES:
        path = old.partition(":")[0]
        while path:
            module = sys.modules.setdefault(f"normkit.{path}", ModuleType(f"normkit.{path}"))
            vars(module)["__getattr__"] = functools.partial(_find, path)
            path = path.rpartition(".")[0]


class _Accelerated:
    """Format 1 marked an accelerated module by this mixin."""


class _FusesOnlyResiduals:
    """It marked a block written by hand, which now runs its own forward."""


class _Frozen:
    """Formats 1 and 2 marked a frozen module by this mixin."""


def _blank(base: type, mixins: Any) -> Any:
    module = _today("analysis.mixins:blank")(
        base, [m for m in mixins if m not in (_Accelerated, _FusesOnlyResiduals, _Frozen)]
    )

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        if _Frozen in mixins:
            _today("rewrites.freeze:hold")(module, state["training_when_unfrozen"], state["frozen_parameters"])
        if _Accelerated in mixins:
            _today("acceleration.accelerate:accelerate_alone")(module)

    if (
        _Accelerated in mixins or _Frozen in mixins
    ):  # pickle looks this up on the instance, once the children are complete
        vars(module)["__setstate__"] = set_state
    return module


def _accelerated(make: Callable[..., Any], arguments: Any, interceptor: type, fuses_rectifiers: bool) -> Any:
    return _today("acceleration.interception:install")(make(*arguments), interceptor, fuses_rectifiers)
