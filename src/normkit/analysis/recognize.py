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

from normkit.analysis.dependencies import Dependencies, names_in_methods
from normkit.analysis.functions import NORM_NAMES, TORCH_LAYERS, TORCH_NORMS, activation_module, is_torchs
from normkit.analysis.graph.buffers import counter_of
from normkit.analysis.graph.fusing import last_norm_in
from normkit.analysis.graph.match import Match
from normkit.analysis.graph.nodes import CASTS, RESHAPES, adds_only_axes, behind, example, is_in_place, name_of
from normkit.analysis.mixins import original_forward
from normkit.analysis.patterns import activation, moments
from normkit.analysis.recording import REDUCTIONS, Outline, Recording, Rejected, SampleInput, Unrecordable, record
from normkit.internals import InstanceNormBase
from normkit.layers.across import ChannelNorm, LocalResponseNorm
from normkit.layers.base import ChannelwiseLayer
from normkit.layers.rowwise import RMSNorm
from normkit.registry import METHODS, method_of
from normkit.state import LINEAR_LAYERS

_OUR_FORWARDS = {ChannelwiseLayer.forward, LocalResponseNorm.forward} | {
    kind.forward for method in METHODS.values() for kind in method.classes if kind.__module__.startswith("normkit.")
}
_NO_NORM = "its forward is not provably one of the norms"
_WIDEST = 2**16  # a larger number among the attributes is no width
# What a forward may do to its running statistics before it passes them to torch's function.
_CASTS = CASTS | {"double", "contiguous"}
COPIES = _CASTS | {"clone", "detach", "data", "cpu", "cuda"}
SELECTIONS = {"getitem", "narrow", "select", "index_select", "view", "reshape", "flatten", "squeeze"}
SELECTIONS |= {"split", "split_with_sizes", "tensor_split", "chunk", "unbind"}
# Code without any of these names is not worth recording.
_HINTS = {*REDUCTIONS, *NORM_NAMES, "normalize", "sqrt", "rsqrt", "vector_norm"}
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
    axis: int | None = None  # of the weight, in an L2 norm or a global Layer Norm that is written by hand: 1 or −1
    # It multiplies by (weight + unit_offset)·factor.
    unit_offset: bool = False
    factor: float = 1.0
    calls_torch: bool = True  # False for a formula that is written by hand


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
    if dependencies.names.isdisjoint(_HINTS):
        return None, _NO_NORM
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return _recognize_by_recording(module, dependencies), ""
    except Unrecordable as error:
        return None, str(error)


def _recognize_by_recording(module: nn.Module, dependencies: Dependencies) -> Norm:
    failure = Unrecordable("it rejects the inputs that were tried")
    for call in _likely_calls(module):
        try:
            in_eval, recording = _describe(module, dependencies, call, False)
        except Rejected:
            continue
        except Unrecordable as error:
            failure = error
            continue
        try:
            in_training, _ = _describe(module, dependencies, call, True, in_eval)
        except Unrecordable as error:
            raise Unrecordable(f"in training, {error}") from error
        if in_eval.is_fixed and in_training.method in ("custom", "batch-renorm"):
            return dataclasses.replace(in_eval, method=in_training.method, is_fixed=False, tail=None)
        if in_training.method != in_eval.method:
            raise Unrecordable("it computes something else in training than in eval")
        is_alike = repr(in_training.tail) == repr(in_eval.tail) and in_training.eps == in_eval.eps
        is_plain = is_alike and _is_same_for_every_call(module, dependencies, recording, in_eval)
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
                inputs = tuple(sample._replace(dtype=input_dtype) for sample in call)
                return example(record(module, dependencies, inputs, {}, outline=Outline(False, own_dtype)).result).dtype
    return None


