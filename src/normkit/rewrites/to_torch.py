"""A copy of a model that holds nothing of normkit."""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

import normkit
from normkit.acceleration.accelerate import decelerate
from normkit.analysis.functions import activation_module
from normkit.analysis.mixins import become, mixins_of, original_class
from normkit.analysis.source.events import Event
from normkit.analysis.source.survey import Survey
from normkit.errors import ArgumentError
from normkit.internals import BatchNormBase, hook_tables
from normkit.layers.base import FusingLayer
from normkit.memory.hooks import remove_hooks
from normkit.rewrites import labels
from normkit.rewrites.baking import bake, computations
from normkit.rewrites.closing import ClosedMethod
from normkit.rewrites.convert import InWeightDtype
from normkit.rewrites.folded import Folded
from normkit.rewrites.freeze import is_frozen, release_statistics
from normkit.rewrites.guards import LAYER_MARK, NORM_MARK, RankCheck
from normkit.rewrites.requirements import rank_of_class
from normkit.spec.activations import parse
from normkit.state import deep_copy, require_module

_BOOKKEEPING: tuple[str, ...] = (
    LAYER_MARK,
    NORM_MARK,
    labels.LABEL,
    "swapped_from",
    "skipped_updates",
    "_shortcut",
    "pinned_settings",
)
_BOOKKEEPING += "lent_biases", "tail_names", "frozen_parameters", "rank_before_sync", "takes_only_batches"
_SAME_NAME = [f"{kind}Norm{rank}d" for kind in ("Batch", "Instance") for rank in "123"]
_SAME_NAME += ["GroupNorm", "LayerNorm", "LocalResponseNorm", "Sequential"]
_TORCHS = {getattr(normkit, name): getattr(nn, name) for name in _SAME_NAME} | {RankCheck: nn.Identity}
# It takes any arguments and raises a KeyError with this text, and is no function of normkit's.
_REFUSE_SAVING = (
    "{from_pretrained would build other layers than this copy has; call save_pretrained on the model given to to_torch}"
).format


def to_torch(model: nn.Module) -> nn.Module:
    """A copy of the model that holds nothing of normkit, to pickle, script, export or quantize without it.

    Layers become torch's own, or `torch.fx` modules of its functions. Folds, swaps and freezes keep their effect, and
    weights under normkit's weight norms become plain. A layer that torch cannot express raises `ArgumentError`.

    Args:
        model: It stays as it is.

    Example:
        >>> model = normkit.Sequential(torch.nn.Conv2d(3, 8, 3), normkit.BatchNorm2d(8), torch.nn.ReLU())
        >>> type(normkit.to_torch(model)[1]) is torch.nn.BatchNorm2d
        True
    """
    require_module(model)
    _require_plain_calls(model)
    plain = deep_copy(model)
    decelerate(plain)
    remove_hooks(plain)
    for holder in plain.modules():
        if hasattr(type(holder), "save_pretrained") and any(map(_is_rewritten, holder.modules())):
            vars(holder)["save_pretrained"] = _REFUSE_SAVING
    return _converted(plain, "", {})


def _is_rewritten(module: nn.Module) -> bool:
    return isinstance(module, Folded) or labels.LABEL in vars(module) or "tail_names" in vars(module)


def _refuse(name: str, module: nn.Module, reason: str) -> NoReturn:
    raise ArgumentError(f"torch cannot express {name or 'the model'}, a {type(module).__name__}: {reason}")


def _require_plain_calls(model: nn.Module) -> None:
    layers = {module: name for name, module in model.named_modules() if isinstance(module, FusingLayer)}
    survey = Survey(model, (), layers)
    for layer, name in layers.items():
        for keyword, place in survey.events(Event.KEYWORD, layer):
            if not place.function.startswith(("PostNorm", "_add_then_normalize")):
                _refuse(name, layer, f"it is called with {keyword}= ({place}); write that step out in the forward")


def _is_ours(thing: Any) -> bool:
    parts = thing, type(thing), getattr(thing, "func", None), getattr(thing, "hook", None)
    return any(str(getattr(part, "__module__", "")).partition(".")[0] == "normkit" for part in parts)


