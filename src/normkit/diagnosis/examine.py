"""Running a model forward and backward once, on scratch state, and noting what the rules need."""

import dataclasses
import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normkit.errors import ArgumentError
from normkit.internals import ConvolutionBase
from normkit.ops.running import is_recomputing
from normkit.reference.moments import Moments, widened
from normkit.state import LINEAR_LAYERS, Example, tensors_in, untouched, unwrapped
from normkit.surgery.freeze import tracks_statistics
from normkit.surgery.observe import batch_moments
from normkit.surgery.recognize import Found, find_norms

QUANTILES = (0.05, 0.5, 0.95)
_SAMPLED_VALUES = 4096


@dataclasses.dataclass
class Depth:
    """The output of one call of a norm, convolution, linear layer or embedding."""

    layer: str
    is_norm: bool
    mean: float
    variance: float
    gradient_norm: float | None = None  # None if no gradient reached it
    input_quantiles: tuple[float, ...] | None = None  # only when two runs are compared


@dataclasses.dataclass
class NormVisit:
    """What one norm saw. Shapes and moments are those of its first call."""

    found: Found
    is_model_training: bool
    calls: int = 0
    shape: tuple[int, ...] = ()
    moments: Moments | None = None  # (1, C), of its input
    biased_source: str | None = None  # the layer with a bias whose output only this norm reads
    updated_in_backward: bool = False
    skipped: tuple[int, int] = (0, 0)


@dataclasses.dataclass
class Examination:
    norms: list[NormVisit]
    depths: list[Depth]
    has_real_data: bool
    has_finite_input: bool
    nonfinite_parameter: str | None = None  # the first, looked for only if an activation is not finite
    failure: Exception | None = None  # what the forward pass raised


def _skipped(found: Found) -> tuple[int, int]:
    counts = getattr(found.module, "skipped_updates", None)
    return (0, 0) if counts is None or counts.is_meta else (int(counts[0]), int(counts[1]))


def _size(tensor: Tensor) -> float:
    size = float(torch.linalg.vector_norm(widened(tensor)))
    peak = float(tensor.abs().max()) if size in (0, math.inf) else 0.0  # the squares may have left float32's range
    return float(torch.linalg.vector_norm(widened(tensor) / peak)) * peak if 0 < peak < math.inf else size


