"""Where the calls of an accelerated norm go, and those of an `nn.Sequential` that fuses one with its activation.

Both decide at each call, so children, hooks, attributes and code may all change.
"""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, is_grad_enabled, nn

from normkit.acceleration.graph_norms import is_graph_norm, run_graph_norm
from normkit.acceleration.interception import Interceptor, call_as_usual, call_forward, install, interceptor_of
from normkit.acceleration.outcomes import described
from normkit.acceleration.plans import Plans
from normkit.acceleration.redirect import Redirect
from normkit.acceleration.subclasses import call_on_plain
from normkit.acceleration.torch_calls import OF_LAYER, Attempt, attempt, has_rules_at_stake, prelu_fits
from normkit.analysis.dependencies import Dependencies
from normkit.analysis.functions import (
    ACTIVATION_FUNCTIONS,
    NORM_NAMES,
    TORCH_LAYERS,
    are_functions_patched,
    is_fusable,
    is_torchs,
)
from normkit.analysis.graph.layouts import imposes_channels_last
from normkit.backends.backend import forced
from normkit.internals import (
    CALL,
    ConvolutionBase,
    calls_forward_alone,
    has_say_in_functions,
    is_compiled_in_place,
    is_transformed,
)
from normkit.layers.across import ChannelNorm
from normkit.layers.base import ChannelwiseLayer, FusingLayer, is_unobserved
from normkit.layers.rowwise import RowwiseLayer
from normkit.ops.select import goes_by_tuning, why_no_kernels
from normkit.ops.shortcuts import Guards, Shortcut
from normkit.registry import method_of

_RECTIFIERS = nn.ReLU, nn.LeakyReLU  # torch may differentiate these from their output
_OUR_FORWARDS = {ChannelwiseLayer.forward, RowwiseLayer.forward, ChannelNorm.forward}  # they take `act`
# None where it had been patched.
_SEQUENTIAL, _IDENTITY, _DROPOUT = (
    kind.forward if is_torchs(kind.forward) else None for kind in (nn.Sequential, nn.Identity, nn.Dropout)
)
_WEIGHTED = ConvolutionBase, nn.Linear  # what most often follows a norm and is no activation
_CONVOLUTIONS = nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d
_NO_SHORTCUT = None, Shortcut()

# Between convolutions the caches are cold, and finding and running a plan takes up to 100 µs more than a subclass's own
# call of torch's Batch or Layer Norm. In timm's models at batch 1, the kernels make up for that from about this size.
_LEAST_FOR_PLAN = 2**20
_QUICK_IN_TORCH = {"batch_norm", "layer_norm"}


def torchs_norms_in(module: nn.Module) -> set[str]:
    """The norm functions of torch that its forward may call."""
    layer = TORCH_LAYERS.get(type(module).forward)
    return {layer.function_name} if layer is not None else Dependencies(module).names & NORM_NAMES


def _is_one_small_sample(x: Any) -> bool:
    is_small = type(x) is Tensor and x.numel() < _LEAST_FOR_PLAN and x.ndim > 1 and x.size(0) == 1
    return is_small and forced.name == "auto" and not is_transformed()


def _may_run(x: Any) -> bool:
    """Whether a kernel, or a backend that is forced, may serve a norm of x."""
    return type(x) is Tensor and (why_no_kernels(x) is None or (forced.name != "auto" and not is_transformed()))


def _has_ordinary_memory(x: Any) -> bool:
    """As against the sharded, fake and quantized tensors that handle each operator themselves."""
    return isinstance(x, Tensor) and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


