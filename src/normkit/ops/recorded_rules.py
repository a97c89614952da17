"""Both passes and the rule between them as one autograd node, on the CPU, with the rule played from a tape.

`pooled.py` says what this computes, and serves every call that this declines.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit import fallback, internals
from normkit.backends.cpu import CPU
from normkit.backends.cpu.tape.program import Program
from normkit.backends.cpu.tape.recording import Recording
from normkit.backends.observer import announce, observed
from normkit.ops import running as statistics
from normkit.ops.autograd import Fused, gradients, saved_operands
from normkit.ops.engine import run
from normkit.ops.modulation import fitted
from normkit.ops.passes import suits_kernels
from normkit.ops.privacy import collects_per_sample_gradients
from normkit.ops.purity import is_constant, is_pure
from normkit.ops.rules import (
    TABLES,
    BoundRule,
    around_centre,
    decision_of,
    tables_of,
    through_moments,
    unstacked,
)
from normkit.ops.saving import Saving, decide_once
from normkit.ops.select import usual_backend
from normkit.reference.running import Running
from normkit.spec import checks
from normkit.spec.families import PLANE_AFFINE, PLANE_MOMENTS, RULE
from normkit.spec.operands import PLAIN_TYPES, Operands, Results
from normkit.spec.options import Channelwise

# For one rule. A constant that a schedule changes would otherwise be recorded at each step. None is ever dropped, since
# a checkpoint's repeat must take the way that its first run took.
_MOST_TAPES = 256
_SETS = tuple(row.name for row in PLANE_MOMENTS.inputs)


class Tape(NamedTuple):
    forward: Program  # from the moments and the tensors, to the three tables and the moments to track
    backward: Program | None  # from those and the tables' gradients, to dx's two terms and the tensors' gradients
    differentiable: tuple[str, ...]  # among the tables


_tapes: dict[Any, dict[Any, Tape | None]] = {}


def _record(bound: BoundRule, shape: Sequence[int], needs_grad: Sequence[bool], tracks: bool) -> Tape:
    def sample(shape: Sequence[int], requires_grad: bool = False) -> Tensor:
        return torch.ones(shape, dtype=torch.float64, device="cpu", requires_grad=requires_grad)

    moments, needs = sample(shape, needs_grad[0]), iter(needs_grad[1:])
    tensors = [None if tensor is None else sample(tensor.shape, next(needs)) for tensor in bound.tensors]
    inputs = [moments, *[tensor for tensor in tensors if tensor is not None]]
    recording = Recording(inputs)
    with internals.dispatching_to(recording):
        pooling, tracked = decision_of(BoundRule(bound.rule, tensors, bound.constants), unstacked(moments), tracks)
        found = tables_of(pooling, moments, shape[1:])
        tables = {name: t if t.stride(1) == 1 else t.contiguous() for name, t in found.items() if t is not None}
    forward = recording.program([*map(tables.get, TABLES), None if tracked is None else tracked.flatten(0, 1)])
    differentiable = {name: table for name, table in tables.items() if table.requires_grad}
    if not differentiable:
        return Tape(forward, None, ())
    recording.add_inputs(dtables := [sample(shape[1:]) for _ in differentiable])
    leaves, terms = [tensor for tensor in inputs if tensor.requires_grad], {}
    with internals.dispatching_to(recording):
        dleaves = [*torch.autograd.grad([*differentiable.values()], leaves, dtables, allow_unused=True)]
        if needs_grad[0] and (dmoments := dleaves.pop(0)) is not None:
            terms = around_centre(tables.get("centre"), *through_moments(moments, dmoments))
    return Tape(
        forward, recording.program([terms.get("dx_factor"), terms.get("dx_offset"), *dleaves]), (*differentiable,)
    )


def _tape_for(bound: BoundRule, shape: Sequence[int], needs_grad: tuple[bool, ...], tracks: bool) -> Tape | None:
    constants, shapes = tuple(bound.constants), [tensor if tensor is None else tensor.shape for tensor in bound.tensors]
    tapes = _tapes.get(bound.rule) or _tapes.setdefault(bound.rule, {})
    key = shape, needs_grad, tracks, constants, *map(type, constants), *shapes
    if key not in tapes and len(tapes) < _MOST_TAPES:
        own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)  # in place of a checkpoint's
        try:
            with internals.unwatched(), torch.inference_mode(False), torch.enable_grad(), own_hooks:
                tapes[key] = _record(bound, shape, needs_grad, tracks)
        except Exception:  # the rule then runs in torch's operators, which raise any error that is its own
            tapes[key] = None
    return tapes.get(key)


def _is_ordinary(bound: BoundRule, operands: Operands) -> bool:
    x = operands["x"]
    if internals.is_watched() or type(x) is not Tensor or usual_backend(x.device) is not CPU:
        return False
    for tensor in bound.tensors:
        if tensor is not None and not (type(tensor) in PLAIN_TYPES and tensor.is_cpu):
            return False
    is_pure_call = is_pure(bound.rule) and is_constant(tuple(bound.constants))
    is_in_rule = "scale" in operands or "shift" in operands or collects_per_sample_gradients(bound.tensors)
    return is_pure_call and not is_in_rule and not torch.is_anomaly_enabled() and fallback.why_off("rules") is None


def run_recorded(
    bound: Any, options: Any, operands: Any, running: Running | None, floor: Tensor | None, in_turn: bool
) -> Tensor | None:
    """None, with nothing changed, unless the call is an ordinary one of a rule that can be recorded."""
    is_crowded = floor is not None and (len(operands) > 1 or options.act != "identity")  # kernels fuse a floor alone
    if is_crowded or not _is_ordinary(bound, operands):
        return None
    if floor is not None:
        operands = operands | {"floor": floor}
    if "prelu" in operands or "floor" in operands:
        if (fused := fitted(PLANE_AFFINE, options, operands)) is None:
            return None
        options, operands = fused
    is_differentiated, x = torch.is_grad_enabled(), operands["x"]
    if is_observed := is_differentiated and internals.count_function_modes():
        announce(operands)
    alone, sets = Channelwise(True, num_segments=options.num_segments), {name: operands.get(name) for name in _SETS}
    if (found := CPU.forward[PLANE_MOMENTS](alone, sets, ())) is None:
        return None
    moments, tensors = found["statistics"], [tensor for tensor in bound.tensors if tensor is not None]
    needs_grad = tuple([is_differentiated and tensor.requires_grad for tensor in (x, *tensors)])
    if (tape := _tape_for(bound, moments.shape, needs_grad, running is not None)) is None:
        return None
    with internals.without_torch_function(), torch.no_grad():
        # A copy, since a buffer or a parameter may change before backward.
        inputs = torch.cat([moments.view(-1), *[t if t.dim() == 1 else t.reshape(-1) for t in tensors]])
        *tables, tracked = tape.forward(inputs)
    given, operands = operands, operands | {name: t for name, t in zip(TABLES, tables, strict=True) if t is not None}
    if (results := CPU.forward[PLANE_AFFINE](options, operands, ())) is None:
        return None
    if running is not None:
        for rows in tracked.unflatten(0, (3, -1)).unbind(1) if in_turn else [tracked]:
            if not statistics.updated_by_kernel(CPU, running, rows):
                checks.call(RULE, options._replace(momentum=running.momentum), {"x": x, **running.operands()})
                statistics.update(CPU, running, rows.unflatten(0, (3, -1)))
    direct = [name for name, tensor in given.items() if is_differentiated and tensor.requires_grad]
    if direct or tape.backward is not None:
        saving = decide_once(PLANE_AFFINE, CPU, options, tuple(operands), (*direct, *tape.differentiable))
        call = saving, operands, results, _Played(bound, tape, inputs, len(direct))
        leaves = *map(given.get, direct), *[tensor for tensor in tensors if tensor.requires_grad]
        observed(_attach, call, *leaves) if is_observed else _attach(call, *leaves)
    return results["y"]


class _Played(NamedTuple):
    bound: BoundRule
    tape: Tape
    inputs: Tensor
    direct: int  # how many of the node's inputs are operands of the second pass


class _RecordedRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Saving, Operands, Results, _Played], *_: Tensor) -> Tensor:
        ctx.played = call[3]
        return Fused.forward(ctx, call[:3])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        saving, (bound, tape, inputs, direct) = ctx.saving, ctx.played
        operands, unused = saved_operands(ctx, saving, dy), [None] * (len(ctx.needs_input_grad) - 1 - direct)
        if tape.backward is None:
            results, dtensors = gradients(saving, operands, saving.computed), unused
        elif suits_kernels(saving.options, operands, dy):
            results = gradients(saving, operands, tuple([name for name in saving.computed if name != "x"]))
            factor, offset, *dtensors = tape.backward(inputs, *[results[f"d{t}"].view(-1) for t in tape.differentiable])
            if "x" in saving.computed:
                terms = {} if factor is None else {"dx_factor": factor, "dx_offset": offset}
                results |= gradients(saving, operands | terms, ("x",))
        else:
            results, dtensors = _by_torch(saving, operands, bound, tape, inputs)
        results["dy"] = dy
        return None, *map(results.get, saving.sources[:direct]), *dtensors


def _by_torch(saving: Any, operands: Any, bound: BoundRule, tape: Tape, inputs: Tensor) -> tuple[Results, list[Any]]:
    """For a backward pass that is itself differentiated, batched or traced: the rule runs again, as it ran then."""
    create_graph, present = torch.is_grad_enabled(), [tensor for tensor in bound.tensors if tensor is not None]
    sizes = [tensor.numel() for tensor in present]
    values = iter(inputs[len(inputs) - sum(sizes) :].split(sizes))
    with torch.enable_grad():
        tensors = [
            t if t is None else next(values).view(t.shape) + (t - t.detach()).nan_to_num(0) for t in bound.tensors
        ]
        sets = {name: operands.get(name) for name in _SETS} | {"x": operands["x"].view_as(operands["x"])}
        moments = run(PLANE_MOMENTS, Channelwise(True, num_segments=saving.options.num_segments), sets)["statistics"]
        tables = tables_of(
            BoundRule(bound.rule, tensors, bound.constants)(unstacked(moments.double())), inputs, moments.shape[1:]
        )
    results = gradients(saving, operands | tables, saving.computed)
    leaves = [tensor for tensor in (sets["x"], *tensors) if tensor is not None and tensor.requires_grad]
    outputs, doutputs = zip(*[(tables[name], results[f"d{name}"]) for name in tape.differentiable], strict=True)
    dleaves = [*torch.autograd.grad(outputs, leaves, doutputs, create_graph=create_graph, allow_unused=True)]
    if "x" in saving.computed and (through := dleaves.pop(0)) is not None:
        results["dx"] = results["dx"] + through
    return results, dleaves


_attach = internals.direct_apply(_RecordedRule)
