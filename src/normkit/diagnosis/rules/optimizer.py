"""What the optimizer does to the norms' parameters: decays them, lacks them, or cannot move them."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from normkit.diagnosis.findings import Finding, Severity, dtype_name
from normkit.diagnosis.observation.records import Examination, NormVisit

# Without an optimizer to ask. Adam moves a parameter by about its learning rate, and this is a usual one.
USUAL_STEP = 1e-4
# Settings by which an optimizer keeps what rounding would lose.
_COMPENSATES = re.compile(r"kahan|stochastic|master")
_MOVING_NAMES = (
    '        names = dict(zip(held, group["param_names"]))\n'
    "        for part in (group, changes):\n"
    '            part["param_names"] = [names[p] for p in part["params"]]\n'
)

Group = dict[str, Any]


def _groups(examination: Examination) -> dict[Tensor, tuple[str, Group]]:
    """For each parameter, the name of its optimizer, and its group."""
    return {
        parameter: (name, group)
        for name, optimizer in examination.optimizers.items()
        for group in optimizer.param_groups
        for parameter in group["params"]
    }


def _trained(visit: NormVisit) -> dict[str, Tensor]:
    parameters = visit.found.module.named_parameters()
    return {name: p for name, p in parameters if visit.calls and p.requires_grad and not p.is_meta}


def missing_from_optimizer(examination: Examination) -> Iterator[Finding]:
    groups = _groups(examination)
    for visit in examination.norms if examination.optimizers else ():
        if missing := [name for name, parameter in _trained(visit).items() if parameter not in groups]:
            message = (
                f"The optimizer lacks its {' and '.join(missing)}, which training thus leaves unchanged. "
                "It may have been made before this layer was added or replaced. If that is meant, freeze the layer."
            )
            names = [f"{visit.name}.{name}".lstrip(".") for name in missing]
            yield Finding("missing-from-optimizer", visit.name, "warning", message, _adding(names, examination))


def _adding(parameters: list[str], examination: Examination) -> str:
    """To the last optimizer that can take them. Muon takes only matrices."""
    for name, optimizer in reversed(examination.optimizers.items()):
        if "muon" not in type(optimizer).__name__.lower():
            entry = "model.get_parameter(name)"
            entry = f"(name, {entry})" if "param_names" in optimizer.param_groups[0] else entry
            return (
                f"missing = [{entry} for name in {parameters}]\n"
                f'{name}.add_param_group({{"params": missing, "weight_decay": 0.0}})'
            )
    return "Give them to a second optimizer, such as torch.optim.Adam."


def weight_decay_on_norms(examination: Examination) -> Iterator[Finding]:
    """One finding for each optimizer, since one setting causes it."""
    decays = {p: (name, group.get("weight_decay", 0)) for p, (name, group) in _groups(examination).items()}
    for optimizer in examination.optimizers:
        decayed = [
            (visit, decays[parameter][1])
            for visit in examination.norms
            for parameter in _trained(visit).values()
            if parameter in decays and decays[parameter][0] == optimizer and decays[parameter][1]
        ]
        if not decayed:
            continue
        kinds, (first, decay) = sorted({visit.found.type for visit, _ in decayed}), decayed[0]
        message = (
            f"A weight decay of {float(decay):g} pulls {len(decayed)} parameters of norms towards 0, from this layer "
            "on. They set a scale and hold little capacity, so most recipes exempt them."
        )
        is_named = "param_names" in examination.optimizers[optimizer].param_groups[0]
        fix = (
            "# Before making the learning-rate scheduler:\n"
            f"kinds = {kinds}\n"
            "norms = [m for m in model.modules() if type(m).__name__ in kinds]\n"
            "exempt = {p for m in norms for p in m.parameters()}\n"
            f"for group in list({optimizer}.param_groups):\n"
            '    held = group["params"]\n'
            "    if moved := [p for p in held if p in exempt]:\n"
            '        group["params"] = [p for p in held if p not in exempt]\n'
            '        changes = {"params": moved, "weight_decay": 0.0}\n'
            f"{_MOVING_NAMES * is_named}"
            f"        {optimizer}.add_param_group(group | changes)"
        )
        yield Finding("weight-decay-on-norms", first.name, "warning", message, fix)


def _step(visit: NormVisit, group: Group) -> float:
    """At the height of the schedule. SGD's is in proportion to the gradient, which is taken as 1 if it is unknown."""
    rate = max(float(group.get(key) or 0) for key in ("lr", "initial_lr", "max_lr")) or USUAL_STEP
    is_sgd = "nesterov" in group and "dampening" in group
    return rate * (visit.gain_gradient or 1.0) / max(1 - group["momentum"], 0.01) if is_sgd else rate


def stuck_gains(examination: Examination) -> Iterator[Finding]:
    groups = _groups(examination)
    for visit in examination.norms:
        gain = visit.gain
        if gain is None or gain.itemsize != 2 or not any(gain is parameter for parameter in _trained(visit).values()):
            continue
        group = groups[gain][1] if gain in groups else {}
        is_compensated = any(_COMPENSATES.search(key) and value is not False for key, value in group.items())
        if is_compensated or (examination.optimizers and not group):
            continue
        step, size = _step(visit, group), gain.detach().abs()
        stuck = float(((size.float() + step).to(gain.dtype) == size).float().mean())
        if stuck <= 0.5:
            continue
        message = (
            f"Its weight is {dtype_name(gain.dtype)}, in which a step of {step:.1e} rounds to nothing for "
            f"{stuck:.0%} of the values, so they cannot grow."
        ) + " Pass optimizer= to judge by your own step." * (not group)
        fix = "# Before making the optimizer. torch.autocast keeps the speed.\nmodel.float()"
        severity: Severity = "warning" if group or visit.is_model_training else "note"
        yield Finding("stuck-gains", visit.name, severity, message, fix)
