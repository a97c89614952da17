"""Proving that part of a graph written by hand computes a norm, and finding out which.

That part may hold only smooth arithmetic, sums, casts and reshapes. Such a function has no threshold or branch behind
which it could hide, so if it equals a candidate formula on random data over many scales, it equals it everywhere. In
half precision the candidate must also round at the same places.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from normkit.errors import ArgumentError
from normkit.internals import is_any_autocast_enabled
from normkit.ops.select import backend
from normkit.spec.operands import KERNEL_DTYPES
from normkit.surgery.formulas import Formula
from normkit.surgery.recording import Probe, Trace, name_of, random_like, undisturbed

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "true_divide", "truediv", "rdiv", "rtruediv", "addcmul", "neg"}
_ARITHMETIC |= {"pow", "square", "sqrt", "rsqrt", "reciprocal", "silu", "sigmoid"}
_SUMS = {"mean", "sum", "var", "std", "var_mean", "std_mean", "norm", "linalg_norm", "linalg_vector_norm", "normalize"}
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous"}
_VIEWS = {"view", "view_as", "reshape", "reshape_as", "expand", "expand_as", "unsqueeze", "squeeze", "flatten"}
_VIEWS |= {"unflatten", "permute", "transpose", "movedim", "getitem", "part"}
_CLAMPS = {"clamp", "clamp_min", "clip"}
_SMOOTH = _ARITHMETIC | _SUMS | CASTS | _VIEWS
_AFTERWARDS = _ARITHMETIC | CASTS | _VIEWS | {"relu", "relu6", "hardtanh", "leaky_relu", "gelu", "hardswish", "mish"}
_AFTERWARDS |= {"elu", "tanh", "max", "maximum", "child"}
HINTS = _SUMS | {"sqrt", "rsqrt", "vector_norm"}  # code without any of these names is not worth recording
_MOST_CANDIDATES, _MOST_PROOFS = 6, 1024


class Proof(NamedTuple):
    """`node` equals the formula of these placeholders: x, the gate, and the tensors of `formulas.ROLES`."""

    node: fx.Node
    formula: Formula
    operands: tuple[fx.Node | None, ...]


def _plain_name(node: fx.Node) -> str:
    return name_of(node).removesuffix("_")


def _leaves(node: fx.Node) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return found


def _ancestry(node: fx.Node) -> list[fx.Node]:
    """The node and all that it is computed from, in order."""
    found = {node}
    for earlier in reversed(node.graph.nodes):
        if earlier in found:
            found.update(earlier.all_input_nodes)
    return [earlier for earlier in node.graph.nodes if earlier in found]


def _slices_data(node: fx.Node) -> bool:
    """Such a slice would depend on the sizes."""
    return name_of(node) == "getitem" and any(type(leaf) not in (type(None), type(...)) for leaf in _leaves(node)[1:])


def _is_floor_of_length(node: fx.Node) -> bool:
    source: Any = node.args[0]
    has_one_bound = sum(leaf is not None for leaf in _leaves(node)) == 2 and node.kwargs.get("max") is None
    return has_one_bound and node.args[1:2] != (None,) and "norm" in name_of(source)


def _is_smooth(node: fx.Node) -> bool:
    if _plain_name(node) in _CLAMPS:
        return _is_floor_of_length(node)
    is_rounded = node.kwargs.get("rounding_mode") is not None
    return node.op == "placeholder" or (_plain_name(node) in _SMOOTH and not _slices_data(node) and not is_rounded)


def _changes_shared_memory(node: fx.Node) -> bool:
    """Whether it works in place on memory that the caller or another step can see."""
    if not name_of(node).endswith("_"):
        return False
    target: Any = node.args[0]
    while len(target.users) == 1 and name_of(target) in CASTS | _VIEWS:
        target = target.args[0]
    return len(target.users) > 1 or target.op == "placeholder" or node.kwargs.get("out") is not None


def find_formula(trace: Trace) -> Proof | None:
    """The last step that is a norm of the first input, where all later steps treat each value alone."""
    nodes, x = [node for node in trace.graph.nodes if node.op.startswith("call")], next(iter(trace.inputs))
    if any(map(_changes_shared_memory, nodes)) or trace.values[trace.result].shape != trace.values[x].shape:
        return None
    key = str(trace.graph), *trace.inputs.values(), trace.reads_sizes, is_any_autocast_enabled()
    key += tuple((trace.values[node].shape, trace.values[node].dtype) for node in trace.tensors if node in trace.values)
    if key not in _proofs:
        if len(_proofs) >= _MOST_PROOFS:
            _proofs.clear()
        with undisturbed(), torch.no_grad(), backend("reference"):
            try:
                proof = _search(trace, nodes, x)
            except (RuntimeError, IndexError, TypeError):  # a step cannot be repeated on other data
                proof = None
        _proofs[key] = proof and (proof.node.name, proof.formula, [node and node.name for node in proof.operands])
    if _proofs[key] is None:
        return None
    by_name, (name, formula, names) = {node.name: node for node in trace.graph.nodes}, _proofs[key]
    operands = tuple(by_name.get(name) for name in names)
    saved = tuple(node is not None and trace.saves(node) for node in operands[:2])
    return Proof(by_name[name], formula._replace(saved=saved), operands)


_proofs: dict[Any, Any] = {}  # layers of one class share theirs. It holds names and numbers, and nothing of a model


def _search(trace: Trace, nodes: list[fx.Node], x: fx.Node) -> Proof | None:
    full = [node for node in nodes if getattr(trace.values[node], "shape", None) == trace.values[x].shape]
    for node in full[::-1][:_MOST_CANDIDATES]:
        core = _ancestry(node)
        rest = [other for other in nodes if other not in core]
        is_separate = all(user in core for part in core[:-1] if part.op != "placeholder" for user in part.users)
        if x in core and is_separate and all(map(_is_smooth, core)):
            if not all(_plain_name(other) in _AFTERWARDS and not _slices_data(other) for other in rest):
                return None
            if (proof := _prove(trace, core)) is not None:
                return proof
    return None


def _replay(core: list[fx.Node], given: dict[fx.Node, Tensor]) -> Tensor:
    values: dict[fx.Node, Any] = dict(given)
    for node in core:
        if node.op != "placeholder":
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
            values[node] = function(*args, **kwargs)
    return values[core[-1]]


def _sample(trace: Trace, core: list[fx.Node], shape: tuple[int, ...], scale: float) -> tuple[Any, Tensor]:
    """Values for the placeholders, and the result."""
    generator, (x, *_) = torch.Generator().manual_seed(len(shape) + sum(shape)), trace.inputs
    given = {
        node: probe._replace(shape=shape).filled(generator, scale if node is x else 1.0)
        for node, probe in trace.inputs.items()
    }
    tensors = [node for node in core if node in trace.tensors]
    spread = min(1.0, scale**2) if len(tensors) == 4 else 1.0  # small running variances bring out eps
    given |= {node: random_like(trace.values[node], generator, given[x].device) * spread for node in tensors}
    return given, _replay(core, given)


def _other_shape(trace: Trace, core: list[fx.Node], shape: tuple[int, ...]) -> tuple[int, ...]:
    """With each size doubled that the graph allows, so that no constant can pass for a count."""
    for dim in range(len(shape)) if not trace.reads_sizes else ():
        larger = (*shape[:dim], 2 * shape[dim], *shape[dim + 1 :])
        try:
            shape = larger if _sample(trace, core, larger, 1.0)[1].shape == larger else shape
        except RuntimeError:  # a tensor of the module fixes this size
            continue
    return shape


def _prove(trace: Trace, core: list[fx.Node]) -> Proof | None:
    (x, probe), *others = [item for item in trace.inputs.items() if item[0] in core]
    tensors = [node for node in core if node in trace.tensors]
    if len(others) > 1 or len(tensors) not in (0, 1, 2, 4) or any(other.shape != probe.shape for _, other in others):
        return None
    if not all(trace.values[node].is_floating_point() for node in tensors):
        return None
    first = _sample(trace, core, probe.shape, 1.0)
    for formula in _hypotheses(trace, core, probe, tensors, bool(others)):
        for roles in itertools.permutations(tensors):
            operands = x, others[0][0] if others else None, *roles, *[None] * (4 - len(roles))
            if not _agrees(formula, operands, *first):
                continue
            shape, small = _other_shape(trace, core, probe.shape), math.sqrt(formula.eps) or 1e-3
            scales = small, small**2, 30.0, 1e4 if probe.dtype.itemsize > 2 else 1e3
            shapes = probe.shape, probe.shape, shape, shape
            if all(_agrees(formula, operands, *_sample(trace, core, *s)) for s in zip(shapes, scales, strict=True)):
                return Proof(core[-1], formula, operands)
    return None


def _hypotheses(
    trace: Trace, core: list[fx.Node], probe: Probe, tensors: list[fx.Node], is_gated: bool
) -> Iterator[Formula]:
    """The formulas that the graph's operations, constants and sizes leave possible."""
    names, y = {_plain_name(node) for node in core}, trace.values[core[-1]]
    numbers = {leaf for node in core for leaf in _leaves(node) if type(leaf) in (int, float)}
    has_floor, sums = bool(names & {*_CLAMPS, "normalize"}), [node for node in core if name_of(node) in _SUMS]
    if not all(getattr(trace.values[node], "dtype", y.dtype).is_floating_point for node in core):
        return
    for eps in sorted(number for number in numbers if 0 < number < 0.5) or [0.0]:
        if len(tensors) == 4:
            yield from [Formula("batch", eps, 1, out_dtype=y.dtype)] * (not sums and not is_gated)
            continue
        if len(tensors) == 2 and len(probe.shape) > 2 and sums and not (is_gated or has_floor):
            kind = "global-response" if len(sums) > 1 else "filter-response"
            yield from (Formula(kind, eps, axis, out_dtype=y.dtype) for axis in (1, len(probe.shape) - 1))
        halves = {getattr(trace.values[node], "dtype", None) for node in core} & {torch.float16, torch.bfloat16}
        choices: dict[str, Iterable[Any]] = {
            "kind": ["clamped_length"] if has_floor else ["std"] if names & {"sub", "rsub"} else ["rms", "length"],
            "factor": [1.0, *[float(n) for n in numbers if n > 0.5 and n != 1 and tensors and type(n) is float]],
            "unit_offset": [False, True] if 1 in numbers and tensors else [False],
            "round_to": [None, *halves] if tensors or is_gated else [None],
            "gate_act": [*names & {"silu", "sigmoid"}, "silu", "identity"] if is_gated else [None],
            "gate_first": [False, True] if is_gated else [False],
            "order": [None if y.is_contiguous() else probe.order],
        }
        for axis, dims, groups in _rows(trace, probe.shape, sums[0]) if sums else ():
            place = {"groups": groups, "is_last_axis": axis + dims == len(probe.shape), "out_dtype": y.dtype}
            for values in itertools.product(*choices.values()):
                yield Formula(eps=eps, axis=axis, dims=dims, **place, **dict(zip(choices, values, strict=True)))


