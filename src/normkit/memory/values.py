"""What backward reads: tensors that are kept, tensors that are rebuilt, and the slots through which autograd asks."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from normkit import internals
from normkit.internals import current_backward_pass, version_of
from normkit.memory.layout import Layout, is_ordinary

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # someone else's pack and unpack
Item = TypeVar("Item")


class Watch:
    """Notices a change in place, which autograd itself stops checking once a saved tensor goes through hooks."""

    __slots__ = "counter", "version"

    def __init__(self, tensor: Tensor) -> None:
        self.counter, self.version = tensor, version_of(tensor)

    def release_memory(self) -> "Watch":
        self.counter = self.counter.detach()
        self.counter.data = self.counter.new_empty(0)  # it goes on sharing the count of changes
        return self

    def check(self) -> None:
        if version_of(self.counter) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self.counter.dtype} tensor is at version {version_of(self.counter)}; expected version "
                f"{self.version} instead. torch.autograd.set_detect_anomaly(True) shows which operation saved it."
            )


def _without_node(tensor: Tensor) -> Tensor:
    """An output would hold its own node. A leaf stays itself, since sharding tools swap a parameter's `data`."""
    return tensor if tensor.grad_fn is None else tensor.detach()


class PlainSlot(Watch):
    """What autograd stores in place of a parameter or of statistics, which nothing is gained by following."""

    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(_without_node(tensor))

    def read(self) -> Tensor:
        self.check()
        return self.counter


class Constant(NamedTuple):
    """A recipe's own copy of a small input."""

    tensor: Tensor

    def load(self) -> Tensor:
        return self.tensor


def alive(references: Iterable["weakref.ref[Item]"]) -> list[Item]:
    """A list of weak references costs a fraction of a `WeakSet`, and every saved tensor has two."""
    return [item for reference in references if (item := reference()) is not None]


class Value:
    """The contents of a tensor at one time. Once fetched, they stay until each of its slots has been read."""

    cost = 0  # the passes that it takes to rebuild
    chain = 0  # the most saved tensors that are rebuilt one from the other on the way

    def __init__(self) -> None:
        self.slots: dict[int, weakref.ref[Slot]] = {}  # by their ids, while they live
        self.fetched: tuple[Tensor, Any] | None = None
        self._reads = -1, 0  # a backward pass, and how many of the slots it has read

    def fetch(self) -> Tensor:
        raise NotImplementedError

    def count_read(self, backward_pass: int) -> None:
        self._reads = backward_pass, 1 + self._reads[1] * (self._reads[0] == backward_pass)

    def load(self) -> Tensor:
        backward_pass, fetched = current_backward_pass(), self.fetched
        is_at_hand = fetched is not None and fetched[1] == _state_of(fetched[0])
        tensor = fetched[0] if fetched is not None and is_at_hand else self.fetch()
        if backward_pass == -1 or self._reads[1] * (self._reads[0] == backward_pass) >= len(self.slots):
            self.fetched = None
        elif not is_at_hand:
            self.fetched = tensor, _state_of(tensor)
            internals.after_this_backward_pass(functools.partial(_forget, weakref.ref(self)))
        return tensor

    def lose(self, slot: "Slot") -> None:
        del self.slots[id(slot)]
        if slot.last_read == self._reads[0] != -1:
            self._reads = self._reads[0], self._reads[1] - 1


def _state_of(tensor: Tensor) -> Any:
    """A tensor serves again unless a backward function has changed it, or another stream may still be writing it."""
    return version_of(tensor), torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


def _forget(reference: "weakref.ref[Value]") -> None:
    """A pass that covers only part of a graph leaves slots unread."""
    if (value := reference()) is not None:
        value.fetched = None


class Kept(Value):
    """A tensor that stays in memory, or wherever someone else's hooks put it."""

    def __init__(self, tensor: Tensor, step: int = -1) -> None:
        super().__init__()
        self.held: Any = _without_node(tensor)
        self.watch = Watch(self.held)
        self.unpack: Callable[[Any], Tensor] | None = None
        self.memory: weakref.ref[torch.UntypedStorage] | None = None
        self.dependents: list[weakref.ref[Rebuilt]] = []
        self.step = step  # the number of the function that saved it

    def hand_to(self, hooks: Hooks) -> None:
        pack, self.unpack = hooks
        if is_ordinary(self.held):
            self.memory = weakref.ref(self.held.untyped_storage())
            self.watch.release_memory()
        else:
            self.watch = Watch(torch.empty(0))
        with torch.no_grad():
            self.held = pack(self.held)

    def fetch(self) -> Tensor:
        assert self.unpack is not None
        tensor = self.unpack(self.held)
        # A copy is safe from any change to the original.
        if self.memory is not None and is_ordinary(tensor) and tensor.untyped_storage() is self.memory():
            self.watch.check()
        return tensor

    def load(self) -> Tensor:
        if self.unpack is not None:
            return super().load()
        self.watch.check()
        return self.held