def _converted(module: Any, name: str, done: dict[nn.Module, nn.Module]) -> nn.Module:
    if module in done or isinstance(module, torch.jit.ScriptModule):
        return done.get(module, module)
    if any(_is_ours(step) for _, step in computations(module)):
        module.parametrizations.eval()  # or reading the weight would take a step of the power iteration
        bake(module)
    for key, child in list(module._modules.items()):
        if isinstance(child, RankCheck) and key == "rank_check":
            del module._modules[key]
        elif child is not None:
            module._modules[key] = _converted(child, f"{name}.{key}".lstrip("."), done)
    was_frozen, tail = is_frozen(module), {key: module._modules[key] for key in vars(module).get("tail_names", ())}
    release_statistics(module)
    new = _as_torchs(module, name)
    _strip(module)
    if was_frozen and not isinstance(new, fx.GraphModule):
        _hold_in_eval(new)
    if tail:
        for key in tail:
            new._modules.pop(key, None)
        new = nn.Sequential(OrderedDict(norm=new, **tail))
    if new is not module:  # its hooks go along
        new.training = module.training and not was_frozen
        for own, theirs in zip(hook_tables(module), hook_tables(new), strict=True):
            if own is not theirs:  # as the global ones are
                theirs.update(own)
                own.clear()
    done[module] = new
    return new


def _strip(module: nn.Module) -> None:
    attributes = vars(module)
    for key, value in list(attributes.items()):
        if isinstance(value, ClosedMethod) or (key in ("fuse", "save_pretrained") and _is_ours(value)):
            # It would be wrong, so it must go on failing.
            attributes[key] = None
        elif key in _BOOKKEEPING or (_is_ours(value) and callable(value)):
            del attributes[key]
    for table in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for handle in [handle for handle, hook in table.items() if _is_ours(hook)]:
            del table[handle]


def _hold_in_eval(module: nn.Module) -> None:
    """Quantization fuses by the exact class, so the freeze stands on the instance. It is made of Python's own parts."""
    itself = functools.partial(getattr, SimpleNamespace(module=module), "module")  # with or without one more argument
    vars(module).update(train=itself, reset_running_stats=itself, training=False)
    if isinstance(module, BatchNormBase):
        module.momentum = 0.0  # TorchScript keeps this, and not the methods


def _as_torchs(module: Any, name: str) -> nn.Module:
    kind = original_class(module)
    if kind is Folded:
        del vars(module)["layers"]
        kind = nn.Sequential
    elif kind in (normkit.SyncBatchNorm, normkit.BatchRenorm, normkit.GhostBatchNorm):
        kind = _batch_norm_class(module, name)
    elif kind is normkit.RMSNorm and not (
        module.has_bias or module.unit_offset or module.groups > 1 or InWeightDtype in mixins_of(module)
    ):
        kind = nn.RMSNorm
    elif kind in _FORMULAS:
        return _graph_module(module, _FORMULAS[kind])
    kind = _TORCHS.get(kind, kind)
    if any(map(_is_ours, kind.__mro__)):
        _refuse(name, module, "it has no such layer; normkit.swap can put another in its place")
    if InWeightDtype in mixins_of(module) and kind is nn.LayerNorm:
        return _graph_module(module, _over_rows)
    if (
        kind is not original_class(module)
        and isinstance(getattr(module, "running_mean", None), Tensor)
        and kind is not nn.Sequential
    ):
        _narrow_statistics(module, name)
    if kind is not type(module) and (mixins_of(module) or kind is not original_class(module)):
        become(module, kind)
    return module


def _batch_norm_class(module: Any, name: str) -> type:
    if original_class(module) is not normkit.SyncBatchNorm and module.training:
        _refuse(name, module, "it is Batch Norm only in eval mode; call model.eval() first")
    rank = vars(module).get("rank_before_sync") or rank_of_class(module)
    if rank is not None and not module.training:  # which, unlike the synchronized one, scripts and quantizes
        return getattr(nn, f"BatchNorm{rank}d")
    vars(module).setdefault("process_group", None)
    return nn.SyncBatchNorm


def _narrow_statistics(module: Any, name: str) -> None:
    """torch wants them in the dtype of the weight, where normkit keeps float32."""
    for key in ("running_mean", "running_var") if module.weight is not None else ():
        narrowed = module._buffers[key].to(module.weight.dtype)
        if not narrowed.is_meta and not torch.equal(narrowed.isfinite(), module._buffers[key].isfinite()):
            _refuse(name, module, f"its {key} overflows {module.weight.dtype}; convert the layer to float32")
        module._buffers[key] = narrowed


