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
