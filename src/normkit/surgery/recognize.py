"""Describing a module that is a norm, whoever wrote it."""

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from normkit.internals import InstanceNormBase
from normkit.layers.across import ChannelNorm, LocalResponseNorm
from normkit.layers.base import ChannelwiseLayer
from normkit.layers.rowwise import RMSNorm
from normkit.registry import METHODS, method_of
from normkit.state import LINEAR_LAYERS
from normkit.surgery.dependencies import Dependencies, names_in_methods
from normkit.surgery.formulas import ROLES
from normkit.surgery.identify import CASTS, HINTS, Proof, find_formula, find_moments
from normkit.surgery.plans import activation_of, counting_step, function_calls, widths_of
from normkit.surgery.recording import Probe, Rejected, Trace, Unrecordable, name_of, record
from normkit.surgery.redirect import arguments_of
from normkit.surgery.sites import TORCH_FUNCTIONS, TORCH_LAYERS, is_torchs
from normkit.surgery.traits import original_forward

_OUR_FORWARDS = {ChannelwiseLayer.forward, LocalResponseNorm.forward} | {
    kind.forward for method in METHODS.values() for kind in method.classes if kind.__module__.startswith("normkit.")
}
_NO_NORM = "its forward is not provably one of the norms"
_WIDEST = 2**16  # a larger number among the attributes is no width
# What a forward may do to its running statistics before it passes them to torch's function.
COPIES = CASTS | {"clone", "detach", "data", "cpu", "cuda"}
SELECTIONS = {"getitem", "narrow", "select", "index_select", "view", "reshape", "flatten", "squeeze"}
SELECTIONS |= {"split", "split_with_sizes", "tensor_split", "chunk", "unbind"}
_DEVICE_HOOKS = "_hf_hook", "_diffusers_hook"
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
    ignores_mode: bool = False  # it takes the batch's statistics, and updates its own, in eval too
    has_casts: bool = False  # around its call of torch's function
    is_centred: bool = True  # False for RMS norms, also those over the channels
    axis: int | None = None  # of an L2 norm that is written by hand: 1 or −1
    # It multiplies by (weight + unit_offset)·factor.
    unit_offset: bool = False
    factor: float = 1.0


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
            or has_running_statistics(module)
            or method_of(module) is not None
            or (is_named_so and ".parametrizations." not in f".{name}")
        ):
            yield Found(name, type(module).__name__, module, norm, reason)


def has_running_statistics(module: nn.Module) -> bool:
    """By the names of its buffers, or of the function that its forward calls."""
    if isinstance(module, torch.jit.ScriptModule) or len(buffers := dict(module.named_buffers(recurse=False))) < 2:
        return False
    is_leaf = not _has_stateful_children(module)
    return {"running_mean", "running_var"} <= buffers.keys() or (
        is_leaf and "batch_norm" in names_in_methods(type(module))
    )


def _has_stateful_children(module: nn.Module) -> bool:
    children = [child for name, child in module.named_children() if name != "parametrizations"]
    return any(child._parameters or child._buffers or child._modules for child in children)


def _fields_of(module: nn.Module) -> dict[str, Any]:
    return {name: getattr(module, name, None) for name in _FIELDS}


def instance_forward(module: nn.Module) -> Any:
    """What has been put in place of its `forward`, or None. Hooks that are removed leave the original there."""
    forward = vars(module).get("forward")
    return None if forward == MethodType(type(module).forward, module) else forward


def recognize(module: nn.Module) -> tuple[Norm | None, str]:
    """The description of what its class computes, or None and the reason."""
    if isinstance(module, torch.jit.ScriptModule):
        return None, "its forward is scripted"
    norm, reason = _recognize_class(module)
    # Hugging Face's hooks move tensors between devices. Any other wrapper may do anything.
    if norm is not None and instance_forward(module) is not None and vars(module).keys().isdisjoint(_DEVICE_HOOKS):
        norm = dataclasses.replace(norm, tail=None)
    return norm, reason