class Source(NamedTuple):
    """A value, or a view of it."""

    value: Value
    view: Layout | None = None
    whole: Layout | None = None  # with `view`: the layout that it is cut from

    def load(self) -> Tensor:
        tensor = self.value.load()
        if self.view is None or self.whole is None:
            return tensor
        return self.whole.arranged(tensor).as_strided(self.view.shape, self.view.strides, self.view.offset)


class Recipe(NamedTuple):
    """`function(*inputs)` gives a tensor's elements again, in new memory."""

    function: Callable[..., Tensor]
    inputs: Sequence[Tensor | None]
    in_place: Callable[..., Tensor] | None = None  # does the same in the memory of the first input


_NOTHING_TO_DO = contextlib.nullcontext()
_has_autocast = functools.cache(torch.amp.is_autocast_available)


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    is_on = _has_autocast(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


class Rebuilt(Value):
    """A tensor that is made again when backward needs it."""

    def __init__(
        self, recipe: Recipe, sources: Sequence[Source | Constant | None], like: Tensor, step: int = -1
    ) -> None:
        super().__init__()
        self.step = step  # the number of the function that made it
        self.function, self.in_place, self.sources = recipe.function, recipe.in_place, sources
        self.layout, self.device_type = Layout.of(like), like.device.type
        self.autocast = _autocast_dtype(self.device_type)
        self.pinned: Kept | None = None
        for value in [source.value for source in sources if isinstance(source, Source)]:
            if isinstance(value, Kept):
                value.dependents.append(weakref.ref(self))
            else:
                self.cost, self.chain = self.cost + value.cost, max(self.chain, value.chain + bool(value.slots))
        self.cost += 1

    def pin(self) -> None:
        """Build it now and for good, before one of its sources changes."""
        if self.pinned is None:
            self.pinned, self.sources = Kept(self.fetch()), ()

    def is_private(self) -> bool:
        """Whether `load` would give memory that nothing else can see."""
        return not self.slots and self.fetched is None and self.pinned is None

    def _same_autocast(self) -> contextlib.AbstractContextManager[Any]:
        if _autocast_dtype(self.device_type) == self.autocast:
            return _NOTHING_TO_DO
        return torch.autocast(self.device_type, self.autocast, enabled=self.autocast is not None, cache_enabled=False)

    def fetch(self) -> Tensor:
        if self.pinned is not None:
            return self.pinned.load()
        first = getattr(self.sources[0], "value", None)
        can_overwrite = isinstance(first, Rebuilt) and first.is_private()
        function = self.in_place if self.in_place is not None and can_overwrite else self.function
        with torch.no_grad() if torch.is_grad_enabled() else _NOTHING_TO_DO:
            inputs = [source and source.load() for source in self.sources]
            with self._same_autocast():
                built = function(*inputs)
            return self.layout.arranged(built)


class Slot:
    """What autograd stores in place of one saved tensor."""

    __slots__ = "__weakref__", "last_read", "original", "source", "watch"

    def __init__(self, kept: Kept) -> None:
        self.source, self.last_read = Source(kept), -1
        self.original: Kept | None = kept  # until the function that saves it has been dealt with
        self.watch: Watch | None = None
        kept.slots[id(self)] = weakref.ref(self)

    def __del__(self) -> None:
        self.source.value.lose(self)

    def redirect(self, source: Source, watch: Watch | None) -> None:
        self.source.value.lose(self)
        self.source, self.watch = source, watch
        source.value.slots[id(self)] = weakref.ref(self)

    def read(self) -> Tensor:
        if torch.is_inference_mode_enabled():  # whose tensors would count no changes
            with torch.inference_mode(False), torch.no_grad():
                return self.read()
        with internals.without_torch_function():
            if self.original is not None:
                return self.original.load()
            if self.watch is not None:
                self.watch.check()
            if self.last_read != (backward_pass := current_backward_pass()):
                self.last_read = backward_pass
                self.source.value.count_read(backward_pass)
            return self.source.load()
