"""Describing a module that is a norm, whoever wrote it."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from normkit.internals import InstanceNormBase
from normkit.layers.across import LocalResponseNorm
from normkit.layers.base import ChannelwiseLayer
from normkit.layers.rowwise import RMSNorm
from normkit.registry import METHODS, method_of
from normkit.state import LINEAR_LAYERS
from normkit.surgery.dependencies import Dependencies
from normkit.surgery.formulas import ROLES
from normkit.surgery.identify import HINTS, Proof, find_formula, find_moments
from normkit.surgery.plans import activation_of, counting_step, function_calls, widths_of
from normkit.surgery.recording import Probe, Rejected, Trace, Unrecordable, record
from normkit.surgery.redirect import arguments_of
from normkit.surgery.sites import TORCH_FUNCTIONS, TORCH_LAYERS, is_torchs
from normkit.surgery.traits import original_forward

_OUR_FORWARDS = {ChannelwiseLayer.forward, LocalResponseNorm.forward} | {
    kind.forward for method in METHODS.values() for kind in method.classes if kind.__module__.startswith("normkit.")
}
_NO_NORM = "its forward is not provably one of the norms"
_WIDEST = 2**16  # a larger number among the attributes is no width
_FIELDS = ("weight", "bias", "running_mean", "running_var", "eps", "num_groups", "normalized_shape")


@dataclasses.dataclass(frozen=True)
class Norm:
    method: str  # a name in the registry; "layer" is over the trailing axes
    is_ours: bool = False
    # What follows the norm of the input: children by name, and activations. None if the forward does anything else.
    tail: tuple[str | nn.Module, ...] | None = ()
    is_fixed: bool = False  # it uses its stored statistics in training too
    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    eps: Any = None
    num_groups: int | None = None
    normalized_shape: Any = None


class Found(NamedTuple):
    name: str
    type: str
    module: nn.Module
    norm: Norm | None
    reason: str  # why there is no description


def find_norms(model: nn.Module) -> Iterator[Found]:
    """Every norm once, and every other module that a reader would take for one."""
    for name, module in model.named_modules():
        norm, reason = recognize(module)
        # The name only decides what deserves a line in the report.
        is_named_so = "norm" in type(module).__name__.lower() and not _has_stateful_children(module)
        if (
            norm is not None
            or method_of(module) is not None
            or (is_named_so and ".parametrizations." not in f".{name}")
        ):
            yield Found(name, type(module).__name__, module, norm, reason)


def _has_stateful_children(module: nn.Module) -> bool:
    children = [child for name, child in module.named_children() if name != "parametrizations"]
    return any(child._parameters or child._buffers or child._modules for child in children)


def _fields_of(module: nn.Module) -> dict[str, Any]:
    return {name: getattr(module, name, None) for name in _FIELDS}


def recognize(module: nn.Module) -> tuple[Norm | None, str]:
    """The description, or None and the reason."""
    if "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule):
        return None, "its forward is scripted or was replaced on the instance"
    forward = original_forward(module)
    if forward in _OUR_FORWARDS or forward in TORCH_LAYERS or forward is nn.SyncBatchNorm.forward:
        method = method_of(module)
        if method is None and forward is not ChannelwiseLayer.forward:
            return None, "it borrows the forward of another class"
        tail = getattr(module, "tail_names", ())
        if isinstance(module, RMSNorm) and (module.unit_offset or module.groups != 1):
            tail = None  # no other layer could take over its weight as it is
        return Norm(method.name if method else "custom", forward in _OUR_FORWARDS, tail, **_fields_of(module)), ""
    if _has_stateful_children(module):
        return None, "it is a block with layers of its own"
    if is_torchs(forward) or isinstance(module, LINEAR_LAYERS):
        return None, "it is another of torch's layers"
    dependencies = Dependencies(module)
    if dependencies.names.isdisjoint({*HINTS, *TORCH_FUNCTIONS}):
        return None, _NO_NORM
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return _recognize_by_trial(module, dependencies), ""
    except Unrecordable as error:
        return None, str(error)


def _recognize_by_trial(module: nn.Module, dependencies: Dependencies) -> Norm:
    failure = Unrecordable("it rejects the inputs that were tried")
    for call in _likely_calls(module):
        try:
            in_eval, trace = _describe(module, dependencies, call, False)
        except Rejected:
            continue
        except Unrecordable as error:
            failure = error
            continue
        try:
            in_training, _ = _describe(module, dependencies, call, True)
        except Unrecordable as error:
            raise Unrecordable(f"in training, {error}") from error
        if in_training.method != in_eval.method:
            raise Unrecordable("it computes something else in training than in eval")
        is_alike = repr(in_training.tail) == repr(in_eval.tail) and in_training.eps == in_eval.eps
        is_plain = is_alike and _is_same_for_every_call(module, dependencies, trace, in_eval)
        return dataclasses.replace(in_eval, is_fixed=in_training.is_fixed, tail=in_eval.tail if is_plain else None)
    raise failure


def _is_same_for_every_call(module: nn.Module, dependencies: Dependencies, trace: Trace, norm: Norm) -> bool:
    """An optional argument, or a branch on the input's sizes or rank, may make the forward do more than was seen."""
    if norm.tail is None or len(inspect.signature(original_forward(module)).parameters) != 2:
        return False
    if trace.reads_sizes and not isinstance(module, InstanceNormBase):  # whose own forward checks the channels
        return False
    for call in _likely_calls(module) if trace.reads_rank else ():
        try:
            if repr(_describe(module, dependencies, call, False)[0].tail) != repr(norm.tail):
                return False
        except Rejected:
            continue
        except Unrecordable:
            return False
    return True


