"""Seeing the data that each norm with running statistics really normalizes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from normkit.internals import InstanceNormBase, tree_leaves, tree_map_only, unbatched_rank
from normkit.ops.pooled import plane_moments
from normkit.reference.moments import Moments
from normkit.surgery.masked import CallWatcher, mask_in_force
from normkit.surgery.recognize import COPIES, SELECTIONS, Found
from normkit.surgery.recording import function_name

_BUFFERS, _AFFINE = ("running_mean", "running_var"), ("weight", "bias")
_OPERANDS = {
    F.batch_norm: ("input", *_BUFFERS, *_AFFINE, "training", "momentum", "eps"),
    F.instance_norm: ("input", *_BUFFERS, *_AFFINE, "use_input_stats", "momentum", "eps"),
    torch.batch_norm: ("input", *_AFFINE, *_BUFFERS, "training", "momentum", "eps", "cudnn_enabled"),
}


class Statistics(NamedTuple):
    """The running statistics that one call of a norm uses."""

    found: Found
    buffers: tuple[str, str]  # the names of the mean and the variance
    positions: Tensor  # of each channel of the call, in the flattened buffers


class _Part(NamedTuple):
    """A buffer, or a tensor that holds some of its values."""

    found: Found
    name: str
    positions: Tensor


# It is given the statistics, the data, the mask, and whether the norm is per instance.
Observer = Callable[[Statistics, Tensor, Tensor | None, bool], None]


def batch_moments(x: Tensor, mask: Tensor | None, per_instance: bool) -> Moments:
    """The (N, C) moments of the planes, or their (1, C) pool, in float64 on the CPU."""
    if x.dim() == 2:  # one long plane for each channel is cheaper than many of one value
        x, mask = x.t().unsqueeze(0), None if mask is None else mask.unsqueeze(0)
    planes = Moments(*[moment.cpu().double() for moment in plane_moments(x.detach(), mask)])
    return planes if per_instance else planes.pool(0)


class _Calls(CallWatcher):
    """A foreign norm may transpose its input or slice its buffers, so it is watched where it calls torch's function."""

    def __init__(self, norms: list[Found], observe: Observer) -> None:
        super().__init__()
        self._observe, self._parts = observe, WeakTensorKeyDictionary()
        for found in norms:
            for name, buffer in found.module.named_buffers(recurse=False):
                self._parts[buffer] = _Part(found, name, torch.arange(buffer.numel(), device="cpu").view(buffer.shape))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self.before_norm(function, args, kwargs or {}, None)
        result = function(*args, **kwargs)
        part = self._parts.get(args[0]) if args and isinstance(args[0], Tensor) else None
        if part is not None and isinstance(result, (Tensor, tuple)):
            name = function_name(function).strip("_")
            if name in COPIES:
                self._parts[result] = part
            elif name in SELECTIONS:
                rest, keywords = tree_map_only(Tensor, Tensor.cpu, (args[1:], kwargs))
                selected = function(part.positions, *rest, **keywords)
                for piece, positions in zip(tree_leaves(result), tree_leaves(selected), strict=True):
                    self._parts[piece] = part._replace(positions=positions)
        return result

    def before_norm(self, function: Any, args: Any, kwargs: Any, mask: Tensor | None) -> tuple[Any, Any]:
        if function not in _OPERANDS:
            return args, kwargs
        given = dict(zip(_OPERANDS[function], args, strict=False)) | kwargs
        buffers = given.get("running_mean"), given.get("running_var")
        mean, variance = (None if buffer is None else self._parts.get(buffer) for buffer in buffers)
        if mean is not None and variance is not None and torch.equal(mean.positions, variance.positions):
            per_instance = function is F.instance_norm
            statistics = Statistics(mean.found, (mean.name, variance.name), mean.positions.flatten())
            self._observe(statistics, given["input"], mask, per_instance)
            given["use_input_stats" if per_instance else "training"] = True  # whichever module's mode it went by
        return (), given


def _from_hook(found: Found, observe: Observer, module: Any, args: Any, kwargs: Any) -> None:
    x, mask = args[0] if args else kwargs["input"], kwargs.get("mask")
    if (of_block := mask_in_force(module, x)) is not None:
        mask = of_block if mask is None else mask & of_block
    per_instance = isinstance(module, InstanceNormBase)
    if per_instance and x.dim() == unbatched_rank(module):
        x, mask = x.unsqueeze(0), None if mask is None else mask.unsqueeze(0)
    channels = torch.arange(module.running_mean.numel(), device="cpu")
    observe(Statistics(found, ("running_mean", "running_var"), channels), x, mask, per_instance)


@contextlib.contextmanager
def watching_statistics(norms: list[Found], observe: Observer) -> Iterator[None]:
    """Calls `observe` whenever one of the norms runs. They must be in training mode, and not accelerated."""
    foreign = []
    with contextlib.ExitStack() as stack:
        for found in norms:
            if (found.norm is not None and found.norm.is_ours) or isinstance(found.module, nn.SyncBatchNorm):
                hook = functools.partial(_from_hook, found, observe)
                stack.enter_context(found.module.register_forward_pre_hook(hook, with_kwargs=True))
            else:
                foreign.append(found)
        with _Calls(foreign, observe):
            yield