def _is_same_for_every_call(module: nn.Module, dependencies: Dependencies, recording: Recording, norm: Norm) -> bool:
    """An optional argument, or a branch on the input's sizes or rank, may make the forward do more than was seen."""
    if norm.tail is None or len(inspect.signature(original_forward(module)).parameters) != 2:
        return False
    if recording.reads_sizes and not isinstance(module, InstanceNormBase):  # whose own forward checks the channels
        return False
    for call in _likely_calls(module) if recording.reads_rank else ():
        try:
            if repr(_describe(module, dependencies, call, False)[0].tail) != repr(norm.tail):
                return False
        except Rejected:
            continue
        except Unrecordable:
            return False
    return True


def widths_of(module: nn.Module) -> list[int]:
    """The sizes that the module may expect of its input, the likeliest first."""
    tensors = [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]
    attributes = [value if isinstance(value, (tuple, list)) else (value,) for value in vars(module).values()]
    sizes = [size for tensor in tensors for size in (tensor.numel(), *tensor.shape)]
    sizes += sorted((size for value in attributes for size in value if type(size) is int), reverse=True)
    return [size for size in dict.fromkeys(sizes) if size > 1]


def _likely_calls(module: nn.Module) -> Iterator[tuple[SampleInput, ...]]:
    """A tensor for each required argument, and then for one more, in the shapes that norms usually see."""
    parameters = list(inspect.signature(original_forward(module)).parameters.values())[1:]
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = max(1, sum(p.default is p.empty for p in positional))
    width = next((size for size in widths_of(module) if size <= _WIDEST), 24)
    rows = [tuple(t.shape) for t in module.parameters(recurse=False) if t.dim() > 1 and 1 not in t.shape][:1]
    if isinstance(getattr(module, "normalized_shape", None), (tuple, list)):
        rows.append(tuple(module.normalized_shape))  # type: ignore[arg-type]
    rows = [] if isinstance(module, InstanceNormBase) else [*rows, (width,)]  # it would warn of other channels
    for count, rank in itertools.product(range(required, min(max(required, len(positional)), 2) + 1), (4, 3, 2, 5)):
        shapes = [(*(2, 3, 5, 2)[: max(1, rank - len(row))], *row) for row in rows]
        for shape in dict.fromkeys([*shapes, (width if not rows else 2, width, *(3, 5, 2)[: rank - 2])]):
            yield (SampleInput(shape),) * count


def _describe(
    module: nn.Module,
    dependencies: Dependencies,
    call: tuple[SampleInput, ...],
    training: bool,
    in_eval: Norm | None = None,
) -> tuple[Norm, Recording]:
    recording = record(module, dependencies, call, {}, outline=Outline(training))
    calls, x = recording.norm_calls(), recording.inputs[0]
    if len(calls) == 1:
        return _describe_call(module, recording, calls[0]), recording
    is_elementwise = example(recording.result).shape == example(x).shape and not any(map(_slices, recording.steps))
    changes_input = any(
        is_in_place(step) and behind(step.args[0], moments.SAME_VALUES) is x for step in recording.steps
    )
    if calls or changes_input or not is_elementwise:
        raise Unrecordable(_NO_NORM)
    match = last_norm_in(recording.graph, admits=lambda match: match.options.act == "identity")
    reductions = {step for step in recording.steps if name_of(step) in REDUCTIONS}
    if match is not None and behind(match.x, moments.SAME_VALUES) is x and reductions <= match.members:
        return _describe_formula(module, recording, match), recording
    spreads = {moment.node for moment in moments.second_moments_of(x)}
    if spreads and in_eval is not None and in_eval.is_fixed:  # it trains on the batch, and has statistics for eval
        return Norm("batch-renorm" if dependencies.names & {"clamp", "clip"} else "custom"), recording
    if spreads and spreads == reductions:
        return Norm("custom", tail=None, calls_torch=False, **_fields_of(module)), recording
    raise Unrecordable(_NO_NORM)


def _slices(step: fx.Node) -> bool:
    """What a slice leaves out would depend on the sizes."""
    return name_of(step) == "getitem" and isinstance(example(step.args[0]), Tensor) and not adds_only_axes(step)


