"""Merging a graph's norms with the additions and activations beside them."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normkit.internals import ConvolutionBase
from normkit.reference.activation import activate
from normkit.spec.activations import parse
from normkit.state import LINEAR_LAYERS
from normkit.surgery.graph import Graph, Step, Value, leaves
from normkit.surgery.sites import ROWWISE, Site, activation_of
from normkit.surgery.tracer import StandIn


def _are_alike(first: Any, second: Any) -> bool:
    """Then their sum has the same shape, dtype and layout whichever way it is computed."""
    if type(first) is not Tensor or type(second) is not Tensor or first.is_nested or second.is_nested:
        return False
    return first.shape == second.shape and first.dtype is second.dtype and first.stride() == second.stride()


class _NormThen:
    """act(norm(x) + skip). `add(y, skip)` is the addition as the original wrote it, if it has one."""

    def __init__(
        self, site: Site, add: Callable[[Any, Any], Any] | None, act: nn.Module | None, skip_may_change: bool
    ) -> None:
        self.site, self.add, self.skip_may_change = site, add, skip_may_change
        self.name, self.slope = parse(act)
        self.act = act if self.name == "leaky_relu" else self.name

    def __call__(self, x: Any, skip: Any, *operands: Any) -> Any:
        can_fuse = self.add is None or _are_alike(x, skip)
        # The backward of a fused activation reads the skip again. That of the addition alone does not.
        is_apart = self.skip_may_change and torch.is_grad_enabled()
        y = self.site.fused(x, *operands, act=None if is_apart else self.act, skip=skip) if can_fuse else None
        if y is not None:
            return activate(y, self.name, self.slope) if is_apart else y
        y = self.site(x, *operands)
        return activate(y if self.add is None else self.add(y, skip), self.name, self.slope)


class _AddThenNorm:
    """norm(first + second), and the sum."""

    def __init__(self, site: Site) -> None:
        self.site = site

    def __call__(self, first: Any, second: Any, *operands: Any) -> Any:
        can_fuse = _are_alike(first, second) and first.is_contiguous()
        both = self.site.fused(first, *operands, residual=second) if can_fuse else None
        if both is not None:
            return both
        total = first + second
        return self.site(total, *operands), total


def _is_addition(step: Step | None, names: tuple[str, ...]) -> bool:
    return (
        step is not None and step.name in names and not step.kwargs and [type(arg) for arg in step.args] == [Value] * 2
    )


def _calls(step: Step | None, *kinds: type[nn.Module]) -> bool:
    return step is not None and type(step.target) is StandIn and isinstance(step.target.real_, kinds)


def _may_change(graph: Graph, value: Value, user: Step, until: Step) -> bool:
    """Whether a model that trains could change the value in place after the step `until`."""
    earlier = graph.steps[: graph.steps.index(until)]
    if any(_calls(step, ConvolutionBase) and value.code_ in step.operands() for step in earlier):
        return False  # the convolution has saved it for backward already
    source = graph.producer(value)
    if source is None or graph.sole_user(value) is not user:
        return True
    aliases = [] if _calls(source, *LINEAR_LAYERS) else leaves((source.args, source.kwargs))
    return any(type(alias) is Value and _may_change(graph, alias, source, until) for alias in aliases)


def _modules_in(steps: list[Step]) -> set[nn.Module]:
    reached = [leaf.real_ for step in steps for leaf in leaves((step.target, step.args)) if type(leaf) is StandIn]
    return {module for real in reached if isinstance(real, nn.Module) for module in real.modules()}


def _can_wait(graph: Graph, norm: Step, until: Step) -> bool:
    """Whether the norm can run later. A step between might change its input in place, unless none can reach it."""
    between = graph.steps[graph.steps.index(norm) + 1 : graph.steps.index(until)]
    is_fresh = _calls(graph.producer(norm.args[0]), *LINEAR_LAYERS)
    shares_state = any(set(step.operands()) & set(norm.operands()) for step in between)
    may_overtake = shares_state or not _modules_in([norm]).isdisjoint(_modules_in(between))
    return not between or (is_fresh and graph.sole_user(norm.args[0]) is norm and not may_overtake)


def _fuse_after(graph: Graph, norm: Step) -> str | None:
    chain, add, skip, act = [norm], None, None, None
    user = graph.sole_user(norm.result)
    if user is not None and _is_addition(user, ("add", "iadd", "add_")) and _can_wait(graph, norm, user):
        if user.args[0] is norm.result:
            add, skip = operator.add if user.name == "add" else operator.iadd, user.args[1]
        elif user.name == "add":
            add, skip = lambda y, other: other + y, user.args[0]
        if add is not None:
            chain.append(user)
            user = graph.sole_user(user.result)
    # The activation moves up to the step before it, which is always safe: nothing else reads its input.
    if user is not None and user.args and user.args[0] is chain[-1].result:
        act = activation_of(user)
    if add is None and act is None:
        return None

    result = chain[-1].result if user is None or act is None else user.result
    skip_may_change = skip is not None and _may_change(graph, skip, chain[-1], chain[-1])
    fused = Step(_NormThen(norm.target, add, act, skip_may_change), (norm.args[0], skip, *norm.args[1:]), {}, result)
    graph.steps[graph.steps.index(chain[-1])] = fused
    graph.steps = [step for step in graph.steps if step is not norm and (act is None or step is not user)]
    return " and ".join([*(["the skip"] if add is not None else []), *([parse(act)[0]] if act is not None else [])])


def _fuse_before(graph: Graph, norm: Step) -> str | None:
    index, addition = graph.steps.index(norm), graph.producer(norm.args[0])
    if addition is None or not _is_addition(addition, ("add",)) or graph.steps[index - 1] is not addition:
        return None
    users = graph.users(addition.result)
    if users.count(norm) > 1:
        return None
    # The norm's share of the gradient bypasses the fused sum, so whoever asks for the sum's gradient must not get it.
    if graph.is_returned(addition.result) or any(step is not norm and step.name != "add" for step in users):
        return None
    both = graph.new_value()
    graph.steps[index - 1 : index + 1] = [
        Step(_AddThenNorm(norm.target), (*addition.args, *norm.args[1:]), {}, both),
        Step(operator.getitem, (both, 0), {}, norm.result),
        Step(operator.getitem, (both, 1), {}, addition.result),
    ]
    return RESIDUAL


RESIDUAL = "the addition before it"


def fuse(graph: Graph) -> list[tuple[Step, str]]:
    """Rewrite the graph. Returns each site's former step, with what it is now fused with."""
    fused = []
    for step in [step for step in graph.steps if type(step.target) is Site]:
        method = step.target.method
        partner = (
            None
            if method in ("lrn", "channel", "adain")
            else (_fuse_before if method in ROWWISE else _fuse_after)(graph, step)
        )
        if partner is not None:
            fused.append((step, partner))
    return fused
