"""Norms that are spelled out in arithmetic: Layer, RMS and L2 norms, global Layer Norm and Filter Response Norm."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from normkit.analysis.graph.match import Match, along_axes, on_planes
from normkit.analysis.graph.nodes import (
    arguments,
    before_widening,
    binary,
    cast_source,
    either_way,
    example,
    is_tensor,
    name_of,
    number,
    real,
    unary,
)
from normkit.analysis.patterns import affine
from normkit.analysis.patterns.affine import is_per_feature
from normkit.methods.filter_response_norm import filter_response
from normkit.reference.pooled import Pooling
from normkit.spec.families import CHANNELWISE, RULE
from normkit.spec.options import Channelwise, Divisor


class _Spread(NamedTuple):
    """What a tensor is divided by."""

    of: Node
    dims: tuple[int, ...]
    divisor: Divisor
    eps: float = 0.0
    has_given_shape: bool = False


def root_of(node: Any, inverse: bool) -> Any:
    """What it is the square root of, or with `inverse` the reciprocal of that."""
    base, exponent = binary(node, "pow")
    if base is not None:
        return base if number(exponent) == (-0.5 if inverse else 0.5) else None
    if not inverse:
        return unary(node, "sqrt")
    numerator, denominator = binary(node, "div")
    root = denominator if number(numerator) == 1 else unary(node, "reciprocal")
    return unary(node, "rsqrt") or (root and root_of(root, False))


def without_eps(node: Any) -> tuple[Any, float]:
    found = [(rest, real(eps)) for rest, eps in either_way(node, "add") if real(eps) is not None]
    return found[0] if found else (node, 0.0)


def steps_from(sources: set[Any], node: Node) -> list[Node]:
    """The nodes by which these tensors become its result."""
    steps, pending = set(), [node]
    while pending:
        step = pending.pop()
        if step not in sources and step not in steps and not isinstance(example(step), (int, float)):
            steps.add(step)
            pending += [source for source in _data_of(step) if isinstance(source, Node) and real(source) is None]
    return list(steps)


def _data_of(node: Node) -> Any:
    return node.args[:3] if name_of(node) in ("add", "sub", "mul", "div", "addcmul") else node.args[:1]


def _uncast(node: Any) -> Any:
    """Without casts, and without an expansion that broadcasting would make anyway."""
    source = node.args[0] if name_of(node) in ("expand", "expand_as") else cast_source(node)
    return _uncast(source) if source else node


def _is_same(first: Any, second: Any) -> bool:
    return first is not None and before_widening(first)[0] is before_widening(second)[0]


def dims_of(given: dict[str, Any] | None) -> tuple[int, ...] | None:
    """The axes that a reduction goes over."""
    if given is None or not is_tensor(given["input"]):
        return None
    dims = given["dim"] if isinstance(given["dim"], (tuple, list)) else [given["dim"]]
    rank = example(given["input"]).dim()
    return tuple(sorted(dim % rank for dim in dims)) if rank and dims and all(type(d) is int for d in dims) else None


def _keeping_axes(node: Any, name: str, **optional: Any) -> dict[str, Any] | None:
    """The arguments of a reduction that keeps its axes, or whose one axis is put back at once."""
    reduced, axis = binary(node, "unsqueeze")
    step = node if reduced is None else reduced
    given = arguments(step, "input", "dim", **optional) if name_of(step) == name else None
    if given is None or (dims := dims_of(given)) is None or given["keepdim"] is not (reduced is None):
        return None
    is_put_back = type(axis) is int and dims == (axis % example(given["input"]).dim(),)
    return given | {"dim": dims} if reduced is None or is_put_back else None


def reduction(node: Any, name: str) -> tuple[Any, Any]:
    """The input and the axes of a mean or a sum, which may be taken axis by axis. Or else two Nones."""
    if (given := _keeping_axes(node, name, keepdim=False)) is None:
        return None, None
    source, dims = reduction(given["input"], name)
    return (given["input"], given["dim"]) if source is None else (source, tuple(sorted({*dims, *given["dim"]})))


def _biased_variance(node: Any, name: str = "var") -> tuple[Any, Any]:
    """Its input and its axes, or two Nones."""
    source, index = binary(node, "getitem")
    if name == "var" and index == 0:
        return _biased_variance(source, "var_mean")
    given = _keeping_axes(node, name, unbiased=True, keepdim=False, correction=1)
    is_biased = given is not None and (given["unbiased"] is False or given["correction"] == 0)
    return (given["input"], given["dim"]) if given and is_biased else (None, None)


def _before_centring(node: Any, dims: tuple[int, ...]) -> Any:
    """x, if it is x minus its mean over these axes."""
    x, mean = binary(before_widening(node)[0], "sub")
    pair, index = binary(mean, "getitem")
    averaged, over = _biased_variance(pair, "var_mean") if index == 1 else reduction(mean, "mean")
    return x if over == dims and _is_same(x, averaged) else None


def square_of(node: Any) -> Any:
    (base, exponent), (first, second) = binary(node, "pow"), binary(node, "mul")
    return unary(node, "square") or (base if number(exponent) == 2 else first if _is_same(first, second) else None)


def _under_root(node: Any) -> Iterator[_Spread]:
    statistic, eps = without_eps(_uncast(node))
    statistic = _uncast(statistic)
    x, dims = _biased_variance(statistic)
    if x is not None:
        yield _Spread(x, dims, "std", eps)
    total, count = binary(statistic, "div")
    for step, name in ((statistic, "mean"), (statistic, "sum"), (total, "sum")):
        squares, dims = reduction(step, name)
        if (x := square_of(_uncast(squares))) is None or not is_tensor(x):
            continue
        is_counted = step is total and number(count) == math.prod(example(x).shape[dim] for dim in dims)
        if name == "mean" or is_counted:
            if uncentred := _before_centring(x, dims):
                yield _Spread(uncentred, dims, "std", eps, is_counted)
            yield _Spread(x, dims, "rms", eps, is_counted)
        elif step is statistic:
            yield _Spread(x, dims, "length", eps)


def length_of(node: Any) -> tuple[Any, Any]:
    """The input and the axes of `x.norm(...)`, or two Nones."""
    given = (
        arguments(node, "input", p=2, dim=None, keepdim=False, ord=2, dtype=None, out=None)
        if name_of(node) == "norm"
        else None
    )
    is_euclidean = (
        given
        and given["dtype"] is given["out"] is None
        and given["p"] in (2, "fro")
        and given["ord"] in (2, None)
        and given["keepdim"] is True
    )
    dims = dims_of(given) if is_euclidean else None
    # Over two axes, `linalg.norm` is a matrix norm.
    is_vector_norm = dims and (len(dims) == 1 or getattr(node.target, "__name__", "") != "linalg_norm")
    return (given["input"], dims) if given and is_vector_norm else (None, None)


def _clamped_length(node: Any) -> Iterator[_Spread]:
    clamp = arguments(node, "input", "min") if name_of(node) in ("clamp", "clamp_min") else None
    x, dims = length_of(_uncast(clamp["input"])) if clamp else (None, None)
    if clamp and x is not None and dims is not None and len(dims) == 1 and (eps := real(clamp["min"])):
        yield _Spread(x, dims, "clamped_length", eps)


def _quotients(node: Node) -> Iterator[tuple[Any, Any, _Spread]]:
    """The ways to read it as a weight, or None, times some values, over a spread."""
    spreads = []
    for numerator, factor in either_way(node, "mul"):
        for inverse, weight in [(factor, None), *either_way(factor, "mul")]:
            if radicand := root_of(_uncast(inverse), True):
                spreads += [(weight, numerator, spread) for spread in _under_root(radicand)]
    numerator, denominator = binary(node, "div")
    if radicand := root_of(_uncast(denominator), False):
        spreads += [(None, numerator, spread) for spread in _under_root(radicand)]
    spreads += [(None, numerator, spread) for spread in _clamped_length(_uncast(denominator))]
    for weight, numerator, spread in spreads:
        yield weight, numerator, spread
        if weight is None:
            yield from ((weight, values, spread) for weight, values in either_way(numerator, "mul"))


def _filter_response(planes: Any, weight: Any, bias: Any, eps: float) -> Pooling:
    return filter_response(planes, 1.0 if weight is None else weight, 0.0 if bias is None else bias, eps)  # type: ignore[arg-type]


def _readings(x: Node, y: Node, spread: _Spread) -> list[Match]:
    """Some sets of axes fit several norms. The one that can take in the following weight comes first."""
    rank, found = example(x).dim(), [along_axes(x, y, spread.dims, spread.divisor, spread.eps)]
    if rank > 2 and not spread.has_given_shape:
        if spread.divisor == "std" and spread.dims == tuple(range(1, rank)):
            options = Channelwise(True, eps=spread.eps, groups=1)
            found = [on_planes(x, y, axis, CHANNELWISE, options) for axis in (1, rank - 1)] + found
        elif spread.divisor == "rms" and rank > 3 and spread.dims == tuple(range(2, rank)):
            found = [on_planes(x, y, 1, RULE, Channelwise(True, eps=spread.eps), rule=_filter_response), *found]
    matches = [dataclasses.replace(match, has_given_shape=spread.has_given_shape) for match in found if match]
    return sorted(matches, key=lambda match: not _takes_a_weight(match))


def _takes_a_weight(norm: Match) -> bool:
    return any("weight" in larger.operands for larger in (*affine.product(norm), *affine.between_permutations(norm)))


def match(node: Node) -> Iterator[Match]:
    if name_of(node) not in ("mul", "div") or not is_tensor(node):
        return
    for weight, values, spread in _quotients(node):
        x = _before_centring(values, spread.dims) if spread.divisor == "std" else values
        if not _is_same(x, spread.of):
            continue
        x = x if x is spread.of else before_widening(x)[0]
        steps = [step for step in steps_from({x, weight}, node) if step is not node]
        for found in _readings(x, node, spread):
            if weight is None or is_per_feature(weight, found):
                yield found.skipping(*steps).taking([], {} if weight is None else {"weight": weight})
