"""Watching one real forward pass to learn which convolution or linear layer feeds which norm."""

import contextlib
import dataclasses
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from normkit.analysis.functions import function_name
from normkit.analysis.source.functions import LIKE_ANOTHER, LINEAR_MAPS, METADATA, RESHAPES
from normkit.analysis.watcher import Watcher
from normkit.internals import tree_leaves, without_torch_function
from normkit.state import LINEAR_LAYERS


@dataclasses.dataclass
class Output:
    """The result of one call of a layer: exactly its weight applied, plus its bias."""

    layer: nn.Module
    units: int
    views: "list[weakref.ref[Tensor]]" = dataclasses.field(default_factory=list)  # itself, and its reshaped forms
    readers: list[nn.Module | None] = dataclasses.field(default_factory=list)  # norms; None for anything else


class Source(NamedTuple):
    """What one call of a norm was given."""

    output: Output
    channels: Tensor | None  # the norm's channel for each of the layer's units. None if a unit spreads over several
    rank: int


class _View(NamedTuple):
    output: Output
    units: Tensor  # for each value of the view, the unit that computed it


def _channels(view: _View) -> Tensor | None:
    units = view.units
    channel = torch.arange(units.shape[1], device=units.device).view(-1, *[1] * (units.dim() - 2)).expand_as(units)
    channels = channel.new_zeros(view.output.units).index_put_((units,), channel)
    return channels.cpu() if units.numel() and torch.equal(channels[units], channel) else None


def _copy_unseen(tensor: Tensor) -> Tensor:
    with without_torch_function():
        return tensor.detach().clone()


class Dataflow(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[nn.Module, list[Source | None]] = defaultdict(list)  # for each call of a norm
        self.outputs: dict[nn.Module, list[Output]] = defaultdict(list)
        self.calls: Counter[nn.Module] = Counter()
        self.read_elsewhere: set[nn.Module] = set()  # modules whose tensors other code computes with
        self.given_more: set[nn.Module] = set()  # norms called with an activation, a skip or a mask
        self._views = WeakTensorKeyDictionary()
        self._owners: dict[int, nn.Module] = {}
        self._running: list[nn.Module] = []

    @contextlib.contextmanager
    def watching(self, model: nn.Module, norms: set[nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in model.modules():
                if module in norms or isinstance(module, LINEAR_LAYERS):
                    self._owners |= {id(tensor): module for tensor in (*module.parameters(), *module.buffers())}
                    enter = self._enter_norm if module in norms else self._enter
                    stack.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._leave))
            if torch.is_grad_enabled():  # an output that autograd keeps would seem to be stored
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_copy_unseen, lambda saved: saved))
            with self:
                yield
        for outputs in self.outputs.values():
            for output in outputs:
                if any(view() is not None for view in output.views):  # returned, or stored somewhere
                    output.readers.append(None)

    def _find(self, tensor: Any) -> _View | None:
        return self._views.get(tensor) if isinstance(tensor, Tensor) else None

    def _follow(self, tensor: Tensor, view: _View) -> None:
        self._views[tensor] = view
        view.output.views.append(weakref.ref(tensor))

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.calls[module] += 1
        self._running.append(module)

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def _enter_norm(self, norm: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.append(norm)
        if len(args) > 1 or kwargs.keys() - {"input"}:
            self.given_more.add(norm)
        view = self._find(args[0] if args else kwargs.get("input"))
        self.sources[norm].append(view and Source(view.output, _channels(view), view.units.dim()))
        if view is not None:
            view.output.readers.append(norm)

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = function_name(function)
        result = function(*args, **kwargs)
        is_metadata = name in METADATA or (function.__name__ == "__get__" and not isinstance(result, Tensor))
        current: Any = self._running[-1] if self._running else None
        operands = tree_leaves((args, kwargs))
        for tensor in operands:
            owner = self._owners.get(id(tensor), current)
            # A layer's weight keeps its shape and dtype, but a norm's tensors go.
            if owner is not current and not (is_metadata and isinstance(owner, LINEAR_LAYERS)):
                self.read_elsewhere.add(owner)

        read = [] if is_metadata else args[:1] if name in LIKE_ANOTHER else operands
        for view in filter(None, map(self._find, read)):
            if current in view.output.readers:
                continue
            if name in RESHAPES and args and result.dtype == args[0].dtype:
                self._follow(result, view._replace(units=function(view.units, *args[1:], **kwargs)))
            else:
                view.output.readers.append(None)

        if name in LINEAR_MAPS and isinstance(current, LINEAR_LAYERS):
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            if given["weight"] is current.weight and given.get("bias") is current.bias:
                self._begin(current, result)
        return result

    def _begin(self, layer: Any, result: Tensor) -> None:
        spatial = layer.weight.dim() - 2
        output = Output(layer, result.shape[-1 - spatial])
        units = torch.empty_strided(result.shape, result.stride(), dtype=torch.int32, device=result.device)
        units.copy_(torch.arange(output.units).view(-1, *[1] * spatial))
        self._follow(result, _View(output, units))
        self.outputs[layer].append(output)
