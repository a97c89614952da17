"""The forward of an accelerated module: a rewritten graph while its guards hold, and otherwise the original."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit.layers.base import ChannelwiseLayer, is_unobserved
from normkit.layers.rowwise import RowwiseLayer
from normkit.ops.backend import is_graphed
from normkit.spec.operands import PLAIN_TYPES
from normkit.surgery.fusion import fuse
from normkit.surgery.graph import Graph, Step
from normkit.surgery.recognize import mark_norms, recognize
from normkit.surgery.sites import TORCH_LAYERS, Site
from normkit.surgery.tracer import Signature, StandIn, TensorKind, Tracer
from normkit.surgery.traits import Trait

# For one class and signature. An attribute that changes on every call would otherwise be traced on every call.
_MOST_PROGRAMS = 32

# Below this, checking the guards costs more than fusing an addition saves. The result is the same to the bit.
_LEAST_FOR_RESIDUAL = 32768


class Program(NamedTuple):
    guard: Callable[[nn.Module], bool]
    run: Callable[..., Any] | None = None  # None: the original is as good
    as_norm: Callable[..., Any] | None = None  # `Site.fused`, of x and the module, if the forward is that and no more
    fusions: tuple[tuple[Callable[[nn.Module], nn.Module], str], ...] = ()  # a norm's module, and its partner


def signature_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """The kinds of the arguments. None if one is a symbolic, sharded or otherwise special tensor."""
    kinds: list[Any] = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind in PLAIN_TYPES and not value.is_nested and value.layout is torch.strided:
            order = None if value.is_contiguous() else tuple(sorted(range(value.dim()), key=lambda d: -value.stride(d)))
            kinds.append(TensorKind(value.dtype, value.dim(), order))
        elif hasattr(kind, "__torch_function__"):
            return None
        else:
            kinds.append(value if value is None or kind is bool or kind is str else kind)
    return tuple(kinds), tuple(kwargs)


_programs: dict[Any, list[Program]] = {}


def program_for(module: Any, signature: Any) -> Program | None:
    programs = _programs.setdefault(
        (type(module), signature, module.training, *map(type, module._modules.values())), []
    )
    for program in programs:
        if program.guard(module):
            return program
    if len(programs) >= _MOST_PROGRAMS:
        return None
    program = _build(module, Signature(*signature))
    programs.append(program)
    return program


def _fused_child(x: Any, child: Any, **fusion: Any) -> Any:
    if not fusion or not is_unobserved(child):
        return None
    forward = type(child).forward
    if forward is ChannelwiseLayer.forward or forward is RowwiseLayer.forward:
        return child.forward(x, **fusion)
    if not isinstance(child, Accelerated):
        return None
    site = TORCH_LAYERS.get(forward.__wrapped__)
    if site is not None:
        return site.fused(x, child, **fusion)
    program = program_for(child, signature_of((x,), {}))
    return None if program is None or program.as_norm is None else program.as_norm(x, child, **fusion)


def _fusable_method(child: Any) -> str | None:
    """The method of a child that is a norm on normkit's kernels and nothing more."""
    norm = recognize(child)[0] if isinstance(child, nn.Module) else None
    if norm is None or norm.tail is None or not (norm.is_ours or isinstance(child, Accelerated)):
        return None
    is_bare = all(isinstance(piece, str) and type(child._modules[piece]) is nn.Identity for piece in norm.tail)
    return norm.method if is_bare else None


def _mark_children(graph: Graph) -> None:
    for step in graph.steps:
        is_plain_call = type(step.target) is StandIn and len(step.args) == 1 and not step.kwargs
        if is_plain_call and (method := _fusable_method(step.target.real_)) is not None:
            site = Site(method, lambda x, child: child(x), _fused_child, ["child"])
            step.target, step.args = site, (step.args[0], step.target)


def _as_norm(graph: Graph) -> Callable[..., Any] | None:
    step: Step = graph.steps[0]
    if len(graph.steps) > 1 or step.args[0] is not graph.inputs[0] or graph.output is not step.result:
        return None
    operands, site = graph.function(["self"], [f"return {graph.render(step.args[1:])}"]), step.target
    return lambda x, module, **fusion: site.fused(x, *operands(module), **fusion)


def _build(module: nn.Module, signature: Signature) -> Program:
    trace = Tracer(module, signature)
    if trace.failure:
        return Program(trace.guard())
    graph, own_sites = trace.graph, mark_norms(trace)
    as_norm = _as_norm(graph) if own_sites and len(graph.inputs) == 1 else None
    _mark_children(graph)
    fusions = [
        (
            graph.function(["self"], [f"return {step.args[1].code_ if step.target.fields == ('child',) else 'self'}"]),
            partner,
        )
        for step, partner in fuse(graph)
    ]
    return Program(trace.guard(), graph.compile() if own_sites or fusions else None, as_norm, tuple(fusions))


def _is_small(args: tuple[Any, ...]) -> bool:
    return len(args) > 0 and type(args[0]) is Tensor and args[0].numel() < _LEAST_FOR_RESIDUAL


def _layer_forward(original: Any, site: Site) -> Any:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        y = None if len(args) != 1 or kwargs or is_graphed() else site.fused(args[0], self)
        return original(self, *args, **kwargs) if y is None else y

    return forward


def _traced_forward(original: Any) -> Any:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_graphed() or (isinstance(self, FusesOnlyResiduals) and _is_small(args)):
            return original(self, *args, **kwargs)
        signature = signature_of(args, kwargs)
        program = None if signature is None else program_for(self, signature)
        if program is None or program.run is None:
            return original(self, *args, **kwargs)
        return program.run(self, *args, *kwargs.values())

    return forward


class Accelerated(Trait):
    """Compilers, exporters and tracers are shown the original forward."""

    @staticmethod
    def members(base: Any) -> dict[str, Any]:
        site = TORCH_LAYERS.get(base.forward)
        forward = _traced_forward(base.forward) if site is None else _layer_forward(base.forward, site)
        # torch.compile limits recompilations for each code object, so each class gets its own.
        own = FunctionType(forward.__code__.replace(), forward.__globals__, closure=forward.__closure__)
        return {"forward": functools.wraps(base.forward)(own)}


class FusesOnlyResiduals(Trait):
    """Marks an accelerated block that is better left as it was for small inputs, as in token-by-token decoding."""