class NormInterceptor(Interceptor):
    __slots__ = ("_calls_torch", "_has_steps", "_is_wrapper", "_known_forward", "_plans")

    def __init__(self, module: nn.Module | None, fuses_rectifiers: bool = True) -> None:
        super().__init__(module, fuses_rectifiers)
        self._plans = Plans(fuses_rectifiers)
        self._known_forward: Any = None  # which the flags describe
        self._calls_torch = self._is_wrapper = False
        self._has_steps: bool | None = None

    def _learn_forward(self, module: nn.Module) -> None:
        functions, self._known_forward = torchs_norms_in(module), type(module).forward
        self._calls_torch, self._has_steps = bool(functions), None
        self._is_wrapper = self._known_forward not in TORCH_LAYERS and not functions.isdisjoint(_QUICK_IN_TORCH)

    def forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if type(module).forward is not self._known_forward:
            self._learn_forward(module)
        is_plain = not kwargs and len(args) == 1
        if is_plain and self._is_wrapper and not is_grad_enabled() and self._is_slower(module, args[0]):
            self.note(module, False, "for one small sample its own code is faster")
            return call_forward(module, args, kwargs)
        y, reason = (
            self.learn_call(self, module, args[0], None)
            if is_plain and self.is_due()
            else self.run(module, args, kwargs, None)
        )
        if y is None:
            return self._run_original(module, args, kwargs, call_forward, reason)
        if self.outcomes is not None:
            self.note_result(module, None, reason)
        return y

    def note_result(self, module: Any, act: Any, reason: str | None) -> None:
        """Of a call that `run` has served."""
        layer, plan = TORCH_LAYERS.get(type(module).forward), self._plans.latest
        detail = described(layer.method, act) if layer is not None else plan.detail if plan else described("graph")
        self.note(module, reason is None, reason or detail)

    def _is_slower(self, module: Any, x: Tensor) -> bool:
        """Whether its plan has several steps, for which there is no shortcut. Decided once, so that results repeat."""
        if module.training or not _is_one_small_sample(x):
            return False
        if self._has_steps is None and _may_run(x):
            self._has_steps = not self._plans.is_one_call(module, x)
        return bool(self._has_steps)

    def learn_call(self, shortcut: Shortcut, module: Any, x: Any, act: Any) -> Attempt:
        """Runs the call, and gives the shortcut what it needs to repeat it."""
        attempts: list[Attempt] = []

        def run() -> Tensor | None:
            attempts.append(self.run(module, (x,), {}, act))
            return attempts[0][0]

        shortcut.learn(module, x, {}, run, partial(self._explain, module, act))
        return attempts[0]

    def _explain(self, module: Any, act: Any, guards: Guards) -> bool:
        layer, plan = TORCH_LAYERS.get(type(module).forward), self._plans.latest
        if self.outcomes is not None or not calls_forward_alone(module):
            return False
        guards.keep_kinds()
        guards.keep_attributes(type(module), "__call__")
        if act is not None:
            guards.keep_neighbour(act)
            guards.keep_attributes(F, ACTIVATION_FUNCTIONS[type(act)])
        if getattr(module, "num_groups", 0) == getattr(module, "num_channels", None):  # torch may refuse the sizes
            return False
        if layer is not None:  # in a subclass, any attribute could be a property
            guards.keep_attributes(F, layer.function_name)
            return type(module).__module__.startswith("torch.nn.modules")
        if plan is not None:
            plan.dependencies.add_to(guards)
        return plan is not None and plan.is_one_call

    def call_patched(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if type(module).forward is not self._known_forward:
            self._learn_forward(module)
        return self._run_original(module, args, kwargs, call_as_usual, "its forward was replaced on the instance")

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], act: Any, *options: bool) -> Attempt:
        """The module and then `act`, without its own code. The options are for its function in `OF_LAYER`."""
        x = args[0] if args else next(iter(kwargs.values()), None)
        if type(x) is not Tensor:
            return self._run_on_subclass(module, args, kwargs, act)
        layer = TORCH_LAYERS.get(type(module).forward)
        if layer is None and is_graph_norm(module):
            return (None, None) if act is not None else run_graph_norm(module, *args, **kwargs)
        if layer is None:
            if not _may_run(x) or type(act) is nn.PReLU:
                return None, why_no_kernels(x)
            return self._plans.run(module, args, kwargs, act)
        if kwargs or len(args) != 1 or getattr(F, layer.function_name) is not layer.function:
            return None, "torch's function has been patched, or the layer was called by keyword"
        if act is not None and (
            layer.method == "lrn" or (type(act) is nn.PReLU and not prelu_fits(act, layer.method, x))
        ):
            return None, None
        return attempt(module, layer.method, OF_LAYER[layer.method], act, x, module, *options)

    def _run_on_subclass(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], act: Any) -> Attempt:
        attempts: list[Attempt] = [
            (None, "its input is no tensor, or of a class that computes torch's functions itself")
        ]
        if not args or not _has_ordinary_memory(args[0]):
            return attempts[0]
        if act is None and type(module).forward in TORCH_LAYERS and has_say_in_functions(type(args[0])):
            return attempts[0]  # redirected, it reaches the same kernel, and the subclass sees torch's own function

        def run(*plain: Any) -> Tensor | None:
            attempts.append(self.run(module, plain, kwargs, act))
            return attempts[-1][0]

        return call_on_plain(run, args), attempts[-1][1]

    def _run_original(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Any, reason: Any) -> Any:
        x: Any = args[0] if args else next(iter(kwargs.values()), None)
        is_worth_it = _has_ordinary_memory(x) and (x.is_cpu or has_rules_at_stake(module, x))
        if not (is_worth_it and self._calls_torch) or are_functions_patched():
            self.note(module, False, reason)
            return call(module, args, kwargs)
        with (redirect := Redirect(module)):
            y = call(module, args, kwargs)
        for method, skip_reason in redirect.calls or [("", reason)]:
            self.note(module, skip_reason is None, skip_reason or described(method))
        return y


def is_sequence(module: Any) -> bool:
    """Whether its forward is that of `nn.Sequential`."""
    return getattr(type(module), "forward", False) is _SEQUENTIAL


def does_nothing(module: Any) -> bool:
    forward = getattr(type(module), "forward", False)
    return forward is _IDENTITY or (forward is _DROPOUT and (module.p == 0 or not module.training))