class _Recorder:
    def __init__(self, model: nn.Module, with_quantiles: bool) -> None:
        self.visits = {
            found.module: NormVisit(found, model.training, skipped=_skipped(found)) for found in find_norms(model)
        }
        self.depths: list[Depth] = []
        self.with_quantiles = with_quantiles
        self._quantiles: tuple[float, ...] | None = None
        self._biased: dict[int, tuple[str, weakref.ref[Tensor], int]] = {}
        self.bias_nodes: dict[nn.Module, Any] = {}

    def attach(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            if (
                module in self.visits
                or isinstance(module, (nn.Linear, ConvolutionBase, nn.Embedding))
                or _is_weighted_leaf(module)
            ):
                module.register_forward_pre_hook(self._before, with_kwargs=True)
                module.register_forward_hook(functools.partial(self._after, name))

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        x = args[0] if args else next(iter(kwargs.values()), None)
        if is_recomputing() or not isinstance(x, Tensor) or x.is_nested:
            return
        self._quantiles = None
        if self.with_quantiles and x.is_floating_point() and x.numel():
            picks = torch.randint(x.numel(), (_SAMPLED_VALUES,), generator=torch.Generator().manual_seed(0))
            values = x.detach().take(picks.to(x.device)).float().cpu()
            self._quantiles = tuple(values.quantile(torch.tensor(QUANTILES)).tolist())
        visit = self.visits.get(module)
        if visit is None:
            return
        visit.calls += 1
        if visit.calls > 1:
            return
        visit.shape, norm = tuple(x.shape), visit.found.norm
        if norm is None or norm.tail is None:  # then x may not be what it normalizes
            return
        if norm.running_mean is not None and x.shape[1:2] == norm.running_mean.shape and x.numel():
            visit.moments = batch_moments(x, kwargs.get("mask"), per_instance=False)
        name, tensor, version = self._biased.get(id(x), (None, lambda: None, 0))
        if tensor() is x and version == x._version:
            visit.biased_source, self.bias_nodes[module] = name, x.grad_fn

    def _after(self, name: str, module: Any, args: Any, output: Any) -> None:
        y = output[0] if isinstance(output, tuple) and output else output
        if is_recomputing() or not isinstance(y, Tensor) or not y.is_floating_point() or y.is_nested or not y.numel():
            return
        mean = float(widened(y.detach()).mean())
        typical = _size(y.detach()) / math.sqrt(y.numel())
        variance = max(0.0, (typical - mean) * (typical + mean)) if math.isfinite(mean) else math.nan
        depth = Depth(name, module in self.visits, mean, variance, input_quantiles=self._quantiles)
        self.depths.append(depth)
        if y.requires_grad:
            y.register_hook(
                lambda gradient: setattr(depth, "gradient_norm", None if gradient is None else _size(gradient))
            )
        is_channels_first = y.dim() == 2 + (len(module.kernel_size) if isinstance(module, ConvolutionBase) else 0)
        if isinstance(module, LINEAR_LAYERS) and is_channels_first and module.bias is not None:
            self._biased[id(y)] = name, weakref.ref(y), y._version


def _is_weighted_leaf(module: nn.Module) -> bool:
    return not module._modules and isinstance(module._parameters.get("weight"), Tensor)


def _readers(roots: list[Tensor]) -> Counter[Any]:
    """For each node of the autograd graph, how many others read its result."""
    counts: Counter[Any] = Counter(root.grad_fn for root in roots)
    pending = [node for node in counts if node is not None]
    while pending:
        for node, _ in pending.pop().next_functions:
            counts[node] += 1
            if node is not None and counts[node] == 1:
                pending.append(node)
    return counts


def _backward_roots(output: Any, loss: Callable[[Any], Tensor] | None) -> tuple[list[Tensor], list[Tensor]]:
    """Without a loss, a random direction of the output stands in. A plain sum would vanish through a final norm."""
    result = output if loss is None else loss(output)
    if loss is not None and not tensors_in(result):
        raise ArgumentError(f"loss must return a tensor, got {type(result).__name__}")
    found = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    roots = [tensor for tensor in found if tensor.dim() == 0] or found[:1]
    generator = torch.Generator().manual_seed(0)
    directions = [torch.randn(root.shape, generator=generator) / root.numel() ** 0.5 for root in roots]
    return roots, [(d if d.dim() else torch.ones(())).to(root) for d, root in zip(directions, roots, strict=True)]


def _lend_parameters(model: nn.Module, state: dict[str, Tensor]) -> None:
    """New leaves take the gradients, so the real parameters and their hooks see nothing of this run."""
    leaves: dict[int, Any] = {}
    for prefix, module in model.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and id(tensor) not in leaves:
                given = state.get(f"{prefix}.{name}".lstrip("."))
                values = tensor.detach() if given is None else given.detach().to(tensor, copy=True)
                leaves[id(tensor)] = (
                    tensor,
                    nn.Parameter(values, tensor.requires_grad) if name in module._parameters else values,
                )
            if tensor is not None:
                (module._parameters if name in module._parameters else module._buffers)[name] = leaves[id(tensor)][1]


def examine(
    model: nn.Module,
    example: Example,
    loss: Callable[[Any], Tensor] | None = None,
    state: dict[str, Tensor] | None = None,
    has_real_data: bool = True,
    with_quantiles: bool = False,
) -> Examination:
    """With `state`, the model runs on those weights in place of its own."""
    recorder = _Recorder(model, with_quantiles)
    is_finite = all(tensor.isfinite().all() for tensor in tensors_in(tuple(example)))
    examination = Examination(list(recorder.visits.values()), recorder.depths, has_real_data, is_finite)

    with torch.inference_mode(False), untouched(model), torch.enable_grad():
        _lend_parameters(model, state or {})
        recorder.attach(model)
        try:
            output = example.run(unwrapped(model))
        except (ValueError, RuntimeError) as error:
            examination.failure = error
            return examination

        if not all(math.isfinite(depth.mean) for depth in recorder.depths):
            broken = (name for name, parameter in model.named_parameters() if not parameter.isfinite().all())
            examination.nonfinite_parameter = next(broken, None)
        tracking = [visit for visit in examination.norms if tracks_statistics(visit.found)]
        before = [[buffer.clone() for buffer in visit.found.module.buffers()] for visit in tracking]
        roots, directions = _backward_roots(output, loss)
        readers = (
            _readers([tensor for tensor in (*roots, *tensors_in(output)) if tensor.requires_grad])
            if recorder.bias_nodes
            else Counter()
        )
        for module, node in recorder.bias_nodes.items():
            if node is not None and readers[node] > 1:
                recorder.visits[module].biased_source = None
        torch.autograd.backward(roots, directions)

        for visit, buffers in zip(tracking, before, strict=True):
            pairs = zip(visit.found.module.buffers(), buffers, strict=True)
            visit.updated_in_backward = any(not torch.equal(new.nan_to_num(), old.nan_to_num()) for new, old in pairs)
            visit.skipped = tuple(map(max, visit.skipped, _skipped(visit.found)))  # type: ignore[assignment]
    return examination