def _own_tensor(module: nn.Module, recording: Recording, node: Any, steps: set[str]) -> Tensor | None:
    """The one that became this node by such steps. A tensor that is computed, as 1 + weight is, has none."""
    name = recording.tensors.get(behind(node, steps))
    return None if name is None else getattr(module, name)


def _describe_call(module: nn.Module, recording: Recording, call: fx.Node) -> Norm:
    norm = TORCH_NORMS[call.target]
    operands: Any = norm.bind(call.args, call.kwargs)
    fields: dict[str, Any] = {name: operands.get(name) for name in _FIELDS}
    before = [step for step in recording.steps if step < call and not (_is_exact_cast(step) or counter_of(step))]
    is_first = behind(call.args[0], _CASTS) is recording.inputs[0] and not before
    for name, operand in fields.items():
        if isinstance(operand, fx.Node):  # a supernet slices its statistics
            fields[name] = _own_tensor(module, recording, operand, COPIES | SELECTIONS if "running" in name else _CASTS)
    is_fixed = norm.method == "batch" and not operands["training"]
    fields["has_casts"] = any(name_of(step) in _CASTS for step in recording.steps)
    tail = _tail(recording, call) if is_first else None
    return Norm(norm.method, tail=tail, is_fixed=is_fixed, is_centred=norm.method != "rms", **fields)


def _is_exact_cast(step: fx.Node) -> bool:
    """The outline is in float32."""
    return name_of(step) in _CASTS and example(step).dtype in (torch.float32, torch.float64)


def _describe_formula(module: nn.Module, recording: Recording, match: Match) -> Norm:
    roles = {"weight": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}
    operands = {name: node for name, node in match.operands.items() if name != "x"}
    tensors = {
        name: _own_tensor(module, recording, node, _CASTS | RESHAPES | {"getitem"}) for name, node in operands.items()
    }
    fields: dict[str, Any] = {role: tensors.get(name) for name, role in roles.items()}
    fields["normalized_shape"] = None if fields["weight"] is None else tuple(fields["weight"].shape)
    options, is_last_axis = match.options, match.axes[-1] == example(match.x).dim() - 1
    fields |= {"eps": options.eps, "unit_offset": getattr(options, "unit_offset", False), "factor": match.factor}
    if match.method in ("l2", "group") and (is_last_axis or match.axes == (1,)):
        fields |= {"axis": -1 if is_last_axis else 1, "num_groups": 1 if match.method == "group" else None}
    is_bare = all(name in roles and tensor is not None for name, tensor in tensors.items()) and options.groups <= 1
    is_first = behind(match.x, _CASTS) is recording.inputs[0] and (is_last_axis or match.axes == (1,))
    is_first = is_first and not any(step < match.y and _is_own_work(step, match) for step in recording.steps)
    tail = _tail(recording, match.y) if is_bare and is_first and match.rule is None else None
    is_fixed, is_centred = match.method == "batch", getattr(options, "divisor", "std") == "std" and match.rule is None
    return Norm(match.method, tail=tail, is_fixed=is_fixed, is_centred=is_centred, calls_torch=False, **fields)


def _is_own_work(step: fx.Node, match: Match) -> bool:
    return step not in match.members and name_of(step) not in _CASTS | RESHAPES | {"getitem"}


def _tail(recording: Recording, norm: fx.Node) -> tuple[str | nn.Module, ...] | None:
    tail: list[str | nn.Module] = []
    current = norm
    while (step := current.next).op != "output":
        if step.args[:1] != (current,):
            return None
        if step.op == "call_module" and len(step.args) == 1 and str(step.target).isidentifier():
            tail.append(str(step.target))
        elif options := activation.options_of(step):
            tail.append(activation_module(**options))
        elif not _is_exact_cast(step):
            return None
        current = step
    return tuple(tail) if recording.result is current and example(current).dtype is torch.float32 else None
