"""What a call keeps for backward, and which gradients need no kernel."""

import functools
from typing import Any, NamedTuple

from normkit.backends.backend import Backend
from normkit.spec.families import CHANNELWISE, Family
from normkit.spec.operands import gradient_of
from normkit.spec.options import Options
from normkit.spec.shapes import NeedsGrad, ends_nonlinearly, needs_bias_copy


class Saving(NamedTuple):
    family: Family
    backend: Backend
    options: Options  # for backward
    kept: tuple[str, ...]  # operands and results
    saved_as: tuple[str, ...]  # the operand of backward that each of those is
    held: tuple[str, ...]  # operands that stay on the node
    computed: NeedsGrad  # the gradients that a kernel must compute
    sources: tuple[str, ...]  # for each operand in `needs_grad`, the result of backward, or "dy", that is its gradient
    returned: tuple[str, ...]  # the results that have a gradient
    incoming: tuple[str, ...]  # the names of those gradients, after dy
    copies_bias: bool


def _sign_tells_derivative(options: Any) -> bool:
    """Whether the activation's output is enough to differentiate it."""
    return options.act == "relu" or (options.act == "leaky_relu" and options.negative_slope > 0)


def decide(family: Family, backend: Backend, options: Any, present: tuple[str, ...], needs_grad: NeedsGrad) -> Saving:
    act = getattr(options, "act", "identity")
    is_nonlinear = ends_nonlinearly(options, present)
    rules = ("always", "with_act") if is_nonlinear else ("always",)
    kept = {name: name for name in present if family.table[name].kept in rules}
    returned = [row for row in family.results_for(present) if row.has_gradient]
    kept |= {row.name: row.name for row in returned if row.kept != "never"}
    held = tuple(name for name in present if family.table[name].kept == "held")
    sources = {name: family.gradients[name].name for name in needs_grad}

    if "residual" in present:
        if "branch_scale" not in needs_grad:
            del kept["x"]
        if "branch_scale" not in present and "residual" in needs_grad:
            sources["residual"] = "dx"
    if "skip" in needs_grad and not is_nonlinear and "mask" not in present:
        sources["skip"] = "dy"
    # On fixed statistics, only these gradients depend on x itself.
    if family is CHANNELWISE and options.fixed and "prelu" not in present and not {"weight", "scale"} & set(needs_grad):
        if act == "identity":
            del kept["x"]
        elif _sign_tells_derivative(options):  # the next layer usually keeps y anyway
            kept, options = {**kept, "x": "y"}, options._replace(x_is_output=True)
            kept.pop("skip", None)

    computed = tuple(name for name, gradient in family.gradients.items() if gradient.name in sources.values())
    copies_bias = needs_bias_copy(options, present, needs_grad)
    names = (
        tuple(kept.values()),
        tuple(kept),
        held,
        computed,
        tuple(sources.values()),
        tuple(row.name for row in returned),
    )
    return Saving(family, backend, options, *names, tuple(gradient_of(row).name for row in returned[1:]), copies_bias)


decide_once = functools.lru_cache(maxsize=1024)(decide)
