"""A foreign norm's recorded graph, with normkit's calls in place of its norm and the activation after it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, is_grad_enabled, nn
from torch.nn.utils import parametrize

from normkit.backends.backend import forced
from normkit.errors import ArgumentError, BackendError
from normkit.internals import calls_forward_alone, is_any_autocast_enabled
from normkit.spec.operands import KERNEL_DTYPES, PLAIN_TYPES
from normkit.surgery import journal
from normkit.surgery.dependencies import Dependencies
from normkit.surgery.formulas import Formula, call_formula, second_moment
from normkit.surgery.identify import CASTS, Proof, find_formula, find_moments
from normkit.surgery.recording import (
    PROBE_BATCHES,
    Probe,
    Rejected,
    Trace,
    Unrecordable,
    name_of,
    record,
    tensor_names,
)
from normkit.surgery.sites import RECTIFIERS, call_function, order_of, site_of

# For one module. Without a limit, an attribute or a size that changes with each call would be recorded each time.
_MOST_PLANS = 48
_SMALL_SIZES = 2, 3, 5, 7, 3, 2
_ACTIVATIONS = {"relu": nn.ReLU, "relu6": nn.ReLU6, "silu": nn.SiLU, "hardswish": nn.Hardswish}


def activation_of(node: fx.Node) -> nn.Module | None:
    """torch's module for a step that applies a fusable activation to its first argument."""
    name, options = name_of(node).removesuffix("_"), [*node.args[1:], *node.kwargs.values()]
    if len(node.all_input_nodes) != 1 or node.args[:1] != (node.all_input_nodes[0],):
        return None
    if name == "leaky_relu":
        return nn.LeakyReLU(options[0] if options else 0.01, name_of(node).endswith("_"))  # type: ignore[arg-type]
    if name == "gelu":
        return nn.GELU(*options)  # type: ignore[arg-type]
    if name == "hardtanh":
        return nn.ReLU6() if options[:2] == [0, 6] else None
    return _ACTIVATIONS[name]() if name in _ACTIVATIONS else None


def function_calls(trace: Trace) -> list[fx.Node]:
    """The steps that call one of torch's norm functions."""
    return [node for node in trace.graph.nodes if node.op == "call_function" and site_of(node.target) is not None]


def counting_step(trace: Trace, call: fx.Node) -> fx.Node | None:
    """BatchNorm's forward, which subclasses copy, counts the batch just before it updates the statistics."""
    if name_of(call) != "batch_norm" or call.args[1] is None or call.args[5] is not True:
        return None
    counters = [node for node, name in trace.tensors.items() if name == "num_batches_tracked"]
    steps = [user for counter in counters for user in counter.users if name_of(user) == "add_" and user < call]
    return steps[0] if len(steps) == 1 and steps[0].args[1:] == (1,) and not steps[0].users else None


class Plan(NamedTuple):
    dependencies: Dependencies
    run: Callable[..., Tensor] | None = None  # of the placeholders of its `Trace`
    formula: Formula | None = None
    reason: str = ""  # why there is none
    loose: tuple[str, ...] = ()  # its tensors that are neither parameter nor buffer
    sizes: list[Any] | None = None  # the shapes and dtypes of all its tensors, if they matter
    act: nn.Module | None = None  # its own, which is fused
    takes_act: bool = False  # whether one that follows the module can be fused instead
    is_one_call: bool = False  # its graph holds nothing but a norm, whatever the sizes
    is_by_size: bool = False  # the forward reads sizes, so each shape has a plan of its own

    def fits(self, module: nn.Module) -> bool:
        return self.dependencies.hold(module) and (self.sizes is None or self.sizes == _sizes_in(module, self.loose))


def _sizes_in(module: nn.Module, loose: tuple[str, ...]) -> list[Any]:
    tensors: Any = *module._parameters.values(), *module._buffers.values(), *map(module.__dict__.get, loose)
    return [(t.shape, t.dtype) if type(t) in PLAIN_TYPES else t is None for t in tensors]


def _kind_of(value: Any) -> Any:
    """What a plan may assume of an argument. Raises `Unrecordable`."""
    if type(value) in PLAIN_TYPES:
        if value.is_nested:
            raise Unrecordable("its input is nested")
        if value.is_contiguous():
            return value.dtype, value.ndim, None, value.is_cpu
        if value.layout is not torch.strided or 0 in value.stride():
            raise Unrecordable("its input is expanded or sparse")
        return value.dtype, value.ndim, order_of(value), value.is_cpu
    if value is None or type(value) in (bool, int, float, str):
        return type(value), value
    raise Unrecordable(f"it is given a {type(value).__name__}")


