"""Describing a module that is a norm, whoever wrote it."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit.layers.across import LocalResponseNorm
from normkit.layers.base import ChannelwiseLayer
from normkit.layers.rowwise import RMSNorm
from normkit.registry import METHODS, method_of
from normkit.state import LINEAR_LAYERS
from normkit.surgery.graph import Graph, Step, Symbol
from normkit.surgery.identify import mark_formula
from normkit.surgery.sites import TORCH_LAYERS, Site, activation_of, mark_functions
from normkit.surgery.tracer import Signature, StandIn, TensorKind, Tracer
from normkit.surgery.traits import original_forward

_OUR_FORWARDS = {ChannelwiseLayer.forward, LocalResponseNorm.forward} | {
    kind.forward for method in METHODS.values() for kind in method.classes if kind.__module__.startswith("normkit.")
}
_REJECTS = "it rejects the inputs that were tried"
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
    if forward.__module__.startswith("torch.nn.") or isinstance(module, LINEAR_LAYERS):
        return None, "it is another of torch's layers"

    reason = "its forward is not provably one of the norms"
    for signature in likely_signatures(module):
        in_training, in_eval = (_describe(module, signature, training) for training in (True, False))
        if isinstance(in_training, Norm) and isinstance(in_eval, Norm) and in_training.method == in_eval.method:
            is_alike = repr(in_training.tail) == repr(in_eval.tail) and in_training.eps == in_eval.eps
            is_plain = is_alike and _is_same_for_every_call(module, signature, in_eval)
            norm = dataclasses.replace(in_eval, is_fixed=in_training.is_fixed)
            return norm if is_plain else dataclasses.replace(norm, tail=None), ""
        if isinstance(in_training, Norm) != isinstance(in_eval, Norm):
            return None, "it computes something else in training than in eval"
        if isinstance(in_eval, str) and in_eval and signature.kinds[0].ndim == 4:
            reason = in_eval
    return None, reason


def _is_same_for_every_call(module: nn.Module, signature: Signature, norm: Norm) -> bool:
    """An optional argument, or a branch on the input's rank, may make the forward do more than was seen."""
    if norm.tail is None or len(inspect.signature(original_forward(module)).parameters) != 2:
        return False
    if not Tracer(module, signature, inlines_activations=False).reads_rank:
        return True
    others = [_describe(module, other, False) for other in likely_signatures(module)]
    return all(
        other == _REJECTS or (isinstance(other, Norm) and repr(other.tail) == repr(norm.tail)) for other in others
    )


def likely_signatures(module: nn.Module) -> Iterator[Signature]:
    """Calls with a tensor for each required argument, of the ranks that norms usually see."""
    parameters = list(inspect.signature(original_forward(module)).parameters.values())[1:]
    required = [
        p for p in parameters if p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    own = next((tensor.dtype for tensor in module.parameters() if tensor.dtype.itemsize == 2), torch.float32)
    for dtype, rank in itertools.product(dict.fromkeys((own, torch.float32)), (4, 3, 2, 5)):
        yield Signature((TensorKind(dtype, rank, None),) * max(1, len(required)))


def mark_norms(trace: Tracer) -> list[Step]:
    """Turn the norms in a trace into sites, and return their steps."""
    mark_functions(trace.graph)
    if trace.signature.kinds:
        mark_formula(trace)
    return [step for step in trace.graph.steps if type(step.target) is Site]


def _describe(module: nn.Module, signature: Signature, training: bool) -> Norm | str:
    twin = object.__new__(type(module))  # so that the module's own mode never changes
    vars(twin).update(vars(module), training=training)
    trace = Tracer(twin, signature, inlines_activations=False)
    sites = [] if trace.failure else mark_norms(trace)
    if len(sites) != 1:
        return _REJECTS if trace.failure.endswith(("AssertionError", "ValueError")) else trace.failure
    step, graph = sites[0], trace.graph
    site, tail = step.target, _tail(graph, step)
    if site.fields == ("layer",):
        return Norm(site.method, tail=tail, **_fields_of(module))

    operands = dict(zip(site.fields, step.args[1:], strict=True))
    fields: dict[str, Any] = {name: operands.get(name) for name in _FIELDS}
    for name, operand in fields.items():
        if isinstance(operand, Symbol):
            fields[name] = trace.tensors.get(operand.code_)
            tail = tail if operand.code_ in trace.tensors else None  # it is computed, as 1 + weight is
    is_fixed = site.method == "batch" and not operands.get("training", False)
    if site.formula is not None:
        shape = None if fields["weight"] is None else tuple(fields["weight"].shape)
        fields |= {"eps": site.formula.eps, "normalized_shape": shape}
        tail = None if site.formula.unit_offset else tail
    return Norm(site.method, tail=tail, is_fixed=is_fixed, **fields)


def _tail(graph: Graph, norm: Step) -> tuple[str | nn.Module, ...] | None:
    index, current = graph.steps.index(norm), norm.result
    counts = ("add_", "float", "truediv")  # BatchNorm's own bookkeeping for momentum=None
    if norm.args[0] is not graph.inputs[0] or any(step.name not in counts for step in graph.steps[:index]):
        return None
    if any(graph.inputs[0].code_ in step.operands() for step in graph.steps[:index]):
        return None
    tail: list[str | nn.Module] = []
    for step in graph.steps[index + 1 :]:
        if not step.args or step.args[0] is not current:
            return None
        piece: Any = activation_of(step)
        if type(step.target) is StandIn and len(step.args) == 1 and not step.kwargs:
            piece = step.target.code_.removeprefix("self._modules['").removesuffix("']")
            piece = piece if piece.isidentifier() else None
        if piece is None:
            return None
        tail.append(piece)
        current = step.result
    return tuple(tail) if graph.output is current else None
