"""Every normalization method for PyTorch: drop-in, fused, and numerically careful."""

from normkit import functional
from normkit.errors import ArgumentError, BackendError
from normkit.layers.across import ChannelNorm, LocalResponseNorm
from normkit.layers.batch_instance_norm import BatchInstanceNorm1d, BatchInstanceNorm2d, BatchInstanceNorm3d
from normkit.layers.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from normkit.layers.containers import PostNorm, PreNorm, Sequential
from normkit.layers.group_norm import GroupNorm
from normkit.layers.instance_norm import AdaptiveInstanceNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from normkit.layers.rowwise import LayerNorm, RMSNorm
from normkit.layers.switchable_norm import SwitchableNorm1d, SwitchableNorm2d, SwitchableNorm3d
from normkit.ops.backend import backend
from normkit.weights.normalizer_free import NFBlock, clip_grad_adaptive_
from normkit.weights.spectral_norm import spectral_norm
from normkit.weights.standardization import weight_standardization
from normkit.weights.weight_norm import init_weight_norm, weight_norm
