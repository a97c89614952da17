"""Recording a pooling rule and its derivative, once for each kind of call."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit import internals
from normkit.backends.cpu.tape.recording import Recording
from normkit.ops.rules import NEUTRAL, BoundRule, around_centre, decision_of, tables_of, through_moments, unstacked
from normkit.spec.operands import ARGUMENTS
from normkit.spec.options import Tape

# For one rule. A constant that a schedule changes would otherwise be recorded at each step. None is ever dropped, since
# a checkpoint's repeat must take the way that its first run took.
_MOST_TAPES = 256
_MOST_PLANES = 2**18  # a recording holds all of its hundreds of tables at once
NAMES = [row.name for row in ARGUMENTS]


class _Kind(NamedTuple):
    """All that a recording depends on, beyond the rule."""

    planes: tuple[int, int]
    needs_grad: bool  # of the input
    tensors: tuple[tuple[torch.Size, bool] | None, ...]  # each one's shape, and whether it needs a gradient
    constants: tuple[Any, ...]
    types: tuple[type, ...]  # of the constants, since 1 == 1.0 == True
    modulation: tuple[Any, Any]  # the two axes of the scale and of the shift
    tracks: bool
    by_batch: bool
    in_turn: bool


_tapes: dict[Any, dict[Any, Tape | None]] = {}


def _decided(rule: Any, kind: _Kind, moments: Tensor, *present: Tensor) -> dict[str, Any]:
    """The tables, and the moments to track. The rule's own tensors are followed by the floor, scale and shift."""
    remaining: Any = iter(present)
    *tensors, floor, scale, shift = [None if each is None else next(remaining) for each in kind.tensors]
    planes = unstacked(moments).pool(0) if kind.by_batch and kind.planes[0] > 1 else unstacked(moments)
    pooling, tracked = decision_of(BoundRule(rule, tensors, kind.constants), planes, kind.tracks)
    given: Any = scale, shift
    pooling = pooling.affine(*[axes and t.view(axes) for t, axes in zip(given, kind.modulation, strict=True)])
    found: dict[str, Any] = {}
    for name, table in tables_of(pooling, moments, kind.planes).items():
        found[name] = moments.new_full(kind.planes[1:], NEUTRAL[name]).expand(kind.planes) if table is None else table
    if floor is not None:
        found["floor"] = floor.expand(kind.planes)
    if tracked is not None:
        found["tracked"] = tracked.transpose(0, 1)[:, :, None] if kind.in_turn else tracked[None]
    return found


def _sample(shape: Sequence[int], requires_grad: bool = False) -> Tensor:
    return torch.ones(shape, dtype=torch.float64, device="cpu", requires_grad=requires_grad)


def _in_rows(table: Tensor) -> Tensor:
    return table if table.stride(1) == 1 else table.contiguous()


def _record(rule: Any, kind: _Kind) -> Tape:
    moments, tensors = _sample((3, *kind.planes), kind.needs_grad), [_sample(*each) for each in kind.tensors if each]
    recording, decide = Recording([moments, *tensors]), functools.partial(_decided, rule, kind)
    facts = {"sets": kind.planes[0], "features": kind.planes[1], "inputs": sum(map(Tensor.numel, (moments, *tensors)))}
    facts |= {f"{name}_size": tensor.numel() for name, tensor in zip(NAMES, tensors, strict=False)}
    with internals.dispatching_to(recording):
        found = decide(moments, *tensors)
        tracked = {"tracked": found.pop("tracked").contiguous()} if kind.tracks else {}
        tables = {name: _in_rows(table) for name, table in found.items()}
    if kind.tracks:
        facts["updates"], _, facts["tracked_sets"], _ = tracked["tracked"].shape
    forward = recording.program(tables | tracked, facts)

    recording.add_inputs(dtables := [_sample(kind.planes) for _ in tables])
    with internals.dispatching_to(recording):
        dmoments, *dtensors = _gradients([*tables.values()], [moments, *tensors], dtables)
        dmoments = torch.zeros_like(moments) if dmoments is None else dmoments
        terms = around_centre(tables["centre"], *through_moments(moments, dmoments))
        results = {name: _in_rows(term) for name, term in terms.items() if kind.needs_grad}
        results |= {f"d{name}": d.contiguous() for name, d in zip(NAMES, dtensors, strict=False) if d is not None}
    unused = [index for index, tensor in enumerate(tensors) if tensor.requires_grad and dtensors[index] is None]
    return Tape(facts["inputs"], forward, recording.program(tables | results, facts), decide, tuple(unused))


def _gradients(outputs: list[Tensor], inputs: list[Tensor], doutputs: list[Tensor]) -> list[Tensor | None]:
    """None for each input that needs or gets none."""
    pairs = [pair for pair in zip(outputs, doutputs, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [None] * len(inputs)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(torch.autograd.grad([y for y, _ in pairs], leaves, [dy for _, dy in pairs], allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def tape_for(rule: Any, *fields: Any) -> Tape | None:
    """The fields are those of `_Kind`. None if the rule cannot be recorded."""
    tapes = _tapes.get(rule) or _tapes.setdefault(rule, {})
    if (tape := tapes.get(fields)) is not None or fields in tapes:
        return tape
    if len(tapes) >= _MOST_TAPES or math.prod((kind := _Kind(*fields)).planes) > _MOST_PLANES:
        return None
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)  # in place of a checkpoint's
    try:
        with internals.unwatched(), torch.inference_mode(False), torch.enable_grad(), own_hooks:
            tape = _record(rule, kind)
    except Exception:  # the rule then runs in torch's operators, which raise any error that is its own
        tape = None
    return tapes.setdefault(fields, tape)
