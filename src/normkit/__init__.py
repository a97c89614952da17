"""Every normalization method for PyTorch: drop-in, fused, and numerically careful."""

from normkit import functional
from normkit.diagnosis.doctor import doctor
from normkit.errors import ArgumentError, BackendError
from normkit.lab.compare.experiment import compare
from normkit.lab.explain import explain
from normkit.layers.across import ChannelNorm, LocalResponseNorm
from normkit.layers.batch_instance_norm import BatchInstanceNorm1d, BatchInstanceNorm2d, BatchInstanceNorm3d
from normkit.layers.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from normkit.layers.containers import PostNorm, PreNorm, Sequential
from normkit.layers.group_norm import GroupNorm
from normkit.layers.instance_norm import AdaptiveInstanceNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from normkit.layers.rowwise import LayerNorm, RMSNorm
from normkit.layers.switchable_norm import SwitchableNorm1d, SwitchableNorm2d, SwitchableNorm3d
from normkit.ops.backend import backend
from normkit.surgery.accelerate import accelerate, restore
from normkit.surgery.fold import fold
from normkit.surgery.freeze import freeze, unfreeze
from normkit.surgery.recalibrate import recalibrate
from normkit.surgery.rewrite import RewriteError
from normkit.surgery.swap import swap, sync
from normkit.weights.normalizer_free import NFBlock, clip_grad_adaptive_
from normkit.weights.spectral_norm import spectral_norm
from normkit.weights.standardization import weight_standardization
from normkit.weights.weight_norm import init_weight_norm, weight_norm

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
    "ChannelNorm",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LocalResponseNorm",
    "NFBlock",
    "PostNorm",
    "PreNorm",
    "RMSNorm",
    "RewriteError",
    "Sequential",
    "SwitchableNorm1d",
    "SwitchableNorm2d",
    "SwitchableNorm3d",
    "SyncBatchNorm",
    "accelerate",
    "backend",
    "clip_grad_adaptive_",
    "compare",
    "doctor",
    "explain",
    "fold",
    "freeze",
    "functional",
    "init_weight_norm",
    "recalibrate",
    "restore",
    "spectral_norm",
    "swap",
    "sync",
    "unfreeze",
    "weight_norm",
    "weight_standardization",
]