def _likely_calls(module: nn.Module) -> Iterator[tuple[Probe, ...]]:
    """A tensor for each required argument, and then for one more, in the shapes that norms usually see."""
    parameters = list(inspect.signature(original_forward(module)).parameters.values())[1:]
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = max(1, sum(p.default is p.empty for p in positional))
    width = next((size for size in widths_of(module) if size <= _WIDEST), 24)
    rows = [tuple(t.shape) for t in module.parameters(recurse=False) if t.dim() > 1 and 1 not in t.shape][:1]
    if isinstance(getattr(module, "normalized_shape", None), (tuple, list)):
        rows.append(tuple(module.normalized_shape))  # type: ignore[arg-type]
    for count, rank in itertools.product(range(required, min(max(required, len(positional)), 2) + 1), (4, 3, 2, 5)):
        shapes = [(*(2, 3, 5, 2)[: max(1, rank - len(row))], *row) for row in (*rows, (width,))]
        for shape in dict.fromkeys([*shapes, (2, width, *(3, 5, 2)[: rank - 2])]):
            yield (Probe(shape),) * count


def _describe(
    module: nn.Module, dependencies: Dependencies, call: tuple[Probe, ...], training: bool
) -> tuple[Norm, Trace]:
    trace = record(module, dependencies, call, {}, outline_in_training=training)
    calls = function_calls(trace)
    if len(calls) == 1:
        return _describe_call(module, trace, calls[0]), trace
    if not calls and (proof := find_formula(trace)) is not None:
        return _describe_formula(module, trace, proof), trace
    if not calls and find_moments(trace):
        return Norm("custom", tail=None, **_fields_of(module)), trace
    raise Unrecordable(_NO_NORM)


def _describe_call(module: nn.Module, trace: Trace, call: fx.Node) -> Norm:
    method = TORCH_FUNCTIONS[call.target.__name__].method  # type: ignore[union-attr]
    operands = arguments_of(call.target, call.args, {})
    fields: dict[str, Any] = {name: operands.get(name) for name in _FIELDS}
    before = [node for node in trace.graph.nodes if node.op != "placeholder" and node < call]
    is_first = call.args[0] is next(iter(trace.inputs)) and before in ([], [counting_step(trace, call)])
    tail = _tail(trace, call) if is_first else None
    for name, operand in fields.items():
        if isinstance(operand, fx.Node):  # otherwise it is computed, as 1 + weight is
            fields[name] = getattr(module, trace.tensors[operand]) if operand in trace.tensors else None
    return Norm(method, tail=tail, is_fixed=method == "batch" and not operands["training"], **fields)


def _describe_formula(module: nn.Module, trace: Trace, proof: Proof) -> Norm:
    formula = proof.formula
    tensors = [node and getattr(module, trace.tensors[node]) for node in proof.operands[2:]]
    fields: dict[str, Any] = dict(zip(ROLES, tensors, strict=True))
    shape = None if fields["weight"] is None else tuple(fields["weight"].shape)
    has_layer = formula.kind in ("std", "batch") or formula.method == "rms"  # that could take its tensors as they are
    is_bare = not formula.unit_offset and (formula.groups, formula.factor, formula.gate_act) == (1, 1, None)
    is_on_usual_axis = formula.is_last_axis or formula.axis == 1
    tail = _tail(trace, proof.node) if has_layer and is_bare and is_on_usual_axis else None
    is_fixed = formula.kind == "batch"
    return Norm(formula.method, tail=tail, is_fixed=is_fixed, eps=formula.eps, normalized_shape=shape, **fields)


def _tail(trace: Trace, norm: fx.Node) -> tuple[str | nn.Module, ...] | None:
    tail: list[str | nn.Module] = []
    current = norm
    while (step := current.next).op != "output":
        is_child = step.op == "call_module" and len(step.args) == 1 and str(step.target).isidentifier()
        piece = str(step.target) if is_child else activation_of(step)
        if piece is None or step.args[0] is not current:
            return None
        tail.append(piece)
        current = step
    return tuple(tail) if trace.result is current else None
