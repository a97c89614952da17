"""What a call keeps for backward, and which gradients need no kernel."""

import functools
from typing import Any, NamedTuple

from normkit.spec.families import CHANNELWISE, Family
from normkit.spec.options import Options
from normkit.spec.shapes import Wanted


class Saving(NamedTuple):
    family: Family
    backend: str
    options: Options  # for backward
    kept: tuple[str, ...]  # operands and results
    saved_as: tuple[str, ...]  # the operand of backward that each of those is
    computed: Wanted  # the gradients that a kernel must compute
    sources: tuple[str, ...]  # for each wanted operand, the result of backward, or "dy", that is its gradient


def _sign_tells_derivative(options: Any) -> bool:
    """Whether the activation's output is enough to differentiate it."""
    return options.act == "relu" or (options.act == "leaky_relu" and options.negative_slope > 0)


def decide(family: Family, backend: str, options: Any, present: tuple[str, ...], wanted: Wanted) -> Saving:
    act = getattr(options, "act", "identity")
    is_nonlinear = act != "identity" or ("gate" in present and not options.gate_first)
    rules = ("always", "with_act") if is_nonlinear else ("always",)
    kept = {name: name for name in present if family.table[name].kept in rules}
    sources = {name: family.gradients[name].name for name in wanted}

    if "residual" in present:
        kept["h"] = "h"
        if "branch_scale" not in wanted:
            del kept["x"]
        if "branch_scale" not in present and "residual" in wanted:
            sources["residual"] = "dx"
    if "skip" in wanted and not is_nonlinear and "mask" not in present:
        sources["skip"] = "dy"
    # On fixed statistics, only these gradients depend on x itself.
    if family is CHANNELWISE and options.fixed and "prelu" not in present and not {"weight", "scale"} & set(wanted):
        if act == "identity":
            del kept["x"]
        elif _sign_tells_derivative(options):  # the next layer usually keeps y anyway
            kept, options = {**kept, "x": "y"}, options._replace(x_is_output=True)
            kept.pop("skip", None)

    computed = tuple(name for name, gradient in family.gradients.items() if gradient.name in sources.values())
    return Saving(family, backend, options, tuple(kept.values()), tuple(kept), computed, tuple(sources.values()))


decide_once = functools.lru_cache(maxsize=1024)(decide)
