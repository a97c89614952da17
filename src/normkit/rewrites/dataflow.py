"""Watching one real forward pass to learn which layers feed which norm, and which norm feeds which layer."""

import contextlib
import dataclasses
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from normkit.analysis.dependencies import names_in_methods
from normkit.analysis.functions import function_name
from normkit.analysis.source.functions import (
    CONCATENATIONS,
    LIKE_ANOTHER,
    LINEAR_MAPS,
    METADATA,
    RESHAPES,
    is_plain_layer,
)
from normkit.analysis.watcher import Watcher
from normkit.internals import tree_leaves, without_torch_function
from normkit.state import LINEAR_LAYERS

_BY_SIZES = {"view", "view_as", "reshape", "reshape_as"}


def is_layer(module: nn.Module) -> bool:
    """A convolution or a linear layer, torch's or one that only calls its function, as PyG's does."""
    if isinstance(module, LINEAR_LAYERS):
        return True
    is_alike = getattr(module._parameters.get("weight"), "ndim", 0) == 2 and "bias" in module._parameters
    return is_alike and not module._modules and "linear" in names_in_methods(type(module))


@dataclasses.dataclass(eq=False)
class Output:
    """The result of one call of a norm, or of a layer: then exactly its weight applied, plus its bias."""

    module: nn.Module
    units: int  # or channels
    rank: int
    views: "list[weakref.ref[Tensor]]" = dataclasses.field(default_factory=list)  # itself, and its reshaped forms
    readers: list[nn.Module | None] = dataclasses.field(default_factory=list)  # None for anything but norms and layers


class Feed(NamedTuple):
    """What one call of a norm or a layer was given."""

    outputs: tuple[Output, ...]  # several if they were concatenated. Their units are numbered in this order
    # For a norm, its channel for each of those units. For a layer, the unit for each of its inputs.
    places: Tensor | None  # None if that is no such function
    depends_on_sizes: bool


class _View(NamedTuple):
    outputs: tuple[Output, ...]
    axis: int  # of the units, while they are not spelled out
    units: Tensor | None = None  # for each value of the view, the unit that computed it
    is_last: bool = False  # the units are innermost in any input, and not only in the example
    depends_on_sizes: bool = False

    def spelled_out(self, tensor: Tensor) -> Tensor:
        if self.units is not None:
            return self.units
        units = torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.int32, device=tensor.device)
        return units.copy_(_indices_along(tensor, self.axis))


def _indices_along(tensor: Tensor, axis: int) -> Tensor:
    return torch.arange(tensor.shape[axis], device=tensor.device).view(-1, *[1] * (tensor.dim() - 1 - axis))


def _function_of(keys: Tensor, values: Tensor, size: int) -> Tensor | None:
    keys, values = torch.broadcast_tensors(keys.long(), values.long())
    table = values.new_zeros(size).index_put_((keys,), values)
    return table.cpu() if keys.numel() and torch.equal(table[keys], values) else None


def _copy_unseen(tensor: Tensor) -> Tensor:
    with without_torch_function():
        return tensor.detach().clone()


def _holds_at_any_size(view: _View, units: Tensor, sizes: list[Any]) -> bool:
    """Of a reshape to given sizes. Unless the units are innermost, other lengths would move them to other channels."""
    spread = [axis for axis in range(units.dim()) if units.shape[axis] > 1 and units.diff(dim=axis).any()]
    inner = range(min(spread, default=0) + 1, units.dim())
    return view.is_last and not any(units.shape[axis] == 1 or sizes[axis : axis + 1] == [-1] for axis in inner)


