"""Both passes and the rule between them as one launch, on the CPU, with the rule played from a tape.

`pooled.py` says what this computes, and serves every call that this declines.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit import fallback, internals
from normkit.backends.cpu import CPU
from normkit.backends.cpu.tape.recording import Recording
from normkit.ops.engine import run_directly
from normkit.ops.modulation import fitted
from normkit.ops.privacy import collects_per_sample_gradients
from normkit.ops.purity import is_constant, is_pure
from normkit.ops.rules import NEUTRAL, BoundRule, around_centre, decision_of, tables_of, through_moments, unstacked
from normkit.ops.select import usual_backend
from normkit.reference.running import Running
from normkit.spec.families import RECORDED
from normkit.spec.operands import ARGUMENTS, KERNEL_DTYPES, PLAIN_TYPES
from normkit.spec.options import Channelwise, Recorded, Tape
from normkit.spec.shapes import count_sets

# For one rule. A constant that a schedule changes would otherwise be recorded at each step. None is ever dropped, since
# a checkpoint's repeat must take the way that its first run took.
_MOST_TAPES = 256
_NAMES, _DTYPES = [row.name for row in ARGUMENTS], frozenset(ARGUMENTS[0].dtypes)


class _Kind(NamedTuple):
    """All that a recording depends on, beyond the rule."""

    planes: tuple[int, int]
    needs_grad: bool  # of the input
    tensors: tuple[tuple[torch.Size, bool] | None, ...]  # each one's shape, and whether it needs a gradient
    constants: tuple[Any, ...]
    types: tuple[type, ...]  # of the constants, since 1 == 1.0 == True
    tracks: bool
    in_turn: bool


_tapes: dict[Any, dict[Any, Tape | None]] = {}


def _decided(rule: Any, kind: _Kind, moments: Tensor, *present: Tensor) -> dict[str, Any]:
    """The tables, and the moments to track. The last of the kind's tensors is the floor."""
    remaining = iter(present)
    *tensors, floor = [described and next(remaining) for described in kind.tensors]
    pooling, tracked = decision_of(BoundRule(rule, tensors, kind.constants), unstacked(moments), kind.tracks)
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
    facts |= {f"{name}_size": tensor.numel() for name, tensor in zip(_NAMES, tensors, strict=False)}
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
        results |= {f"d{name}": d.contiguous() for name, d in zip(_NAMES, dtensors, strict=False) if d is not None}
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


def _tape_for(rule: Any, kind: tuple[Any, ...]) -> Tape | None:
    tapes = _tapes.get(rule) or _tapes.setdefault(rule, {})
    if (tape := tapes.get(kind)) is None and kind not in tapes and len(tapes) < _MOST_TAPES:
        own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)  # in place of a checkpoint's
        try:
            with internals.unwatched(), torch.inference_mode(False), torch.enable_grad(), own_hooks:
                tape = _record(rule, _Kind(*kind))
        except Exception:  # the rule then runs in torch's operators, which raise any error that is its own
            tape = None
        tapes[kind] = tape
    return tape


def _is_ordinary(bound: BoundRule, present: list[Tensor], operands: Any, running: Running | None) -> bool:
    x = operands["x"]
    if internals.is_watched() or type(x) is not Tensor or usual_backend(x.device) is not CPU:
        return False
    if x.is_nested or x.dim() < 2 or x.dtype not in KERNEL_DTYPES or len(present) > len(_NAMES):
        return False
    for tensor in present:
        if type(tensor) not in PLAIN_TYPES or tensor.dtype not in _DTYPES or tensor.is_nested:
            return False
    # A checkpoint's repeat leaves these out, so they must not be what makes the launcher decline.
    for buffer in running[:-1] if running else ():
        if buffer is not None and not (type(buffer) in PLAIN_TYPES and buffer.is_contiguous()):
            return False
    is_pure_call = is_pure(bound.rule) and is_constant(tuple(bound.constants))
    is_in_rule = "scale" in operands or "shift" in operands or collects_per_sample_gradients(present)
    return is_pure_call and not is_in_rule and not torch.is_anomaly_enabled() and fallback.why_off("rules") is None


def run_recorded(
    bound: BoundRule, options: Channelwise, operands: Any, running: Running | None, floor: Tensor | None, in_turn: bool
) -> Tensor | None:
    """None, with nothing changed, unless the call is an ordinary one of a rule that can be recorded."""
    x, tensors, constants = operands["x"], (*bound.tensors, floor), tuple(bound.constants)
    present = [tensor for tensor in tensors if tensor is not None]
    is_crowded = floor is not None and "prelu" in operands  # the kernels have one table for both
    if is_crowded or not _is_ordinary(bound, present, operands, running):
        return None
    has_grad, planes = torch.is_grad_enabled(), (count_sets(options, x), x.shape[1])
    shapes = tuple([t if t is None else (t.shape, has_grad and t.requires_grad) for t in tensors])
    kind = planes, has_grad and x.requires_grad, shapes, constants, (*map(type, constants),), bool(running), in_turn
    if (tape := _tape_for(bound.rule, kind)) is None:
        return None
    for index in tape.unused:
        present[index] = present[index].detach()
    momentum, operands = (running.momentum, operands | running.operands()) if running else (0.0, dict(operands))
    operands.update(zip(_NAMES, present))  # noqa: B905 (there are more names)
    fused = options.act, options.negative_slope, momentum, options.out_dtype, options.num_segments
    call: Any = Recorded(tape, *fused, floor is not None, options.per_sample), operands
    if "prelu" in operands and (call := fitted(RECORDED, *call)) is None:
        return None
    results = run_directly(CPU, RECORDED, *call)
    return results and results["y"]  # type: ignore[return-value]
