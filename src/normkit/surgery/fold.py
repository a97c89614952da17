"""Merging eval-mode Batch Norm into the layer before it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm as HookedSpectralNorm
from torch.nn.utils.weight_norm import WeightNorm as HookedWeightNorm

from normkit.ops.backend import backend
from normkit.registry import METHODS
from normkit.state import LINEAR_LAYERS, Example, untouched
from normkit.surgery.accelerate import decelerate
from normkit.surgery.convert import ensure_bias, obstacle_to_converting, remove
from normkit.surgery.dataflow import Dataflow
from normkit.surgery.recognize import Found, Norm, find_norms
from normkit.surgery.rewrite import Report, all_or_nothing, outputs_of, verify
from normkit.weights.parametrization import Units

_FOLDABLE = [name for name, method in METHODS.items() if method.is_affine_in_eval]


def fold(model: nn.Module, example_inputs: Any = None, *, kwargs: Mapping[str, Any] | None = None) -> Report:
    """Merge each eval-mode Batch Norm into the convolution or linear layer that feeds it, where that is exact.

    The data flow is observed on `example_inputs`, a tuple, so they must take the paths that real inputs will.
    """
    report, example = Report("folded"), Example.of(example_inputs, kwargs)
    with all_or_nothing(model) as assign:
        norms, before = list(find_norms(model)), outputs_of(model, example)
        flow = _observe(model, example, {found.module for found in norms})
        names = {module: name for name, module in model.named_modules()}
        owners = Counter(
            p.data_ptr() for module in model.modules() for p in module._parameters.values() if p is not None
        )
        layers = []
        for found in norms:
            obstacle = _obstacle_in_norm(found) or _obstacle_in_flow(found.module, flow, owners)
            if obstacle is not None or found.norm is None:
                report.add(found, False, obstacle or "")
                continue
            layers.append(flow.sources[found.module][0].layer)  # type: ignore[union-attr]
            _merge(layers[-1], found.norm, assign)
            remove(found.module, found.norm)
            report.add(found, True, f"into {names[layers[-1]]}")
        report.notes.append(verify(model, example, before, layers))
    return report


def _observe(model: nn.Module, example: Example, norms: set[nn.Module]) -> Dataflow:
    flow = Dataflow()
    # The kernels would read a tensor without any call that can be watched.
    with untouched(model), torch.no_grad(), parametrize.cached(), backend("reference"):
        decelerate(model)
        for module in model.modules():
            # A stand-in shows whether the layer's forward would use the bias that folding gives it.
            if isinstance(module, LINEAR_LAYERS):
                ensure_bias(module)
        with flow.watching(model, norms):
            _result = example.run(model)  # held, so that an output of the model counts as a use
    return flow


def _has_hooks(module: nn.Module) -> bool:
    before = [
        h for h in module._forward_pre_hooks.values() if not isinstance(h, (HookedWeightNorm, HookedSpectralNorm))
    ]
    return bool(before or module._forward_hooks or module._backward_hooks or "forward" in vars(module))


def _obstacle_in_norm(found: Found) -> str | None:
    norm = found.norm
    if norm is not None and (norm.method not in _FOLDABLE or norm.running_mean is None):
        return "it takes its statistics from its input"
    if (obstacle := obstacle_to_converting(found)) is not None or norm is None:
        return obstacle
    if found.module.training and not norm.is_fixed:
        return "it is in training mode; call model.eval() first"
    if not all(t.isfinite().all() for t in (norm.running_mean, norm.running_var) if t is not None):
        return "its statistics are not finite"
    return "it has hooks" if _has_hooks(found.module) else None


def _obstacle_in_flow(norm: nn.Module, flow: Dataflow, owners: Counter[int]) -> str | None:
    sources = [source for source in flow.sources[norm] if source is not None]
    if not flow.sources[norm]:
        return "the example did not run it"
    if len(sources) < len(flow.sources[norm]):
        return "its input does not come straight from a convolution or linear layer"
    layer = sources[0].layer
    if norm in flow.read_elsewhere or norm in flow.given_more:
        return "other code uses its tensors, or passes it more than its input"
    if any(source.layer is not layer for source in sources):
        return "several layers feed it"
    outputs = flow.outputs[layer]
    if len(outputs) != flow.calls[layer] or any(set(output.readers) != {norm} for output in outputs):
        return "the output of the layer before it is also used elsewhere"
    if not all(output.channels_first for output in outputs):
        return "it normalizes another axis than the one that the layer before it computes"
    if layer in flow.read_elsewhere or any(owners[parameter.data_ptr()] > 1 for parameter in layer.parameters()):
        return "the layer before it shares its weights"
    return "the layer before it has hooks" if _has_hooks(layer) else None


def _bake(layer: Any) -> None:
    """Replace computed weights with plain parameters. torch's own removal would break the layer's deep copies."""
    if parametrize.is_parametrized(layer):
        trains = any(parameter.requires_grad for parameter in layer.parametrizations.parameters())
        values = {name: getattr(layer, name).detach().clone() for name in layer.parametrizations}
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
        layer._parameters.update({name: nn.Parameter(tensor, trains) for name, tensor in values.items()})
    for undo in (nn.utils.remove_weight_norm, nn.utils.remove_spectral_norm):
        with contextlib.suppress(ValueError):  # it has no such hook
            undo(layer)


def _merge(layer: Any, norm: Norm, assign: Callable[[Tensor, Tensor], None]) -> None:
    _bake(layer)

    def wide(tensor: Tensor | None, absent: float = 0.0) -> Any:
        return absent if tensor is None else tensor.detach().cpu().double().flatten()

    scale = wide(norm.weight, 1.0) / (wide(norm.running_var) + norm.eps).sqrt()
    bias = (wide(layer.bias) - wide(norm.running_mean)) * scale + wide(norm.bias)
    assign(layer.weight, Units.of(layer).scaled(layer.weight.detach().cpu().double(), scale))
    if layer.bias is None:
        layer.bias = nn.Parameter(bias.to(layer.weight), layer.weight.requires_grad)
    else:
        assign(layer.bias, bias)