def _recognize_class(module: nn.Module) -> tuple[Norm | None, str]:
    forward = original_forward(module)
    if forward in _OUR_FORWARDS or forward in TORCH_LAYERS or forward is nn.SyncBatchNorm.forward:
        method = method_of(module)
        if method is None and forward is not ChannelwiseLayer.forward:
            return None, "it borrows the forward of another class"
        name, is_ours, fields = method.name if method else "custom", forward in _OUR_FORWARDS, _fields_of(module)
        is_grouped = isinstance(module, RMSNorm) and module.groups != 1
        fields["is_centred"] = name != "rms" and (not isinstance(module, ChannelNorm) or module.centred)
        fields["unit_offset"] = isinstance(module, RMSNorm) and module.unit_offset
        return Norm(name, is_ours, None if is_grouped else getattr(module, "tail_names", ()), **fields), ""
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
        ignores_mode = in_eval.method == "batch" and in_eval.running_mean is not None and not in_eval.is_fixed
        tail = in_eval.tail if is_plain else None
        return dataclasses.replace(in_eval, is_fixed=in_training.is_fixed, tail=tail, ignores_mode=ignores_mode)
    raise failure


def output_dtype(module: nn.Module, input_dtype: torch.dtype, own_dtype: torch.dtype) -> torch.dtype | None:
    """What a norm would return if its own tensors had that dtype. None if it would refuse such input."""
    if is_torchs(original_forward(module)):
        return input_dtype
    dependencies = Dependencies(module)
    with torch.autocast("cpu", enabled=False):
        for call in _likely_calls(module):
            with contextlib.suppress(Unrecordable):
                probes = tuple(probe._replace(dtype=input_dtype) for probe in call)
                trace = record(module, dependencies, probes, {}, outline_in_training=False, outline_dtype=own_dtype)
                return trace.values[trace.result].dtype
    return None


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
    steps = [node for node in trace.graph.nodes if node.op != "placeholder" and node < call]
    before = [step for step in steps if not _is_exact_cast(trace, step)]
    is_first = _behind(call.args[0], CASTS) is next(iter(trace.inputs)) and before in ([], [counting_step(trace, call)])
    tail = _tail(trace, call) if is_first else None
    for name, operand in fields.items():
        if isinstance(operand, fx.Node):
            # A supernet slices its tensors. One that is computed, as 1 + weight is, has no name.
            source = _behind(operand, COPIES | SELECTIONS if name.startswith("running") else CASTS)
            fields[name] = getattr(module, trace.tensors[source]) if source in trace.tensors else None
    is_fixed = method == "batch" and not operands["training"]
    fields["has_casts"] = any(name_of(node) in CASTS for node in trace.graph.nodes)
    return Norm(method, tail=tail, is_fixed=is_fixed, is_centred=method != "rms", **fields)


def _behind(node: Any, steps: set[str]) -> fx.Node:
    while name_of(node) in steps:
        node = node.args[0]
    return node


def _is_exact_cast(trace: Trace, step: fx.Node) -> bool:
    """The outline is in float32."""
    return name_of(step) in CASTS and trace.values[step].dtype in (torch.float32, torch.float64)


def _describe_formula(module: nn.Module, trace: Trace, proof: Proof) -> Norm:
    formula = proof.formula
    tensors = [node and getattr(module, trace.tensors[node]) for node in proof.operands[2:]]
    fields: dict[str, Any] = dict(zip(ROLES, tensors, strict=True))
    fields["normalized_shape"] = None if fields["weight"] is None else tuple(fields["weight"].shape)
    fields |= {"eps": formula.eps, "unit_offset": formula.unit_offset, "factor": formula.factor}
    is_bare = (formula.groups, formula.gate_act) == (1, None) and not formula.kind.endswith("response")
    is_on_usual_axis = formula.is_last_axis or (formula.axis, formula.dims) == (1, 1)
    if formula.method == "l2" and is_on_usual_axis:
        fields["axis"] = -1 if formula.is_last_axis else 1
    tail = _tail(trace, proof.node) if is_bare and is_on_usual_axis else None
    is_centred = formula.kind in ("std", "batch")
    return Norm(formula.method, tail=tail, is_fixed=formula.kind == "batch", is_centred=is_centred, **fields)


def _tail(trace: Trace, norm: fx.Node) -> tuple[str | nn.Module, ...] | None:
    tail: list[str | nn.Module] = []
    current = norm
    while (step := current.next).op != "output":
        is_child = step.op == "call_module" and len(step.args) == 1 and str(step.target).isidentifier()
        piece = str(step.target) if is_child else activation_of(step)
        if step.args[:1] != (current,) or (piece is None and not _is_exact_cast(trace, step)):
            return None
        tail += [] if piece is None else [piece]
        current = step
    return tuple(tail) if trace.result is current and trace.values[current].dtype is torch.float32 else None