def _rows(trace: Trace, shape: tuple[int, ...], first_sum: fx.Node) -> Iterator[tuple[int, int, int]]:
    """The first axis, the number of axes and the groups of each kind of row that has as many values as the sum."""
    result, rank = trace.values[first_sum], len(shape)
    if name_of(first_sum) == "normalize":
        count = result.size(first_sum.kwargs["dim"]) if type(first_sum.kwargs["dim"]) is int else 0
    else:
        count = math.prod(shape) // (result[0] if isinstance(result, tuple) else result).numel()
    for axis in reversed(range(rank)):
        if shape[axis] == count:
            yield axis, 1, 1
        if axis < rank - 1 and math.prod(shape[axis:]) == count:
            yield axis, rank - axis, 1
    if 1 < count < shape[-1] and shape[-1] % count == 0:
        yield rank - 1, 1, shape[-1] // count


def _agrees(formula: Formula, operands: tuple[Any, ...], given: dict[Any, Tensor], expected: Tensor) -> bool:
    try:
        y = formula.normalize(None, *map(given.get, operands))  # type: ignore[arg-type]
    except ArgumentError:
        return False
    if formula.method in ("layer", "rms", "l2", "channel") and formula.order is None:
        y = y.contiguous()  # as the kernels return it
    if (y.shape, y.dtype) != (expected.shape, expected.dtype) or y.dtype not in KERNEL_DTYPES:
        return False
    if any(
        size > 1 and ours != theirs for size, ours, theirs in zip(y.shape, y.stride(), expected.stride(), strict=True)
    ):
        return False
    error, size = (y.cpu().double() - expected.cpu().double()).abs(), expected.cpu().double().abs().max()
    coarsest = max(torch.finfo(dtype).eps for dtype in (y.dtype, formula.round_to or y.dtype))
    # A value on the edge between two half-precision numbers may fall either way.
    return bool((error <= 3e-6 * size).double().mean() > 0.98 and error.max() <= max(3e-6, 2 * coarsest) * size)


