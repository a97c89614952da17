"""Layer, RMS and L2 norms that are spelled out in arithmetic, over the last axes or the channels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from normkit.compile.match import Match, along_axes
from normkit.compile.nodes import (
    arguments,
    before_widening,
    binary,
    cast_source,
    either_way,
    example,
    is_tensor,
    name_of,
    number,
    unary,
)
from normkit.compile.patterns.affine import is_per_feature
from normkit.spec.options import Divisor


class _Spread(NamedTuple):
    """What a tensor is divided by."""

    of: Node
    dims: tuple[int, ...]
    divisor: Divisor
    eps: float = 0.0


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
    found = [(rest, number(eps)) for rest, eps in either_way(node, "add") if number(eps) is not None]
    return found[0] if found else (node, 0.0)


def steps_from(sources: set[Any], node: Node) -> list[Node]:
    """The nodes by which these tensors become its result."""
    steps, pending = set(), [node]
    while pending:
        step = pending.pop()
        if step not in sources and step not in steps and not isinstance(example(step), (int, float)):
            steps.add(step)
            pending += [source for source in _data_of(step) if isinstance(source, Node) and number(source) is None]
    return list(steps)


def _data_of(node: Node) -> Any:
    return node.args[:2] if name_of(node) in ("add", "sub", "mul", "div") else node.args[:1]


def _uncast(node: Any) -> Any:
    return _uncast(cast_source(node)) if cast_source(node) else node


def _is_same(first: Any, second: Any) -> bool:
    return first is not None and before_widening(first)[0] is before_widening(second)[0]


def _dims(given: dict[str, Any] | None) -> tuple[int, ...] | None:
    """Of a reduction that keeps its axes."""
    if given is None or given["keepdim"] is not True or not is_tensor(given["input"]):
        return None
    dims, rank = (
        given["dim"] if isinstance(given["dim"], (tuple, list)) else [given["dim"]],
        example(given["input"]).dim(),
    )
    return tuple(sorted(dim % rank for dim in dims)) if rank and dims and all(type(d) is int for d in dims) else None


def _reduction(node: Any, name: str) -> tuple[Any, Any]:
    """Its input and its axes, or two Nones."""
    given = arguments(node, "input", "dim", keepdim=False) if name_of(node) == name else None
    return (given["input"], _dims(given)) if given and _dims(given) else (None, None)


def _biased_variance(node: Any, name: str = "var") -> tuple[Any, Any]:
    """Likewise."""
    source, index = binary(node, "getitem")
    if name == "var" and index == 0:
        return _biased_variance(source, "var_mean")
    given = (
        arguments(node, "input", "dim", unbiased=True, keepdim=False, correction=1) if name_of(node) == name else None
    )
    is_biased = given is not None and (given["unbiased"] is False or given["correction"] == 0)
    return (given["input"], _dims(given)) if given and is_biased and _dims(given) else (None, None)


def _before_centring(node: Any, dims: tuple[int, ...]) -> Any:
    """x, if it is x minus its mean over these axes."""
    x, mean = binary(before_widening(node)[0], "sub")
    pair, index = binary(mean, "getitem")
    averaged, over = _biased_variance(pair, "var_mean") if index == 1 else _reduction(mean, "mean")
    return x if over == dims and _is_same(x, averaged) else None


def _square_of(node: Any) -> Any:
    (base, exponent), (first, second) = binary(node, "pow"), binary(node, "mul")
    return unary(node, "square") or (base if number(exponent) == 2 else first if _is_same(first, second) else None)


def _under_root(node: Any) -> Iterator[_Spread]:
    statistic, eps = without_eps(_uncast(node))
    statistic = _uncast(statistic)
    x, dims = _biased_variance(statistic)
    if x is not None:
        yield _Spread(x, dims, "std", eps)
    for name in ("mean", "sum"):
        squares, dims = _reduction(statistic, name)
        if (x := _square_of(squares)) is not None:
            if name == "mean" and (uncentred := _before_centring(x, dims)):
                yield _Spread(uncentred, dims, "std", eps)
            yield _Spread(x, dims, "rms" if name == "mean" else "length", eps)


def _length(node: Any) -> Iterator[_Spread]:
    """`x.norm(...)`, which may be clamped from below."""
    clamp = arguments(node, "input", "min") if name_of(node) in ("clamp", "clamp_min") else None
    norm, eps = (node, 0.0) if clamp is None else (clamp["input"], number(clamp["min"]))
    given = arguments(norm, "input", p=2, dim=None, keepdim=False, ord=2) if name_of(norm) == "norm" else None
    dims = _dims(given)
    if given and dims and len(dims) == 1 and given["p"] in (2, "fro") and given["ord"] in (2, None) and eps:
        yield _Spread(given["input"], dims, "clamped_length", eps)


def _quotients(node: Node) -> Iterator[tuple[Any, _Spread]]:
    """The ways to read it as a numerator over a spread."""
    for numerator, inverse in either_way(node, "mul"):
        if radicand := root_of(_uncast(inverse), True):
            yield from ((numerator, spread) for spread in _under_root(radicand))
    numerator, denominator = binary(node, "div")
    if radicand := root_of(_uncast(denominator), False):
        yield from ((numerator, spread) for spread in _under_root(radicand))
    yield from ((numerator, spread) for spread in _length(denominator))


def match(node: Node) -> Iterator[Match]:
    if name_of(node) not in ("mul", "div") or not is_tensor(node):
        return
    for numerator, spread in _quotients(node):
        for values, weight in [(numerator, None), *either_way(numerator, "mul")]:
            x = _before_centring(values, spread.dims) if spread.divisor == "std" else values
            if not _is_same(x, spread.of):
                continue
            x = x if x is spread.of else before_widening(x)[0]
            found = along_axes(x, node, spread.dims, spread.divisor, spread.eps)
            if found is not None and (weight is None or is_per_feature(weight, found)):
                steps = [step for step in steps_from({x, weight}, node) if step is not node]
                yield found.skipping(*steps).taking([], {} if weight is None else {"weight": weight})
