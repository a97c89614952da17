"""PyG's norms over graphs, on the kernels for segments.

Their forwards count the graphs on the host and scatter, which no recorded graph can show. So they are known by name,
and each is checked against its formula once, in case a release of PyG has changed it.
"""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from normkit.acceleration.torch_calls import Attempt
from normkit.analysis.recording import undisturbed
from normkit.errors import ArgumentError
from normkit.methods.graph_norm import normalize_graphs
from normkit.ops.calls import normalize_groups, normalize_planes
from normkit.ops.select import forcing, goes_by_tuning, why_no_kernels


def _graph_norm(layer: Any, x: Tensor, batch: Any, batch_size: Any) -> Tensor:
    return normalize_graphs(layer, x, batch, batch_size, None, None)


def _promoted(layer: Any, x: Tensor, batch: Any) -> tuple[Tensor, Any, Any, float]:
    """PyG's arithmetic promotes the input to the weight's dtype."""
    if batch is None:
        raise ArgumentError("without a batch vector it computes something else")
    if layer.weight is None or layer.bias is None:
        return x, None, None, layer.eps
    return x.to(torch.promote_types(x.dtype, layer.weight.dtype)), layer.weight, layer.bias, layer.eps


def _instance_norm(layer: Any, x: Tensor, batch: Any, batch_size: Any) -> Tensor:
    if layer.track_running_stats or layer.running_mean is not None:
        raise ArgumentError("its running statistics count graphs of one node, which normkit's leave out")
    return normalize_planes(True, *_promoted(layer, x, batch), {"segments": batch, "num_segments": batch_size}, True)


def _layer_norm(layer: Any, x: Tensor, batch: Any, batch_size: Any) -> Tensor:
    x, weight, bias, eps = _promoted(layer, x, batch)
    with torch.autocast("cpu", enabled=False):
        return normalize_groups(x, 1, weight, bias, eps, {"segments": batch, "num_segments": batch_size})


_OURS: dict[str, Callable[..., Tensor]] = {
    "torch_geometric.nn.norm.graph_norm.GraphNorm.forward": _graph_norm,
    "torch_geometric.nn.norm.instance_norm.InstanceNorm.forward": _instance_norm,
    "torch_geometric.nn.norm.layer_norm.LayerNorm.forward": _layer_norm,
}


@functools.lru_cache(maxsize=256)
def _ours_for(forward: Any) -> Callable[..., Tensor] | None:
    ours = _OURS.get(f"{getattr(forward, '__module__', '')}.{getattr(forward, '__qualname__', '')}")
    if ours is None or [*inspect.signature(forward, follow_wrapped=False).parameters][1:] != [
        "x",
        "batch",
        "batch_size",
    ]:
        return None
    with undisturbed(), forcing("reference"), torch.device("cpu"):
        values = torch.arange(36, dtype=torch.float64).sin().view(9, 4)
        layer = SimpleNamespace(weight=values[0], bias=values[1], mean_scale=values[2], in_channels=4, eps=0.1)
        vars(layer).update(mode="graph", training=True, momentum=0.1, track_running_stats=False)
        vars(layer).update(running_mean=None, running_var=None)
        call = layer, values[3:], torch.tensor([0, 0, 0, 2, 2, 3]), None
        try:
            return ours if torch.allclose(forward(*call), ours(*call)) else None
        except AttributeError:  # it has gained an option
            return None


def is_graph_norm(module: nn.Module) -> bool:
    return _ours_for(type(module).forward) is not None and getattr(module, "mode", "graph") == "graph"


def run_graph_norm(module: nn.Module, x: Any, batch: Any = None, batch_size: Any = None) -> Attempt:
    if type(x) is not Tensor or not (batch is None or type(batch) is Tensor):
        return None, "its input is of a class that computes torch's functions itself"
    if (reason := "only the CPU's kernels serve segments" if goes_by_tuning(x) else why_no_kernels(x)) is not None:
        return None, reason
    try:
        return _ours_for(type(module).forward)(module, x, batch, batch_size), None  # type: ignore[misc]
    except ArgumentError as error:  # its own code then raises its own error, or serves the call
        return None, str(error)
