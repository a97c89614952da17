"""Which kernels serve a call, given its options and the dtypes of its operands and results."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from normkit.backends.cpu.call.records import CODES, OPERANDS
from normkit.backends.cpu.call.variants import Alias, Kernel, Variant
from normkit.spec import families
from normkit.spec.families import Family
from normkit.spec.operands import RULE_TABLES, THROUGH_MOMENTS
from normkit.spec.options import Options, Recorded

Dtypes = Mapping[str, torch.dtype]

_PIECEWISE_EXACT = ("identity", "relu", "relu6")  # dz is dy or 0
_EXPONENTIAL = ("silu", "gelu", "gelu_tanh")


class Step(NamedTuple):
    kernel: Kernel
    sweeps: bool  # it runs over the data; otherwise it works on small tables


class Plan(NamedTuple):
    driver: Kernel
    steps: Sequence[Step] = ()
    last_step: Kernel | None = None  # runs once, when all tiles are done
    least_values: int = 0  # for each channel's statistics; a call with fewer is refused
    passes: Sequence["Plan | None"] = ()  # which the driver runs around its own work


def _scratch(is_used: bool) -> torch.dtype | None:
    return torch.float32 if is_used else None


def _variant(family: Family, options: Any, dtypes: Dtypes) -> dict[str, Any]:
    variant: dict[str, Any] = {name: dtypes.get(name) for name in OPERANDS}
    for field, value in zip(family.fields, options, strict=True):
        if field.kind in ("flag", "choice"):
            variant[field.name] = bool(value) if field.kind == "flag" else CODES[value]
    has_gate, is_first = "gate" in dtypes, variant.pop("gate_first", False)
    variant |= {"gates_input": has_gate and is_first, "gates_output": has_gate and not is_first}
    variant["gate_act"] = CODES[options.gate_act if has_gate else "identity"]
    variant["rounded"] = (
        None if getattr(options, "round_to", None) is torch.float32 else getattr(options, "round_to", None)
    )
    # Forward finds a null pointer where no statistics are wanted, which saves it a variant.
    return variant | {"statistics": family.table["statistics"].dtypes[0] if "statistics" in family.table else None}


def _rowwise(options: Any, variant: dict[str, Any], is_backward: bool, has_few_rows: bool) -> Plan:
    if not is_backward:
        is_staged = variant["gates_input"] or any(variant[name] for name in ("branch_scale", "h"))
        return Plan(Kernel("rowwise.forward.run", variant | {"staged": _scratch(is_staged)}))
    is_plain = options.act == "identity" and not any(
        variant[name] for name in ("branch_scale", "scale", "shift", "gate")
    )
    tables = {
        "staged": _scratch(options.act != "identity" or variant["gates_output"]),
        "kept_gate": _scratch(variant["gates_input"]),
        "kept_gate_slope": _scratch(variant["gates_input"] and variant["dgate"] is not None),
    }
    by_columns = has_few_rows and is_plain and bool(variant["dweight"] or variant["dbias"])
    return Plan(Kernel("rowwise.backward.run", variant | tables | {"by_columns": by_columns}))


def _where_dz_is_kept(options: Any, dtypes: Dtypes) -> Alias | None:
    """The pass that sums dz = dy·act′(z) can leave it for the pass that writes dx, if that rounds nothing.

    The second pass then reads one tensor in place of two, or saves an exponential.
    """
    dx, dskip = dtypes.get("dx"), dtypes.get("dskip")
    if dskip is not None:
        is_exact = dskip is torch.float32 or (dskip is dtypes["dy"] and options.act in _PIECEWISE_EXACT)
        return Alias("dskip", dskip) if is_exact or dx is None else None
    return Alias("dx", dx) if dx is torch.float32 and options.act in _EXPONENTIAL else None


class _Steps:
    """A chain of channelwise steps in the making."""

    def __init__(self, variant: Variant, is_channels_last: bool) -> None:
        self.variant = {**variant, "dz": None}
        self.layout, self.steps = "channels_last" if is_channels_last else "planar", list[Step]()

    def sweep(self, name: str) -> None:
        self.steps.append(Step(Kernel(f"channelwise.{self.layout}.{name}", self.variant), sweeps=True))

    def pool(self, name: str) -> None:
        self.steps.append(Step(Kernel(f"channelwise.pooling.{name}", self.variant), sweeps=False))

    def plan(self, last_step: str | None = None, least_values: int = 0) -> Plan:
        last = None if last_step is None else Kernel(f"channelwise.{last_step}", self.variant)
        return Plan(Kernel("channelwise.schedule.run", {}), self.steps, last, least_values)


def _channelwise_forward(family: Family, options: Any, dtypes: Dtypes, steps: _Steps) -> Plan:
    if family is families.PLANE_AFFINE:
        steps.pool("adopt_tables")
    elif not options.fixed:
        steps.sweep("moments")
        steps.pool("merge_moments")
    elif "mean" in dtypes:  # otherwise `statistics` is an operand: those of an earlier call, which this one repeats
        steps.pool("adopt_moments")
    if family is families.CHANNELWISE:
        steps.pool("coefficients")
    if family is not families.PLANE_MOMENTS:
        steps.sweep("apply")
    needs_spread = (
        family is families.CHANNELWISE and not options.fixed and dtypes.keys().isdisjoint(("mask", "segments"))
    )
    return steps.plan("running.after_norm" if "running_mean" in dtypes else None, 2 * needs_spread)


def _channelwise_backward(family: Family, options: Any, dtypes: Dtypes, steps: _Steps) -> Plan:
    is_ruled = family is families.PLANE_AFFINE
    through_moments = "dx" in dtypes and ("dx_factor" in dtypes if is_ruled else not options.fixed)
    steps.variant["through_moments"] = through_moments
    steps.pool("adopt_tables" if is_ruled else "coefficients")
    has_parameters = "dweight" in dtypes or "dbias" in dtypes
    learns_activation = "dprelu" in dtypes or "dfloor" in dtypes
    needs_sums = has_parameters or {"dcentre", "dscale", "dshift"} & dtypes.keys() or (through_moments and not is_ruled)
    if needs_sums or learns_activation:
        steps.variant["dz"] = _where_dz_is_kept(options, dtypes)
        steps.sweep("gradient_sums")
    if learns_activation:
        steps.pool("write_prelu_gradient")
    if needs_sums:
        steps.pool("write_table_gradients" if is_ruled else "differentiate_pooling")
    if through_moments and is_ruled:
        steps.pool("adopt_dx_terms")
    if "dx" in dtypes or ("dskip" in dtypes and steps.variant["dz"] is None):
        steps.sweep("input_gradient")
    return steps.plan("pooling.add_up_parameters" if has_parameters else None)


def _recorded(options: Recorded, dtypes: Dtypes, is_backward: bool, route: bool) -> Plan:
    """Its passes are the very kernels that run around a rule in torch's operators."""

    def plan(family: Family, *left_out: str, added: Sequence[str] = ()) -> Plan:
        given = {name: dtype for name, dtype in dtypes.items() if name in family.table and name not in left_out}
        return plan_for(family, options.of_passes(), given | dict.fromkeys(added, torch.float64), is_backward, route)

    driver = Kernel("tape.driver.run", {})
    tables = [row.name for row in RULE_TABLES if options.floored or row.name != "floor"]
    if is_backward:
        sums = plan(families.PLANE_AFFINE, "dx", added=[*tables, *[f"d{name}" for name in tables]])
        dx = plan(families.PLANE_AFFINE, "dskip", "dprelu", added=[*tables, *[row.name for row in THROUGH_MOMENTS]])
        return Plan(driver, passes=[None, sums, dx if "dx" in dtypes else None])
    passes = [None if options.fixed else plan(families.PLANE_MOMENTS), plan(families.PLANE_AFFINE, added=tables), None]
    update = Kernel("channelwise.running.after_norm", _variant(families.CHANNELWISE, options.of_passes(), dtypes))
    return Plan(driver, last_step=update if "running_mean" in dtypes else None, passes=passes)


def plan_for(family: Family, options: Options, dtypes: Dtypes, is_backward: bool, route: bool) -> Plan:
    """`route` is the result of `route_of` in `call/entry.py`."""
    if isinstance(options, Recorded):
        return _recorded(options, dtypes, is_backward, route)
    variant = _variant(family, options, dtypes)
    if family is families.ROWWISE:
        return _rowwise(options, variant, is_backward, has_few_rows=route)
    if family is families.CHANNEL_NORM or family is families.CUMULATIVE:
        variant["staged"] = _scratch(options.act != "identity")  # type: ignore[union-attr]
        return Plan(Kernel(f"across.{family.name}.{'backward' if is_backward else 'forward'}", variant))
    if family is families.LOCAL_RESPONSE:
        return Plan(Kernel("across.local_response.run", variant | {"is_channels_last": route}))
    if family is families.UPDATE:
        return Plan(Kernel("channelwise.running.run", variant))
    chain = _channelwise_backward if is_backward else _channelwise_forward
    return chain(family, options, dtypes, _Steps(variant, is_channels_last=route))
