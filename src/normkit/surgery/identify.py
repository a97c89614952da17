"""Proving that a graph written by hand computes a norm, and finding out which.

The graph may hold only arithmetic, sums, casts and reshapes. Such a function has no threshold or branch behind which
it could hide, so if it equals a candidate formula on random data over many scales, it equals it everywhere. In half
precision the candidate must also round at the same places.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit import functional
from normkit.errors import ArgumentError
from normkit.internals import is_any_autocast_enabled, unwatched, version_of
from normkit.ops.backend import backend
from normkit.ops.engine import run
from normkit.spec.families import ROWWISE
from normkit.spec.operands import KERNEL_DTYPES
from normkit.spec.options import Rowwise
from normkit.surgery.graph import Graph, Step, Symbol, Value, leaves, map_leaves
from normkit.surgery.sites import Site, spared
from normkit.surgery.tracer import TensorKind, Tracer

_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "floordiv", "pow", "neg", "square", "sqrt", "rsqrt", "reciprocal"}
_SUMS = {"mean", "sum", "var", "std", "var_mean", "std_mean", "norm", "vector_norm", "linalg_vector_norm"}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous"}
_SHAPES = {"view", "view_as", "reshape", "reshape_as", "expand_as", "unsqueeze", "flatten", "unflatten", "size", "dim"}
_ALLOWED = _ARITHMETIC | {f"i{name}" for name in _ARITHMETIC} | _SUMS | _CASTS | _SHAPES | {"permute", "transpose"}


class Formula(NamedTuple):
    """A norm over the trailing axes ("layer", "rms") or the channels ("channel"), or a frozen Batch Norm ("batch")."""

    method: str
    eps: float
    dims: int = 1
    unit_offset: bool = False
    round_to: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    order: tuple[int, ...] | None = None  # of the output's dimensions, if it is not contiguous

    def normalize(self, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, **fusion: Any) -> Any:
        if not x.is_cpu and is_any_autocast_enabled():
            raise ArgumentError("autocast changes what the original's operators compute")
        if self.method != "rms" or x.dtype is not torch.float32:  # a formula then saves x centred or widened, if at all
            x = spared(x, weight, bias, residual=fusion.get("residual"))
        if self.method in ("batch", "channel"):
            weight, bias, mean, variance = (None if t is None else t.view(-1) for t in (weight, bias, mean, variance))
            if self.method == "channel":
                return functional.channel_norm(x, weight, bias, self.eps)
            return functional.batch_norm(x, mean, variance, weight, bias, eps=self.eps, **fusion)
        divisor: Any = "std" if self.method == "layer" else "rms"
        dtypes = {"round_to": self.round_to, "out_dtype": self.out_dtype}
        options = Rowwise(tuple(x.shape[-self.dims :]), self.eps, divisor, unit_offset=self.unit_offset, **dtypes)  # type: ignore[arg-type]
        operands = {"x": x, "weight": weight, "bias": bias}
        if self.order is None:
            results = run(ROWWISE, options, operands | fusion)
            return (results["y"], results["h"]) if fusion else results["y"]
        if fusion:
            raise ArgumentError("the sum would not have the original's layout")
        y = run(ROWWISE, options, operands | {"x": x.permute(self.order)})["y"]
        return y.permute([self.order.index(dim) for dim in range(x.dim())])


def _is_plain_arithmetic(step: Step, graph: Graph) -> bool:
    if step.name == "getattr":
        return step.args[1] in ("shape", "dtype", "device", "ndim")
    if step.name == "getitem":  # a slice of the data would depend on its sizes
        source = graph.producer(step.args[0])
        is_of_sizes = source is not None and source.name in ("getattr", "size")
        index = step.args[1] if type(step.args[1]) is tuple else (step.args[1],)
        return is_of_sizes or all(type(part) is not slice or leaves(part) == [None] * 3 for part in index)
    return step.name.removesuffix("_") in _ALLOWED or getattr(step.target, "__name__", "") == "_unpack"


def _with_tensors_as_parameters(graph: Graph, codes: list[str]) -> Callable[..., Any]:
    def renamed(leaf: Any) -> Any:
        return Symbol(graph, f"t{codes.index(leaf.code_)}") if type(leaf) is Value and leaf.code_ in codes else leaf

    pure = Graph()
    pure.steps = [
        Step(step.target, map_leaves(renamed, step.args), map_leaves(renamed, step.kwargs), step.result)
        for step in graph.steps
    ]
    pure.output = graph.output
    return pure.compile([graph.inputs[0].code_, *[f"t{index}" for index in range(len(codes))]])


def mark_formula(trace: Tracer) -> None:
    """If the whole graph is one norm of the first argument, replace it with a site."""
    graph, kind = trace.graph, trace.signature.kinds[0]
    names = {step.name for step in graph.steps}
    is_candidate = names & (_SUMS | {"rsqrt", "sqrt"}) and all(
        _is_plain_arithmetic(step, graph) for step in graph.steps
    )
    if not is_candidate or type(graph.output) is not Value or not isinstance(kind, TensorKind):
        return
    codes = [code for code in trace.tensors if any(code in step.operands() for step in graph.steps)]
    if len(codes) > 4 or kind.dtype not in KERNEL_DTYPES:
        return
    metadata = tuple(
        (trace.require(f"{c}.shape", trace.tensors[c].shape), trace.require(f"{c}.dtype", trace.tensors[c].dtype))
        for c in codes
    )
    numbers = {leaf for step in graph.steps for leaf in leaves((step.args, step.kwargs)) if type(leaf) is float}
    original = _with_tensors_as_parameters(graph, codes)
    # Layers of one class have the same code and constants, and share one proof.
    code, constants = original.__code__, [value for name, value in original.__globals__.items() if name[0] == "c"]
    identity = code.co_code, code.co_names, code.co_consts, repr(constants)
    if (identity, kind, metadata) not in _proofs:
        _proofs[identity, kind, metadata] = _prove(original, kind, metadata, sorted(numbers))
    if (proof := _proofs[identity, kind, metadata]) is None:
        return

    formula, roles = proof
    operands = [None if index is None else Value(graph, codes[index]) for index in roles]
    theirs = functools.partial(_call_by_role, original, [roles.index(index) for index in range(len(codes))])
    site = Site(formula.method, theirs, formula.normalize, ["weight", "bias", "running_mean", "running_var"])
    site.formula = formula
    graph.steps = [Step(site, (graph.inputs[0], *operands), {}, graph.output)]


def _call_by_role(original: Callable[..., Any], positions: list[int], x: Any, *operands: Any) -> Any:
    return original(x, *[operands[position] for position in positions])


Roles = tuple[int | None, ...]  # which of the tensors is the weight, the bias, the mean and the variance

_proofs: dict[Any, tuple[Formula, Roles] | None] = {}


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """A proof can be due in the middle of the user's forward pass, under whatever modes that has set."""
    with (
        unwatched(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        backend("reference"),
    ):
        yield


def _prove(original: Any, kind: TensorKind, metadata: Any, numbers: list[float]) -> tuple[Formula, Roles] | None:
    candidates = [number for number in numbers if 0 <= number < 0.5]
    with _undisturbed():
        for eps, is_rowwise in itertools.product(candidates, (True, False)):
            samples = _observe(original, kind, metadata, eps, is_rowwise)
            for formula, roles in _hypotheses(kind, metadata, eps, is_rowwise, samples[0][2].dtype) if samples else ():
                if all(_agrees(formula, roles, *sample) for sample in samples):
                    return formula, roles
    return None


def _observe(original: Any, kind: TensorKind, metadata: Any, eps: float, is_rowwise: bool) -> list[Any]:
    """The input, tensors and output of some calls. Nothing if the original cannot run on data of that form."""
    generator, samples = torch.Generator("cpu").manual_seed(0), []
    for scale, width in (
        (1.0, 96),
        (math.sqrt(eps) or 1e-3, 61),
        (30.0, 96),
        (1e4 if kind.dtype.itemsize > 2 else 1e3, 61),
    ):
        normalized = tuple(metadata[0][0]) if metadata else (width,)
        others = (2, 3, 5, 2, 3, 2, 2)
        if is_rowwise:
            shape = (*others[: max(0, kind.ndim - len(normalized))], *normalized)
        else:
            shape = (2, math.prod(normalized), *others[1 : kind.ndim - 1])
        try:
            x = torch.empty_permuted(shape, kind.order or tuple(range(kind.ndim)), dtype=kind.dtype, device="cpu")
            x.copy_((torch.randn(shape, generator=generator, device="cpu") + 0.5) * scale)
            spread = min(1.0, scale**2) if len(metadata) == 4 else 1.0  # small running variances bring out eps
            tensors = [
                ((torch.rand(size, generator=generator, device="cpu") + 0.5) * spread).to(dtype)
                for size, dtype in metadata
            ]
            versions = [version_of(tensor) for tensor in (x, *tensors)]
            y = original(x, *tensors)
        except Exception:  # a shape that this graph is not meant for
            return []
        if not isinstance(y, Tensor) or versions != [version_of(tensor) for tensor in (x, *tensors)]:
            return []
        samples.append((x, tensors, y))
    return samples


def _hypotheses(
    kind: TensorKind, metadata: Any, eps: float, is_rowwise: bool, out: Any
) -> Iterator[tuple[Formula, Roles]]:
    count, shape = len(metadata), metadata[0][0] if metadata else (2,)
    if count == 3 or (is_rowwise and (count == 4 or shape[-1:] == (1,))):  # (C, 1, 1) is a weight for each channel
        return
    halves = [dtype for dtype in (kind.dtype, *[dtype for _, dtype in metadata]) if dtype.itemsize == 2]
    keeps_rows = kind.order is not None and kind.order[-len(shape) :] == tuple(range(kind.ndim))[-len(shape) :]
    variants: Any = (
        ("rms", "layer"),
        (False, True),
        dict.fromkeys([None, *halves]),
        (None, kind.order)[: 1 + keeps_rows],
    )
    for arrangement in itertools.permutations(range(count)):
        roles = (*arrangement, *[None] * (4 - count))
        if not is_rowwise:
            yield Formula("batch" if count == 4 else "channel", eps), roles
            continue
        for method, offset, rounding, order in itertools.product(*variants):
            yield Formula(method, eps, len(shape), offset, rounding, out, order), roles


def _agrees(formula: Formula, roles: Roles, x: Tensor, tensors: list[Tensor], expected: Tensor) -> bool:
    try:
        y = formula.normalize(x, *[None if index is None else tensors[index] for index in roles])
    except ArgumentError:
        return False
    if formula.method in ("layer", "rms") and formula.order is None:
        y = y.contiguous()  # as the kernels return it
    if (y.shape, y.dtype, y.stride()) != (
        expected.shape,
        expected.dtype,
        expected.stride(),
    ) or y.dtype not in KERNEL_DTYPES:
        return False
    error, size = (y.double() - expected.double()).abs(), expected.double().abs().max()
    coarsest = max(torch.finfo(dtype).eps for dtype in (y.dtype, formula.round_to or y.dtype))
    # A value on the edge between two half-precision numbers may fall either way.
    return bool((error <= 3e-6 * size).double().mean() > 0.98 and error.max() <= max(3e-6, 2 * coarsest) * size)