def takes_activation(module: Any) -> bool:
    """Whether it is an accelerated norm or one of normkit's own, and nothing watches its calls."""
    if type(module.__dict__.get(CALL)) is NormInterceptor:
        return calls_forward_alone(module)
    kind = type(module)
    is_ours = kind.__call__ is FusingLayer.__call__ and kind.forward in _OUR_FORWARDS
    return is_ours and is_unobserved(module) and not is_compiled_in_place(module)


def _would_be_copied(norm: Any, x: Any) -> bool:
    """torch's Instance Norm takes a contiguous copy, and a channels-last model then copies five times in a step."""
    layer = TORCH_LAYERS.get(type(norm).forward)
    return layer is not None and layer.method == "instance" and type(x) is Tensor and not x.is_contiguous()


def _is_plain_convolution(module: Any) -> bool:
    return type(module) in _CONVOLUTIONS and calls_forward_alone(module)


def _goes_on_channels_last(pending: list[Any]) -> bool:
    """Whether a convolution comes next whose weight decides the layout of its result."""
    following: Any = pending[-1] if pending else None
    while is_sequence(following) and calls_forward_alone(following):
        following = next(iter(following), None)
    return _is_plain_convolution(following) and imposes_channels_last(following.weight)


class SequenceInterceptor(Interceptor):
    __slots__ = ("_shortcuts",)

    def __init__(self, module: nn.Module | None, fuses_rectifiers: bool = True) -> None:
        super().__init__(module, fuses_rectifiers)
        self._shortcuts: dict[int, tuple[nn.Module, Shortcut]] = {}  # by a norm's place: the activation, and both calls

    def forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 1 or not is_sequence(module):
            return call_forward(module, args, kwargs)
        x, pending, maker = args[0], [*module][::-1], None
        while pending:
            child = pending.pop()
            act, shortcut = self._shortcuts.get(len(pending), _NO_SHORTCUT)
            if (take := shortcut.take) and pending[-1] is act and (y := take(child, (x,), {})) is not None:
                x, maker = y, pending.pop()
                continue
            forward = getattr(type(child), "forward", False)
            if forward is _SEQUENTIAL and calls_forward_alone(child):
                pending += [*child][::-1]
                continue
            is_norm = forward in _OUR_FORWARDS or CALL in child.__dict__
            may_fuse = is_norm and pending and not isinstance(pending[-1], _WEIGHTED) and takes_activation(child)
            y = self._fused(child, x, pending, maker) if may_fuse else None
            x, maker = child(x) if y is None else y, child
        return x

    def _fused(self, norm: Any, x: Any, pending: list[Any], maker: Any) -> Tensor | None:
        """The norm together with the activation that comes next, which is then taken off `pending`. `maker` gave x."""
        if type(x) is Tensor and not _may_run(x):
            return None
        place, neighbour = len(pending), pending[-1]
        while pending and not is_fusable(pending[-1]):
            following = pending[-1]
            if not ((is_sequence(following) or does_nothing(following)) and calls_forward_alone(following)):
                return None
            pending[-1:] = [*following][::-1] if is_sequence(following) else []
        if not pending or not calls_forward_alone(act := pending[-1]):
            return None
        if not self.fuses_rectifiers and type(act) in _RECTIFIERS and is_grad_enabled():
            return None
        call = norm.__dict__.get(CALL)
        if call is None:
            y = self._run_ours(norm, x, act)
        else:
            call = call if call.owner() is norm else interceptor_of(install(norm, type(call), call.fuses_rectifiers))
            if _would_be_copied(norm, x) and _is_plain_convolution(maker):  # so nothing else can change x
                y, reason = call.run(norm, (x,), {}, act, True)
                y = y if y is None or _goes_on_channels_last(pending[:-1]) else y.contiguous()
            elif act is neighbour and (shortcut := self._shortcut_for(place, act)).is_due():
                y, reason = call.learn_call(shortcut, norm, x, act)
            else:
                y, reason = call.run(norm, (x,), {}, act)
            if y is not None and call.outcomes is not None:
                call.note_result(norm, act, reason)
        if y is not None:
            pending.pop()
        return y

    def _shortcut_for(self, place: int, act: nn.Module) -> Shortcut:
        if self._shortcuts.get(place, _NO_SHORTCUT)[0] is not act:
            self._shortcuts[place] = act, Shortcut()
        return self._shortcuts[place][1]

    def _run_ours(self, norm: Any, x: Any, act: Any) -> Tensor | None:
        if not _may_run(x) or type(act) is nn.PReLU or (type(act) is nn.LeakyReLU and not norm.training):
            return None
        if self.outcomes is not None:
            method, condition = method_of(norm), ", where `normkit tune` found that faster" * goes_by_tuning(x)
            self.note(norm, True, described(method.name if method else "a custom", act) + condition)
        return norm(x, act=act)
