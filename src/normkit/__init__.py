"""Every normalization method for PyTorch: drop-in, fused, and numerically careful.

| To | Use |
|---|---|
| replace torch's layers | `BatchNorm2d`, `SyncBatchNorm`, `InstanceNorm2d`, `GroupNorm`, `LayerNorm`, `RMSNorm` |
| normalize graphs, streams and observations | `GraphNorm`, `CumulativeLayerNorm`, `RunningNorm`, `RevIN` |
| fuse what surrounds a norm | the keywords that `normkit.functional` lists; `Sequential`, `PreNorm`, `PostNorm` |
| normalize weights | `weight_norm`, `spectral_norm`, `weight_standardization`, `NFBlock` |
| speed up or shrink a model | `accelerate`, `save_memory`, `restore`, `tune` |
| change a model's norms | `fold`, `freeze`, `swap`, `load_swapped`, `sync` |
| ship without normkit | `to_torch` |
| take statistics from the right data | `recalibrate`, `adapting`, `measure` and `pinned`, `masked` |
| diagnose and choose | `doctor`, `monitor`, `compare`, `explain` |
| write a method | `normkit.extend` |

`normkit.reports` has the types that the tools return. The examples assume `import torch, normkit`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from normkit import extend, functional, stored
from normkit.errors import ArgumentError, BackendError, FallbackWarning, RewriteError
from normkit.layers.across import ChannelNorm, LocalResponseNorm
from normkit.layers.batch_instance_norm import BatchInstanceNorm1d, BatchInstanceNorm2d, BatchInstanceNorm3d
from normkit.layers.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from normkit.layers.containers import PostNorm, PreNorm, Sequential
from normkit.layers.cumulative import CumulativeLayerNorm
from normkit.layers.dynamic_tanh import DynamicTanh
from normkit.layers.group_norm import GroupNorm
from normkit.layers.instance_norm import AdaptiveInstanceNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from normkit.layers.rowwise import L2Norm, LayerNorm, RMSNorm
from normkit.layers.running_norm import RunningNorm
from normkit.layers.switchable_norm import SwitchableNorm1d, SwitchableNorm2d, SwitchableNorm3d
from normkit.methods.batch_renorm import BatchRenorm
from normkit.methods.filter_response_norm import FilterResponseNorm
from normkit.methods.ghost_batch_norm import GhostBatchNorm
from normkit.methods.global_response_norm import GlobalResponseNorm
from normkit.methods.graph_norm import GraphNorm
from normkit.methods.revin import RevIN
from normkit.ops.select import backend
from normkit.release import VERSION
from normkit.weights.normalizer_free import NFBlock, clip_grad_adaptive_
from normkit.weights.spectral_norm import spectral_norm
from normkit.weights.standardization import weight_standardization
from normkit.weights.weight_norm import init_weight_norm, weight_norm

if TYPE_CHECKING:
    from normkit.acceleration.accelerate import accelerate, restore
    from normkit.diagnosis.doctor import doctor
    from normkit.diagnosis.monitoring.monitor import monitor
    from normkit.lab.compare.experiment import compare
    from normkit.lab.explain import explain
    from normkit.memory.save import save_memory
    from normkit.rewrites.fold import fold
    from normkit.rewrites.freeze import freeze, unfreeze
    from normkit.rewrites.swap import load_swapped, swap
    from normkit.rewrites.sync import sync
    from normkit.rewrites.to_torch import to_torch
    from normkit.statistics.adapting import adapting
    from normkit.statistics.masked import masked
    from normkit.statistics.recalibrate import recalibrate
    from normkit.statistics.tiles import measure, pinned
    from normkit.tuning.tune import tune

__version__ = VERSION
stored.register()

# The tools for whole models are imported on first use.
_TOOLS = {
    "doctor": "diagnosis.doctor",
    "monitor": "diagnosis.monitoring.monitor",
    "compare": "lab.compare.experiment",
    "explain": "lab.explain",
    "save_memory": "memory.save",
    "accelerate": "acceleration.accelerate",
    "restore": "acceleration.accelerate",
    "fold": "rewrites.fold",
    "freeze": "rewrites.freeze",
    "unfreeze": "rewrites.freeze",
    "adapting": "statistics.adapting",
    "measure": "statistics.tiles",
    "pinned": "statistics.tiles",
    "masked": "statistics.masked",
    "recalibrate": "statistics.recalibrate",
    "swap": "rewrites.swap",
    "load_swapped": "rewrites.swap",
    "to_torch": "rewrites.to_torch",
    "sync": "rewrites.sync",
    "tune": "tuning.tune",
}

__all__ = [
    "AdaptiveInstanceNorm",
    "ArgumentError",
    "BackendError",
    "BatchInstanceNorm1d",
    "BatchInstanceNorm2d",
    "BatchInstanceNorm3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BatchRenorm",
    "ChannelNorm",
    "CumulativeLayerNorm",
    "DynamicTanh",
    "FallbackWarning",
    "FilterResponseNorm",
    "GhostBatchNorm",
    "GlobalResponseNorm",
    "GraphNorm",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "L2Norm",
    "LayerNorm",
    "LocalResponseNorm",
    "NFBlock",
    "PostNorm",
    "PreNorm",
    "RMSNorm",
    "RevIN",
    "RewriteError",
    "RunningNorm",
    "Sequential",
    "SwitchableNorm1d",
    "SwitchableNorm2d",
    "SwitchableNorm3d",
    "SyncBatchNorm",
    "accelerate",
    "adapting",
    "backend",
    "clip_grad_adaptive_",
    "compare",
    "doctor",
    "explain",
    "extend",
    "fold",
    "freeze",
    "functional",
    "init_weight_norm",
    "load_swapped",
    "masked",
    "measure",
    "monitor",
    "pinned",
    "recalibrate",
    "restore",
    "save_memory",
    "spectral_norm",
    "swap",
    "sync",
    "to_torch",
    "tune",
    "unfreeze",
    "weight_norm",
    "weight_standardization",
]


def __getattr__(name: str) -> Any:
    if name not in _TOOLS:
        raise AttributeError(f"module 'normkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"normkit.{_TOOLS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
