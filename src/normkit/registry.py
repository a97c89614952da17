"""The one list of the methods. `swap`, `compare`, `bench` and the recognition of norms all read it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import nn

from normkit.internals import BatchNormBase, InstanceNormBase
from normkit.layers import batch_instance_norm, batch_norm, instance_norm, switchable_norm
from normkit.layers.across import ChannelNorm, LocalResponseNorm
from normkit.layers.cumulative import CumulativeLayerNorm
from normkit.layers.dynamic_tanh import DynamicTanh
from normkit.layers.group_norm import GroupNorm
from normkit.layers.rowwise import L2Norm, LayerNorm, RMSNorm
from normkit.layers.running_norm import RunningNorm
from normkit.methods.batch_renorm import BatchRenorm
from normkit.methods.filter_response_norm import FilterResponseNorm
from normkit.methods.ghost_batch_norm import GhostBatchNorm
from normkit.methods.global_response_norm import GlobalResponseNorm
from normkit.methods.graph_norm import GraphNorm
from normkit.methods.revin import RevIN


class Site(NamedTuple):
    """What a layer needs to know of its place in a model."""

    width: Any  # the channels, or the normalized shape
    rank: int = 2  # of the space
    groups: int = 32
    ghost_size: int = 32


class Method(NamedTuple):
    name: str
    classes: tuple[type[nn.Module], ...]  # an instance of any of them, torch's or ours, is of this method
    build: Callable[..., nn.Module]  # from a `Site`, and the keywords in `options`
    # Where its weight lies. Methods that agree in this can be swapped for each other. None: for no other.
    weight_along: Literal["channels", "last axes"] | None = "channels"
    options: tuple[str, ...] = ("eps", "affine")  # beside the device and the dtype
    uses_batch: bool = False  # in training. It then has Batch Norm's running statistics
    is_affine_in_eval: bool = False  # where it has running statistics


def _ranked(name: str, module: Any, prefix: str, *others: type[nn.Module], **traits: Any) -> Method:
    """One class for each rank of the space."""
    classes = [getattr(module, f"{prefix}{rank}d") for rank in (1, 2, 3)]
    return Method(
        name, (*classes, *others), lambda site, **options: classes[site.rank - 1](site.width, **options), **traits
    )


def _plain(name: str, kind: type[nn.Module], *others: type[nn.Module], **traits: Any) -> Method:
    return Method(name, (kind, *others), lambda site, **options: kind(site.width, **options), **traits)


_TRACKING: Any = {"options": ("eps", "affine", "momentum"), "uses_batch": True}
_ROWWISE: Any = {"weight_along": "last axes", "options": ("eps", "elementwise_affine")}

METHODS = {
    method.name: method
    for method in (
        _ranked("batch", batch_norm, "BatchNorm", BatchNormBase, **_TRACKING, is_affine_in_eval=True),
        _ranked(
            "instance",
            instance_norm,
            "InstanceNorm",
            InstanceNormBase,
            options=_TRACKING["options"],
            is_affine_in_eval=True,
        ),
        Method("group", (nn.GroupNorm,), lambda site, **options: GroupNorm(site.groups, site.width, **options)),
        _plain("layer", LayerNorm, nn.LayerNorm, **_ROWWISE),
        _plain("rms", RMSNorm, nn.RMSNorm, **_ROWWISE),
        _plain("channel", ChannelNorm),
        _ranked("switchable", switchable_norm, "SwitchableNorm", **_TRACKING),
        _ranked("batch-instance", batch_instance_norm, "BatchInstanceNorm", **_TRACKING),
        _plain("batch-renorm", BatchRenorm, **_TRACKING, is_affine_in_eval=True),
        Method(
            "ghost-batch",
            (GhostBatchNorm,),
            lambda site, **options: GhostBatchNorm(site.width, site.ghost_size, **options),
            **_TRACKING,
            is_affine_in_eval=True,
        ),
        _plain("filter-response", FilterResponseNorm, options=("eps",)),
        _plain("dynamic-tanh", DynamicTanh, weight_along="last axes", options=()),
        _plain("global-response", GlobalResponseNorm, weight_along=None),
        _plain("l2", L2Norm, weight_along=None),
        _plain("revin", RevIN, weight_along=None),
        _plain("graph", GraphNorm, weight_along=None),
        _plain("cumulative", CumulativeLayerNorm, weight_along=None),
        _plain("running", RunningNorm, weight_along=None),
        Method("lrn", (nn.LocalResponseNorm,), lambda site: LocalResponseNorm(5), weight_along=None),
        Method("adain", (instance_norm.AdaptiveInstanceNorm,), lambda site: instance_norm.AdaptiveInstanceNorm(), None),
    )
}


_BY_CLASS = {kind: method for method in METHODS.values() for kind in method.classes}


def method_of(module: nn.Module) -> Method | None:
    """By its class alone. A subclass that overrides `forward` may compute anything."""
    return next((_BY_CLASS[kind] for kind in type(module).__mro__ if kind in _BY_CLASS), None)


def names_with_weight_along(axes: str) -> tuple[str, ...]:
    return tuple(name for name, method in METHODS.items() if method.weight_along == axes)
