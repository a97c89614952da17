"""A foreign norm's recorded graph, with normkit's call in place of its norm and the activation after it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, is_grad_enabled, nn
from torch.nn.utils import parametrize

from normkit.acceleration.outcomes import described
from normkit.acceleration.torch_calls import Attempt, on_kernels
from normkit.analysis.dependencies import Dependencies
from normkit.analysis.functions import TORCH_NORMS
from normkit.analysis.graph.fusing import fuse_norms
from normkit.analysis.graph.match import Match, slowest_first
from normkit.analysis.graph.nodes import behind, example, is_in_place, name_of
from normkit.analysis.patterns import moments
from normkit.analysis.recognize import widths_of
from normkit.analysis.recording import (
    OtherBranch,
    Recording,
    Rejected,
    SampleInput,
    Unrecordable,
    loose_tensors,
    record,
    undisturbed,
)
from normkit.errors import ArgumentError
from normkit.internals import calls_forward_alone, is_any_autocast_enabled
from normkit.layers.running import skipped_updates
from normkit.ops.select import goes_by_tuning
from normkit.spec.activations import identify
from normkit.spec.operands import KERNEL_DTYPES, PLAIN_TYPES

# For one module. Without a limit, an attribute or a size that changes with each call would be recorded each time.
_MOST_RECORDINGS = 48
_SMALL_SIZES = 2, 3, 5, 7, 3, 2


class Plan(NamedTuple):
    """It holds no tensor."""

    dependencies: Dependencies
    loose: tuple[str, ...]  # the module's tensors that are neither parameter nor buffer
    kinds: list[Any]  # of all its tensors
    run: Callable[..., Tensor] | None = None  # of the recording's placeholders
    detail: str = ""  # what runs on the kernels, or why there is no `run`
    tracks: bool = False  # `run` also takes the count of skipped updates
    writes: bool = False  # outside its kernel's call, so that a refusal by the kernel could come too late
    is_one_call: bool = False  # its graph holds nothing but a norm, whatever the sizes
    is_by_size: bool = False  # the forward reads sizes, so each shape has a plan of its own

    def fits(self, module: nn.Module) -> bool:
        return self.dependencies.hold(module) and self.kinds == _kinds_of_tensors(module, self.loose)


def _tensors_of(module: nn.Module, loose: tuple[str, ...]) -> tuple[Any, ...]:
    return *module._parameters.values(), *module._buffers.values(), *map(module.__dict__.get, loose)


def _kinds_of_tensors(module: nn.Module, loose: tuple[str, ...]) -> list[Any]:
    """True stands for an absent one, and False for one of a class of its own."""
    return [
        (t.shape, t.dtype, t.requires_grad) if type(t) in PLAIN_TYPES else t is None for t in _tensors_of(module, loose)
    ]


def _kind_of(value: Any) -> Any:
    """What a plan may assume of an argument. Raises `Unrecordable`."""
    if type(value) in PLAIN_TYPES:
        if value.dtype not in KERNEL_DTYPES:
            dtype = str(value.dtype).removeprefix("torch.")
            raise Unrecordable(f"it also takes a tensor of {dtype}, such as an index or a mask, which no kernel does")
        if value.is_nested or value.layout is not torch.strided:
            raise Unrecordable("its input is nested or sparse")
        if value.is_contiguous():
            return value.dtype, value.ndim, None, value.is_cpu, value.requires_grad
        if 0 in value.stride():
            raise Unrecordable("its input is expanded")
        return value.dtype, value.ndim, tuple(slowest_first(value)), value.is_cpu, value.requires_grad
    if value is None or type(value) in (bool, int, float, str):
        return type(value), value
    raise Unrecordable(f"it is given a {type(value).__name__}")


class Plans:
    """Those of one module: one for each mode and each kind of arguments, made when it is first needed."""

    def __init__(self, fuses_rectifiers: bool) -> None:
        self._plans: dict[Any, Plan] = {}
        self.latest: Plan | None = None  # that was looked up
        self._recordings, self._fuses_rectifiers = 0, fuses_rectifiers

    def run(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], act: Any, is_stale: bool = False
    ) -> Attempt:
        try:
            plan, inputs = self._find(module, args, kwargs, act, is_stale)
        except Unrecordable as error:
            return None, str(error)
        if plan.run is None:
            return None, plan.detail
        if plan.writes and goes_by_tuning(inputs[0]):
            return None, "it updates its statistics by hand, which off the CPU is left to its own code"
        tensors = *inputs, *_tensors_of(module, plan.loose)
        if plan.tracks:
            tensors += (skipped_updates(module, next(t for t in module._buffers.values() if t is not None)),)
        try:
            return on_kernels(inputs[0], plan.run, *tensors)
        except ArgumentError as error:  # its own code then raises its own error, or serves the call
            return None, str(error)
        except OtherBranch:
            return (
                (None, "its counters change between calls") if is_stale else self.run(module, args, kwargs, act, True)
            )

    def is_one_call(self, module: nn.Module, x: Tensor) -> bool:
        try:
            return self._find(module, (x,), {}, None)[0].is_one_call
        except Unrecordable:
            return False

    def _find(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], act: Any, is_stale: bool = False
    ) -> tuple[Plan, tuple[Any, ...]]:
        """The plan, and the tensors among the arguments."""
        inputs: tuple[Any, ...]
        if len(args) == 1 and not kwargs:
            inputs, kinds = args, _kind_of(args[0])
        else:
            given = *args, *kwargs.values()
            inputs, kinds = tuple(v for v in given if isinstance(v, Tensor)), (*map(_kind_of, given), *kwargs)
        autocast = is_any_autocast_enabled() and torch.get_autocast_dtype(inputs[0].device.type)
        following = act and (identify(act), getattr(act, "inplace", False))
        key: Any = type(module), module.training, is_grad_enabled(), autocast, kinds, following, *module._parameters
        for is_exact in (False, True):
            plan = self._plans.get(key)
            if plan is None or not plan.fits(module) or (is_stale and not plan.is_by_size):
                self._require_recordable(module, inputs if is_exact else ())
                fuses_rectifiers = self._fuses_rectifiers or not is_grad_enabled()
                plan = self._plans[key] = _planned(module, args, kwargs, act, is_exact, fuses_rectifiers)
            if not plan.is_by_size:
                break
            key = key, *[(x.shape, x.stride()) for x in inputs]
        assert plan is not None
        self.latest = plan
        return plan, inputs

    def _require_recordable(self, module: nn.Module, exact_inputs: tuple[Tensor, ...]) -> None:
        if not all(calls_forward_alone(child) for child in module.modules() if child is not module):
            raise Unrecordable("one of its children has hooks or a patched forward")
        if any(x.numel() == 0 for x in exact_inputs):
            raise Unrecordable("its input is empty")
        if self._recordings >= _MOST_RECORDINGS:
            raise Unrecordable("its attributes or the sizes that it reads have changed too often")
        self._recordings += 1


def _sample_of(value: Any, widths: list[int] | None) -> Any:
    """As small as the module allows, unless `widths` is None."""
    if not isinstance(value, Tensor):
        return value
    shape = list(value.shape)
    if widths is not None:
        small = [*(_SMALL_SIZES * len(shape))[: len(shape) - 1], 24]
        shape = [size if size in widths else other for size, other in zip(shape, small, strict=False)]
    order = _kind_of(value)[2]
    has_gaps = widths is None and order is not None and not value.permute(order).is_contiguous()
    return SampleInput(tuple(shape), value.dtype, order, value.device, has_gaps, value.requires_grad)


def _planned(module: nn.Module, args: Any, kwargs: Any, act: Any, is_exact: bool, fuses_rectifiers: bool) -> Plan:
    dependencies = Dependencies(module)
    widths, loose = None if is_exact else widths_of(module), loose_tensors(module, dependencies)
    plan = Plan(dependencies, loose, _kinds_of_tensors(module, loose))
    if parametrize.is_parametrized(module) or False in plan.kinds:
        return plan._replace(detail="its tensors are computed, or of a class of their own")
    if dependencies.skip_reason is None and not dependencies.hold(module):
        return plan._replace(detail="its forward calls a module that has hooks")
    samples = tuple(_sample_of(value, widths) for value in args), {n: _sample_of(v, widths) for n, v in kwargs.items()}
    try:
        recording = record(module, dependencies, *samples, hides_sizes=not is_exact, then=act)
    except Unrecordable as error:
        return plan._replace(detail=str(error), is_by_size=isinstance(error, Rejected) and not is_exact)
    try:
        if recording.reads_sizes and not is_exact:
            return plan._replace(is_by_size=True)
        with undisturbed():
            return _fused(plan, recording, act is not None, is_exact, fuses_rectifiers)
    except Unrecordable as error:
        return plan._replace(detail=str(error))
    finally:
        recording.release()


def _fused(plan: Plan, recording: Recording, has_act: bool, is_exact: bool, fuses_rectifiers: bool) -> Plan:
    def admits(match: Match) -> bool:
        """The result must round where the original does. An activation alone may take its input unrounded."""
        is_rectified = match.options.act in ("relu", "leaky_relu")
        return match.unrounded <= {torch.float32} and (fuses_rectifiers or not is_rectified)

    graph, last_step, is_half = recording.graph, recording.result, example(recording.inputs[0]).itemsize == 2
    tracks = _offer_counters(recording)
    matches = fuse_norms(graph, admits, serves_other_sizes=not is_exact)
    found = [] if matches else list(moments.second_moments_of(recording.inputs[0]))
    if recording.norm_calls():
        raise Unrecordable("its call of torch's function cannot be fused")
    if has_act and last_step in graph.nodes:
        raise Unrecordable("the activation after it cannot be fused")
    if not matches and not found:
        hint = ", or rounds to half precision elsewhere" * is_half
        raise Unrecordable(f"for these arguments its forward is none of the kernels' norms{hint}")
    for moment in found:
        moments.replace(graph, moment)
    details = [described(match.method, match.options.act, "gate" in match.operands) for match in matches]
    return plan._replace(
        run=_as_function(graph),
        detail="; ".join(dict.fromkeys(details)) or described("custom"),
        tracks=tracks,
        writes=any(is_in_place(step) and _is_of_module(step, recording) for step in recording.steps),
        is_one_call=len(matches) == len(recording.steps) == 1 and not is_exact,
    )


def _is_of_module(step: fx.Node, recording: Recording) -> bool:
    return behind(step.args[0], moments.SAME_VALUES | {name_of(step)}) in recording.tensors


def _offer_counters(recording: Recording) -> bool:
    """Lets a call of torch's function follow normkit's rules for running statistics. Tells whether any tracks them."""
    skipped, averages = None, False
    for call in recording.norm_calls():
        given: Any = TORCH_NORMS[call.target].bind(call.args, call.kwargs)
        if given.get("running_mean") is not None and given.get("training", given.get("use_input_stats")):
            with recording.graph.inserting_before(recording.steps[0]):
                skipped = skipped or recording.graph.placeholder("skipped_updates")
            given["running_mean"].meta["skipped_updates"] = recording.add(
                skipped, torch.zeros(2, dtype=torch.int64, device=example(call).device)
            )
            if recording.count is not None and given["momentum"] == 1 / recording.count:
                call.args, call.kwargs, averages = tuple((given | {"momentum": None}).values()), {}, True
    if recording.count is not None and not averages:
        raise Unrecordable("its forward depends on its count of batches")
    return skipped is not None


def _as_function(graph: fx.Graph) -> Callable[..., Tensor]:
    """A `GraphModule` would leave its source in a table of the process for ever."""
    code = graph.python_code("self")
    exec(code.src, namespace := dict(code.globals))
    return functools.partial(namespace.pop("forward"), None)