class Plans:
    """Those of one module: one for each mode and each kind of arguments, made when it is first needed."""

    def __init__(self, fuses_rectifiers: bool) -> None:
        self._plans: dict[Any, Plan] = {}
        self.latest: Plan | None = None  # that was looked up
        self._made, self._fuses_rectifiers = 0, fuses_rectifiers

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], act: Any) -> Tensor | None:
        """None if no plan serves the call, and then nothing has changed."""
        try:
            plan, tensors = self._find(module, args, kwargs)
            if plan.run is None or (act is not None and not plan.takes_act):
                raise Unrecordable(plan.reason)
            return plan.run(plan.formula, module, plan.act if act is None else act, *tensors)
        except (Unrecordable, ArgumentError, BackendError) as error:
            if isinstance(error, BackendError) and forced.name != "auto":
                raise
            journal.note(module, False, str(error))
            return None

    def is_one_call(self, module: nn.Module, x: Tensor) -> bool:
        try:
            return self._find(module, (x,), {})[0].is_one_call
        except Unrecordable:
            return False

    def _find(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Plan, tuple[Any, ...]]:
        """The plan, and the tensors for its placeholders."""
        state = module.__dict__
        parameters = state["_parameters"]
        tensors = *parameters.values(), *state["_buffers"].values()
        inputs: tuple[Any, ...]
        if len(args) == 1 and not kwargs:
            inputs, kinds = args, _kind_of(args[0])
        else:
            given = *args, *kwargs.values()
            inputs, kinds = tuple(v for v in given if isinstance(v, Tensor)), (*map(_kind_of, given), *kwargs)
        autocast = is_any_autocast_enabled() and torch.get_autocast_dtype(inputs[0].device.type)
        key = type(module), state["training"], is_grad_enabled(), autocast, kinds, *parameters, *map(type, tensors)
        plan = self._plans.get(key)
        if plan is None or not plan.fits(module):
            plan = self._make(key, module, args, kwargs, False)
        if plan.is_by_size:
            key = key, *[(x.shape, x.stride()) for x in inputs]
            plan = self._plans.get(key)
            if plan is None or not plan.fits(module):
                plan = self._make(key, module, args, kwargs, True)
        self.latest = plan
        return plan, (*inputs, *tensors, *map(state.get, plan.loose))

    def _make(self, key: Any, module: nn.Module, args: Any, kwargs: Any, is_exact: bool) -> Plan:
        if not all(calls_forward_alone(child) for child in module.modules() if child is not module):
            raise Unrecordable("one of its children has hooks or a patched forward")
        for tensor in (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)):
            if tensor.dtype not in KERNEL_DTYPES or (is_exact and tensor.numel() == 0):
                raise Unrecordable("one of its arguments is empty, or of a dtype that the kernels do not serve")
        if self._made >= _MOST_PLANS:
            raise Unrecordable("its attributes or the sizes that it reads have changed too often")
        self._made += 1
        plan = self._plans[key] = _make(module, Dependencies(module), args, kwargs, is_exact, self._fuses_rectifiers)
        return plan


def widths_of(module: nn.Module) -> list[int]:
    """The sizes that the module may expect of its input, the likeliest first."""
    tensors = [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]
    attributes = [value if isinstance(value, (tuple, list)) else (value,) for value in vars(module).values()]
    sizes = [size for tensor in tensors for size in (tensor.numel(), *tensor.shape)]
    sizes += sorted((size for value in attributes for size in value if type(size) is int), reverse=True)
    return [size for size in dict.fromkeys(sizes) if size > 1]


def _probe(value: Any, widths: list[int] | None) -> Any:
    """As small as the module allows, unless `widths` is None."""
    if not isinstance(value, Tensor):
        return value
    shape = list(value.shape)
    if widths is not None:
        small = [*(_SMALL_SIZES * len(shape))[: len(shape) - 1], 24]
        shape = [size if size in widths else other for size, other in zip(shape, small, strict=False)]
    order = _kind_of(value)[2]
    has_gaps = widths is None and order is not None and not value.permute(order).is_contiguous()
    return Probe(tuple(shape), value.dtype, order, value.device, has_gaps)