class _Parts:
    """A module's tensors and children as proxies in a graph, and its other attributes as they are."""

    def __init__(self, module: nn.Module, graph: fx.Graph) -> None:
        self._module, self._tracer = module, fx.proxy.GraphAppendingTracer(graph)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name, None)
        if isinstance(value, Tensor):
            return self._tracer.create_proxy("get_attr", name, (), {})
        if isinstance(value, nn.Module):
            return lambda x: self._tracer.create_proxy("call_module", name, (x,), {})
        return value


def _graph_module(module: nn.Module, formula: Callable[[Any, Any], Any]) -> fx.GraphModule:
    graph = fx.Graph()
    parts = _Parts(module, graph)
    graph.output(formula(parts, fx.Proxy(graph.placeholder("input"), parts._tracer)).node)
    return fx.GraphModule(module, graph, type(module).__name__)


def _wide(layer: Any, x: Any) -> Any:
    is_double = any(parameter.dtype is torch.float64 for parameter in layer._module.parameters())
    return x if is_double else x.float()


def _affine(layer: Any, y: Any) -> Any:
    y = y if layer.weight is None else y * (_wide(layer, layer.weight) + 1 if layer.unit_offset else layer.weight)
    return y if layer.bias is None else y + layer.bias


def _standardized(x: Any, axes: list[int], eps: float | None, is_centred: bool) -> Any:
    x = x - x.mean(axes, keepdim=True) if is_centred else x
    return x * torch.rsqrt((x * x).mean(axes, keepdim=True) + (2.0**-23 if eps is None else eps))


def _over_rows(layer: Any, x: Any) -> Any:
    shape, is_centred = layer.normalized_shape, isinstance(layer._module, normkit.LayerNorm)
    if (layer.groups or 1) > 1:
        groups = _wide(layer, x).flatten(-len(shape)).unflatten(-1, [layer.groups, math.prod(shape) // layer.groups])
        y = _standardized(groups, [-1], layer.eps, False).reshape_as(x)
    else:
        y = _standardized(_wide(layer, x), [*range(-len(shape), 0)], layer.eps, is_centred)
    follows_weight = InWeightDtype in mixins_of(layer._module) and layer._module.weight.itemsize == 2
    return _affine(layer, y).type_as(layer.weight if follows_weight else x)


def _over_channels(layer: Any, x: Any) -> Any:
    y = _standardized(_wide(layer, x), [1], layer.eps, layer.centred)
    return _affine(layer, y.transpose(1, -1)).transpose(1, -1).type_as(x)


def _unit_length(layer: Any, x: Any) -> Any:
    wide = _wide(layer, x).transpose(layer.dim, -1)
    eps = (1e-12 if layer.clamp else 1e-6) if layer.eps is None else layer.eps
    y = (
        F.normalize(wide, dim=-1, eps=eps)
        if layer.clamp
        else wide * torch.rsqrt((wide * wide).sum([-1], keepdim=True) + eps)
    )
    return _affine(layer, y).transpose(layer.dim, -1).type_as(x)


def _normalizer_free(block: Any, x: Any) -> Any:
    if not isinstance(block._module.act, nn.Module):
        block._module.act = activation_module(*parse(block._module.act)[:2]) if block.act else nn.Identity()
    hidden = block.act(x.clone()) * block.input_variance**-0.5
    gain = block.alpha if block.skip_gain is None else block.skip_gain * block.alpha
    return (x if block.projection is None else block.projection(hidden)) + gain * block.branch(hidden)


_FORMULAS: dict[type, Callable[[Any, Any], Any]] = {
    normkit.RMSNorm: _over_rows,
    normkit.ChannelNorm: _over_channels,
    normkit.L2Norm: _unit_length,
    normkit.DynamicTanh: lambda layer, x: _affine(layer, torch.tanh(_wide(layer, x) * layer.alpha)).type_as(x),
    normkit.PreNorm: lambda block, x: x + block.sublayer(block.norm(x)),
    normkit.PostNorm: lambda block, x: block.norm(x + block.sublayer(x)),
    normkit.NFBlock: _normalizer_free,
}
