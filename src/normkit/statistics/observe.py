"""Seeing the data that each norm with running statistics normalizes, and choosing the statistics that it applies."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from normkit.analysis.blocks import STATISTICS, Block, has_own_running_formula
from normkit.analysis.functions import function_name
from normkit.analysis.recognize import COPIES, SELECTIONS, Found
from normkit.analysis.watcher import NormCall, Watcher
from normkit.internals import tree_leaves, tree_map_only
from normkit.layers.base import ChannelwiseLayer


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


# Gives the mean and the variance that the call is to apply, or None to leave it those that it has.
Chooser = Callable[[Statistics, NormCall], tuple[Tensor, Tensor] | None]


class _TorchCalls(Watcher):
    """A foreign norm may transpose its input, or slice or lend its buffers, so it is met at torch's function."""

    def __init__(self, norms: list[Found], choose: Chooser) -> None:
        super().__init__()
        self._choose, self._parts = choose, WeakTensorKeyDictionary()
        for found in norms:
            for name, buffer in found.module.named_buffers(recurse=False):
                self._parts[buffer] = _Part(found, name, torch.arange(buffer.numel(), device="cpu").view(buffer.shape))

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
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

    def on_norm(self, call: NormCall) -> None:
        given, roles = call.arguments, ("running_mean", "running_var")
        mean, variance = (None if given.get(role) is None else self._parts.get(given[role]) for role in roles)
        if mean is None or variance is None or not torch.equal(mean.positions, variance.positions):
            return
        chosen = self._choose(Statistics(mean.found, (mean.name, variance.name), mean.positions.flatten()), call)
        given["use_input_stats" if call.method == "instance" else "training"] = False
        for role, values in zip(roles, chosen or (), strict=False):
            given[role] = values.to(given[role])


class _OwnFormulas(Block):
    """Whatever else such a norm does with its buffers in eval, it does with the chosen values."""

    stage = STATISTICS

    def __init__(self, norms: list[tuple[Found, tuple[str, str]]], choose: Chooser) -> None:
        super().__init__("recalibrate", [found for found, _ in norms])
        self._choose, self._buffers = choose, {found.name: names for found, names in norms}

    def on_norm(self, found: Found, call: NormCall) -> None:
        names = self._buffers[found.name]
        mean, variance = map(found.module.get_buffer, names)
        if call.arguments["input"].shape[1:2] == (mean.numel(),):
            chosen = self._choose(Statistics(found, names, torch.arange(mean.numel(), device="cpu")), call)
            for name, buffer, values in zip(names, (mean, variance), chosen or (), strict=False):
                found.module._buffers[name] = values.to(buffer).view_as(buffer)


def own_buffers(found: Found) -> tuple[str, str] | None:
    """The names of the mean and the variance, for a norm that applies them without torch's function."""
    if isinstance(found.module, ChannelwiseLayer):
        return "running_mean", "running_var"
    if not has_own_running_formula(found):
        return None
    names = {id(buffer): name for name, buffer in found.module._buffers.items()}
    mean, variance = (names.get(id(tensor)) for tensor in (found.norm.running_mean, found.norm.running_var))  # type: ignore[union-attr]
    return None if mean is None or variance is None else (mean, variance)


@contextlib.contextmanager
def choosing_statistics(norms: list[tuple[Found, tuple[str, str] | None]], choose: Chooser) -> Iterator[None]:
    """The norms come with their `own_buffers`. They must be in eval mode, on scratch buffers, and not accelerated."""
    own = _OwnFormulas([(found, names) for found, names in norms if names is not None], choose)
    with own.applied(), _TorchCalls([found for found, names in norms if names is None], choose):
        yield
