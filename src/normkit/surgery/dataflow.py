"""Watching one real forward pass to learn which convolution or linear layer feeds which norm."""

import contextlib
import dataclasses
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normkit.internals import tree_leaves
from normkit.state import LINEAR_LAYERS

_LINEAR_MAPS = (F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_METADATA = ("__get__", "__len__", "size", "dim", "numel", "stride", "is_contiguous", "is_floating_point")


@dataclasses.dataclass
class Output:
    """The result of one call of a layer: exactly its weight applied, plus its bias."""

    layer: nn.Module
    tensor: "weakref.ref[Tensor]"
    channels_first: bool
    readers: list[nn.Module | None] = dataclasses.field(default_factory=list)  # norms; None for anything else


class Dataflow(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[nn.Module, list[Output | None]] = defaultdict(list)  # for each call of a norm
        self.outputs: dict[nn.Module, list[Output]] = defaultdict(list)
        self.calls: Counter[nn.Module] = Counter()
        self.read_elsewhere: set[nn.Module] = set()  # modules whose tensors other code computes with
        self.given_more: set[nn.Module] = set()  # norms called with an activation, a skip or a mask
        self._live: dict[int, Output] = {}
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
            with self:
                yield
        for outputs in self.outputs.values():
            for output in outputs:
                if output.tensor() is not None:  # returned, or stored somewhere
                    output.readers.append(None)

    def _find(self, tensor: Any) -> Output | None:
        output = self._live.get(id(tensor))
        return output if output is not None and output.tensor() is tensor else None

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.calls[module] += 1
        self._running.append(module)

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def _enter_norm(self, norm: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.append(norm)
        if len(args) > 1 or kwargs:
            self.given_more.add(norm)
        self.sources[norm].append(source := self._find(args[0]) if args else None)
        if source is not None:
            source.readers.append(norm)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_metadata = getattr(function, "__name__", "") in _METADATA and not isinstance(result, Tensor)
        current: Any = self._running[-1] if self._running else None
        for tensor in tree_leaves((args, kwargs)):
            output, owner = self._find(tensor), self._owners.get(id(tensor), current)
            if output is not None and not is_metadata and current not in output.readers:
                output.readers.append(None)
            # A layer's weight keeps its shape and dtype, but a norm's tensors go.
            if owner is not current and not (is_metadata and isinstance(owner, LINEAR_LAYERS)):
                self.read_elsewhere.add(owner)
        if function in _LINEAR_MAPS and isinstance(current, LINEAR_LAYERS):
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
            if given["weight"] is current.weight and given.get("bias") is current.bias:
                output = Output(current, weakref.ref(result), result.dim() == current.weight.dim())
                self._live[id(result)] = output
                self.outputs[current].append(output)
        return result
