"""Which memory autograd keeps, and which can be rebuilt from that.

The key is the storage, since a layer often saves a view of its input and not the tensor itself.
"""

import weakref
from collections.abc import Iterable

from torch import Tensor, UntypedStorage, nn

from normkit.internals import base_of, has_storage, is_sealed, seal, version_of
from normkit.memory.layout import Layout, fills_its_memory, is_ordinary
from normkit.memory.values import Constant, Kept, Rebuilt, Recipe, Slot, Source, Watch, alive

# In a run of residual blocks each sum is rebuilt from the one before, and backward then holds them all at once. So a
# chain ends with a tensor that is kept. The cost bounds the work, and the depth of the recursion.
LONGEST_CHAIN, HIGHEST_COST = 6, 32

# A recipe copies its small inputs, so it does not care whether a parameter is later sharded or a buffer updated.
SMALL, MOST_COPIED = 1 / 16, 1 / 4  # as shares of the size of its result: one input, and all copies together


class _Contents:
    """What is known of one storage, until it changes."""

    def __init__(self, version: int) -> None:
        self.version = version
        self.kept: list[weakref.ref[Kept]] = []
        self.wholes: list[tuple[weakref.ref[Kept], Layout]] = []  # those that fill the storage
        self.parts: dict[Layout, weakref.ref[Kept]] = {}
        self.holder: weakref.ref[Tensor] | None = None  # the tensor through which the program could change it
        self.rebuilt: Rebuilt | None = None
        self.is_sealed = False
        self.watch: Watch | None = None


def _cut(value: Kept | Rebuilt, whole: Layout, tensor: Tensor) -> Source:
    view = Layout.of(tensor)
    return Source(value) if view == whole else Source(value, view, whole)


class StorageTracker:
    def __init__(self) -> None:
        self._contents: weakref.WeakKeyDictionary[UntypedStorage, _Contents] = weakref.WeakKeyDictionary()
        self.step = 0  # the number of the function that is running
        self._exposed: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def _current(self, tensor: Tensor) -> _Contents | None:
        contents = self._contents.get(tensor.untyped_storage())
        return contents if contents is not None and contents.version == version_of(tensor) else None

    def note_kept(self, tensor: Tensor, kept: Kept) -> None:
        """A parameter is no source: it may have been sharded again by the time that a later layer needs it."""
        storage = tensor.untyped_storage()
        if storage not in self._exposed and not isinstance(base_of(tensor), nn.Parameter):
            contents = self._current(tensor)
            if contents is None:
                contents = self._contents[storage] = _Contents(version_of(tensor))
            contents.kept.append(reference := weakref.ref(kept))
            contents.holder = weakref.ref(base_of(tensor))
            if fills_its_memory(tensor):
                contents.wholes.append((reference, Layout.of(tensor)))
            else:
                contents.parts[Layout.of(tensor)] = reference

    def source_of(self, tensor: Tensor) -> Source | None:
        """How backward can have this tensor without any more memory being kept."""
        return self._source_of_ordinary(tensor) if is_ordinary(tensor) else None

    def _source_of_ordinary(self, tensor: Tensor) -> Source | None:
        contents = self._current(tensor)
        if contents is None:
            return None
        if contents.rebuilt is not None:
            layout = contents.rebuilt.layout
            return _cut(contents.rebuilt, layout, tensor) if layout.dtype is tensor.dtype else None
        for reference, layout in reversed(contents.wholes):
            if (kept := reference()) is not None and layout.dtype is tensor.dtype:
                return _cut(kept, layout, tensor)
        part = contents.parts.get(Layout.of(tensor))
        return None if part is None or (kept := part()) is None else Source(kept)

    def note_rebuilt(self, result: Tensor, recipe: Recipe, first: Source | None = None) -> None:
        """Does nothing unless the recipe's inputs will be at hand. `first` stands for one that was overwritten."""
        storage, size = result.untyped_storage(), result.nbytes
        sources: list[Source | Constant | None] = [] if first is None else [first]
        to_copy, budget = {}, MOST_COPIED * size
        for tensor in recipe.inputs[len(sources) :]:
            source = None
            if tensor is not None:
                if not is_ordinary(tensor) or tensor.untyped_storage() is storage:
                    return
                if tensor.nbytes <= SMALL * size or (source := self._source_of_ordinary(tensor)) is None:
                    to_copy[len(sources)], budget = tensor, budget - tensor.nbytes
                if budget < 0:
                    return
            sources.append(source)
        if not any(sources) or storage in self._exposed or not fills_its_memory(result):
            return
        for index, tensor in to_copy.items():
            sources[index] = Constant(tensor.detach().clone())
        rebuilt = Rebuilt(recipe, sources, result, self.step)
        if rebuilt.chain <= LONGEST_CHAIN and rebuilt.cost <= HIGHEST_COST:
            contents = self._contents[storage] = _Contents(version_of(result))
            contents.rebuilt = rebuilt
            seal(result)
            contents.is_sealed = is_sealed(result)

    def note_value(self, tensor: Tensor, rebuilt: Rebuilt) -> None:
        """For a tensor that the program never sees."""
        contents = self._contents[tensor.untyped_storage()] = _Contents(version_of(tensor))
        contents.rebuilt = rebuilt

    def check_seals(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Code that torch cannot see may have written into one. Gives those that can still be rebuilt."""
        intact = []
        for tensor in tensors:
            contents = self._contents.get(tensor.untyped_storage()) if has_storage(tensor) else None
            if contents is not None and contents.is_sealed:
                if is_sealed(tensor):
                    intact.append(tensor)
                else:
                    self.expose(tensor)
        return intact

    def settle(self) -> None:
        """At the end of the forward pass. The program may go on to change the tensors that it still holds.

        What one function has saved and another was computed from, torch may never read, so it would not raise.
        """
        for contents in list(self._contents.values()):
            for kept in alive(contents.kept) if contents.holder is not None and contents.holder() is not None else ():
                for dependent in alive(kept.dependents):
                    if dependent.step != kept.step:
                        dependent.pin()

    def release(self, slot: Slot, tensor: Tensor) -> bool:
        """Make the slot let go of the tensor if that can be rebuilt, and tell whether it can."""
        contents = self._current(tensor)
        if contents is None or contents.rebuilt is None or contents.rebuilt.layout.dtype is not tensor.dtype:
            return False
        contents.watch = contents.watch or Watch(tensor).release_memory()
        slot.redirect(_cut(contents.rebuilt, contents.rebuilt.layout, tensor), contents.watch)
        return True

    def before_change(self, tensor: Tensor) -> None:
        """Whatever would have been rebuilt from this memory is built while it still can be."""
        contents = self._contents.pop(tensor.untyped_storage(), None)
        if contents is not None and contents.version == version_of(tensor):
            for kept in alive(contents.kept):
                for dependent in alive(kept.dependents):
                    dependent.pin()

    def expose(self, tensor: Tensor) -> None:
        """From now on this memory can change unnoticed, so it is neither rebuilt nor rebuilt from."""
        contents, storage = self._current(tensor), tensor.untyped_storage()
        if contents is not None and contents.rebuilt is not None and contents.rebuilt.slots:
            whole = contents.rebuilt.layout
            real = Kept(tensor.new_empty(0, dtype=whole.dtype).set_(storage, 0, whole.shape, whole.strides))
            for slot in alive(list(contents.rebuilt.slots.values())):
                slot.redirect(slot.source._replace(value=real), slot.watch)
        self.before_change(tensor)
        self._exposed.add(storage)