class Dataflow(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.feeds: dict[nn.Module, list[Feed | None]] = defaultdict(list)  # for each call of a norm or a plain layer
        self.outputs: dict[nn.Module, list[Output]] = defaultdict(list)
        self.calls: Counter[nn.Module] = Counter()
        self.read_elsewhere: set[nn.Module] = set()  # modules whose tensors other code computes with
        self.given_more: set[nn.Module] = set()  # norms called with an activation, a skip or a mask
        self._views = WeakTensorKeyDictionary()
        self._owners: dict[int, nn.Module] = {}
        self._norms: set[nn.Module] = set()
        self._running: list[nn.Module] = []

    @contextlib.contextmanager
    def watching(self, model: nn.Module, norms: set[nn.Module]) -> Iterator[None]:
        self._norms = norms
        with contextlib.ExitStack() as stack:
            for module in model.modules():
                if module in norms or is_layer(module):
                    self._owners |= {id(tensor): module for tensor in (*module.parameters(), *module.buffers())}
                    stack.enter_context(module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True))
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
        for output in view.outputs:
            output.views.append(weakref.ref(tensor))

    def _begin(self, module: nn.Module, result: Tensor, axis: int, is_last: bool = False) -> None:
        self.outputs[module].append(output := Output(module, result.shape[axis], result.dim()))
        self._follow(result, _View((output,), axis, None, is_last))

    def _enter(self, module: Any, args: Any, kwargs: Any) -> None:
        self.calls[module] += 1
        self._running.append(module)
        if module not in self._norms and not is_plain_layer(module):
            return
        if len(args) > 1 or kwargs.keys() - {"input"}:
            self.given_more.add(module)
        x = args[0] if args else kwargs.get("input")
        view = self._find(x)
        with without_torch_function():
            self.feeds[module].append(view and self._feed(module, view, x))
        for output in view.outputs if view is not None else ():
            output.readers.append(module)

    def _feed(self, module: Any, view: _View, x: Tensor) -> Feed:
        axis = 1 if module in self._norms else x.dim() - 1 - len(getattr(module, "kernel_size", ()))
        if view.units is None or not 0 <= axis < x.dim():
            places = torch.arange(x.shape[axis], device="cpu") if axis == view.axis and view.units is None else None
        elif module in self._norms:
            places = _function_of(view.units, _indices_along(x, axis), sum(output.units for output in view.outputs))
        else:
            places = _function_of(_indices_along(x, axis), view.units, x.shape[axis])
        return Feed(view.outputs, places, view.depends_on_sizes)

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        self._running.pop()
        if module in self._norms and isinstance(result, Tensor) and result.dim() > 1:
            with without_torch_function():
                self._begin(module, result, 1)

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = function_name(function)
        result = function(*args, **kwargs)
        is_metadata = name in METADATA or (function.__name__ == "__get__" and not isinstance(result, Tensor))
        current: Any = self._running[-1] if self._running else None
        operands = tree_leaves((args, kwargs))
        for tensor in operands:
            owner = self._owners.get(id(tensor), current)
            # A layer's weight keeps its shape and dtype, but a norm's tensors go.
            if owner is not current and not (is_metadata and owner not in self._norms):
                self.read_elsewhere.add(owner)

        read = [] if is_metadata else args[:1] if name in LIKE_ANOTHER else operands
        views = [view for view in map(self._find, read) if view and current not in view.outputs[0].readers]
        if views and name in RESHAPES and args and result.dtype == args[0].dtype:
            self._follow(result, _reshaped(views[0], function, args, kwargs))
        elif (
            name in CONCATENATIONS
            and args
            and len(views) == len(args[0])
            and {x.dtype for x in args[0]} == {result.dtype}
        ):
            self._follow(result, _concatenated(views, function, args, kwargs))
        else:
            for output in (output for view in views for output in view.outputs):
                output.readers.append(None)

        if name in LINEAR_MAPS and current is not None and current not in self._norms:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            if given["weight"] is current.weight and given.get("bias") is current.bias:
                self._begin(current, result, result.dim() + 1 - current.weight.dim(), name == "linear")
        return result


def _reshaped(view: _View, function: Any, args: Any, kwargs: Any) -> _View:
    name, units = function_name(function), function(view.spelled_out(args[0]), *args[1:], **kwargs)
    sizes = [size for size in tree_leaves((args[1:], kwargs)) if isinstance(size, int)]
    is_flattened = units.dim() == 2 and len(units) == len(args[0]) and sizes[1:] == [-1]  # a layer's width then decides
    is_unsafe = name in _BY_SIZES and not is_flattened and not _holds_at_any_size(view, units, sizes)
    stays_last = view.is_last and name in (*_BY_SIZES, "flatten", "contiguous")
    return _View(view.outputs, view.axis, units, stays_last, view.depends_on_sizes or is_unsafe)


def _concatenated(views: list[_View], function: Any, args: Any, kwargs: Any) -> _View:
    outputs: list[Output] = []
    parts = []
    for view, x in zip(views, args[0], strict=True):
        parts.append(view.spelled_out(x) + sum(output.units for output in outputs))
        outputs += view.outputs
    return _View(
        tuple(outputs), 0, function(parts, *args[1:], **kwargs), False, any(view.depends_on_sizes for view in views)
    )