def _make(
    module: nn.Module, dependencies: Dependencies, args: Any, kwargs: Any, is_exact: bool, fuses_rectifiers: bool
) -> Plan:
    widths, loose = None if is_exact else widths_of(module), tensor_names(module, dependencies)
    plan = Plan(dependencies, loose=loose, sizes=_sizes_in(module, loose))
    try:
        if parametrize.is_parametrized(module) or False in (plan.sizes or ()):
            raise Unrecordable("its tensors are computed, or of a class of their own")
        if dependencies.obstacle is None and not dependencies.hold(module):
            raise Unrecordable("its forward calls a module that has hooks")
        probes = {name: _probe(value, widths) for name, value in kwargs.items()}
        trace = record(module, dependencies, tuple(_probe(value, widths) for value in args), probes)
        if trace.reads_sizes and not is_exact:
            return plan._replace(is_by_size=True)
        trace.reads_sizes = is_exact
        return _rewritten(plan, trace, fuses_rectifiers or not is_grad_enabled())
    except Unrecordable as error:
        return plan._replace(reason=str(error), is_by_size=isinstance(error, Rejected) and not is_exact)


def _rewritten(plan: Plan, trace: Trace, fuses_rectifiers: bool) -> Plan:
    graph, calls, formula = trace.graph, function_calls(trace), None
    if calls:
        norms = [_replace_call(trace, call) for call in calls]
        if not (trace.reads_own_sizes or plan.loose):
            plan = plan._replace(sizes=None)
    elif (proof := find_formula(trace)) is not None:
        norms, formula = [_replace_formula(trace, proof)], proof.formula
    else:
        norms = []
        _replace_moments(trace)
    if trace.averages and not any(node.meta.get("averages") for node in norms):
        raise Unrecordable("its forward depends on its count of batches")

    if len(norms) == 1 and not (formula is not None and formula.gate_act is not None and not formula.gate_first):
        end = _after_reordering(trace, norms[0])
        user = next(iter(end.users)) if len(end.users) == 1 else None
        act = None if user is None else activation_of(user)
        if user is not None and act is not None and (fuses_rectifiers or type(act) not in RECTIFIERS):
            user.replace_all_uses_with(end)
            graph.erase_node(user)
            plan = plan._replace(act=act)
        plan = plan._replace(takes_act=trace.result is end and plan.act is None)
    steps = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    is_one_call = len(norms) == 1 and not trace.reads_sizes and all(n in norms or _is_idle(trace, n) for n in steps)
    return plan._replace(run=_as_function(graph), formula=formula, is_one_call=is_one_call)


def _is_idle(trace: Trace, node: Any) -> bool:
    return name_of(node) in {*CASTS, "dropout"} and trace.values[node] is trace.values[node.args[0]]


def _after_reordering(trace: Trace, node: fx.Node) -> fx.Node:
    """An activation may as well be applied before these steps."""
    while len(node.users) == 1:
        user: Any = next(iter(node.users))
        if not (_is_idle(trace, user) or name_of(user) in ("permute", "transpose", "movedim")):
            break
        node = user
    return node


def _replace_call(trace: Trace, call: fx.Node) -> fx.Node:
    arguments, counting = list(call.args), counting_step(trace, call)
    averages = counting is not None and trace.averages and arguments[6] == 1 / (PROBE_BATCHES + 1)
    if averages:
        arguments[6] = None
    batches = None if counting is None else counting.args[0]
    if counting is not None:
        trace.graph.erase_node(counting)
    call.args = trace.norm, name_of(call), tuple(arguments), trace.act, batches
    call.target, call.meta["averages"] = call_function, averages
    return call


def _erase_unused(node: fx.Node) -> None:
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    for source in sources:
        if not source.users and source.op != "placeholder" and source in node.graph.nodes:
            _erase_unused(source)


def _replace_formula(trace: Trace, proof: Proof) -> fx.Node:
    with trace.graph.inserting_before(proof.node):
        node = trace.graph.call_function(call_formula, (trace.norm, trace.formula, trace.act, *proof.operands))
    trace.values[node] = trace.values[proof.node]
    proof.node.replace_all_uses_with(node)
    _erase_unused(proof.node)
    return node


def _replace_moments(trace: Trace) -> None:
    moments = find_moments(trace)
    if not moments:
        dtype = next(iter(trace.inputs.values())).dtype
        hint = f", or rounds to {str(dtype).removeprefix('torch.')} elsewhere" if dtype.itemsize == 2 else ""
        raise Unrecordable(f"for these arguments its forward is none of the kernels' norms{hint}")
    for moment in moments:
        with trace.graph.inserting_before(moment.start):
            node = trace.graph.call_function(second_moment, (trace.norm, *moment.arguments))
        moment.node.replace_all_uses_with(node)
        _erase_unused(moment.node)


_functions: dict[str, Callable[..., Tensor]] = {}  # layers of one class mostly have the same graph


def _as_function(graph: fx.Graph) -> Callable[..., Tensor]:
    key = str(graph)
    if key not in _functions:
        if len(_functions) >= 1024:
            _functions.clear()
        _functions[key] = fx.GraphModule(nn.Module(), graph).forward
    return _functions[key]