class Moment(NamedTuple):
    """`node` is a variance or a mean square. It begins to be computed at `start`."""

    node: fx.Node
    start: fx.Node
    arguments: tuple[Any, ...]  # of `formulas.second_moment`, after the norm


def _through_casts(node: Any) -> Any:
    while name_of(node) in CASTS | _VIEWS and not _slices_data(node):
        node = node.args[0]
    return node


def _as_moment(trace: Trace, node: fx.Node) -> Moment | None:
    start: Any = node if name_of(node) == "var" else node.args[0]
    is_square = name_of(start) == "square" or (name_of(start) == "pow" and start.args[1:] == (2,))
    if name_of(node) not in ("var", "mean") or not (start is node or is_square) or len(node.args) > 2:
        return None
    source = start.args[0]
    options: dict[str, Any] = dict(node.kwargs)
    dims: Any = node.args[1] if len(node.args) > 1 else options.pop("dim", None)
    is_of_input = _through_casts(source) is next(iter(trace.inputs)) and trace.values[source].dtype is torch.float32
    if not is_of_input or type(dims) is bool or dims is None or options.keys() - {"keepdim", "unbiased", "correction"}:
        return None
    rank = trace.values[source].dim()
    dims = tuple(sorted(dim % rank for dim in ((dims,) if type(dims) is int else dims)))
    correction = options.get("correction", int(options.get("unbiased", True))) if start is node else None
    arguments = source, dims, options.get("keepdim", False), correction
    return Moment(node, start, arguments) if 0 < len(dims) < rank else None


def _goes_under_a_root(node: fx.Node) -> bool:
    """As √(node + eps)."""
    if name_of(node) == "add" and any(_plain_name(user) in ("sqrt", "rsqrt") for user in node.users):
        return True
    return any(_goes_under_a_root(user) for user in node.users if name_of(user) in CASTS | _VIEWS | {"add"})


def find_moments(trace: Trace) -> list[Moment]:
    """For a norm that no formula fits, such as EvoNorm: its statistics, if all are second moments of the input."""
    nodes, x = [node for node in trace.graph.nodes if node.op.startswith("call")], next(iter(trace.inputs))
    changes_input = any(name_of(node).endswith("_") and _through_casts(node.args[0]) is x for node in nodes)
    if changes_input or trace.values[trace.result].shape != trace.values[x].shape or any(map(_slices_data, nodes)):
        return []
    if not {_plain_name(node) for node in nodes} <= _AFTERWARDS | {"var", "mean", "detach", "copy"}:
        return []
    found = [_as_moment(trace, node) for node in nodes if name_of(node) in _SUMS]
    moments = [moment for moment in found if moment is not None and _goes_under_a_root(moment.node)]
    return moments if len(moments) == len(found) else []
