"""Following a forward pass, function by function."""

import contextlib
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from normkit import fallback, internals
from normkit.analysis.functions import TORCH_NORMS
from normkit.backends.observer import Observer
from normkit.internals import (
    base_of,
    is_any_autocast_enabled,
    is_inside_compile,
    is_watched,
    version_of,
    without_torch_function,
)
from normkit.memory import compact, norms, recipes, weights
from normkit.memory.layout import fills_its_memory, is_ordinary
from normkit.memory.recipes import COPIES, REPEATABLE, SAVING_NOTHING, Edge, Effect, Function, effect_of, tensors_among
from normkit.memory.storage import StorageTracker
from normkit.memory.values import Hooks, Kept, PlainSlot, Rebuilt, Slot, Source
from normkit.ops.saving import Saving
from normkit.spec.operands import PLAIN_TYPES

_REBUILT = REPEATABLE | COPIES | TORCH_NORMS.keys() | compact.DROPOUTS
_NEGLIGIBLE = 512  # for so many values that are followed, one may be passed over
_OUR_CALLS = "normkit.ops", "normkit.spec", "normkit.backends"


def _is_called_by_us() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__", "").startswith(_OUR_CALLS) for frame, _ in frames)


@internals.never_compile
def _read(slot: Slot | PlainSlot) -> Tensor:
    return slot.read()


class _Saves:
    """What one function saves. Only when it has returned is it known which of those tensors can be rebuilt.

    The hooks are in force for that one function. Whatever runs between two of them, such as someone's autograd function
    or a transform that forbids hooks, finds everything as usual.
    """

    def __init__(self, tracker: StorageTracker, outer_hooks: Hooks | None) -> None:
        self.tracker, self.outer_hooks = tracker, outer_hooks
        self.slots: list[tuple[Slot, Kept]] = []
        self.followed: list[tuple[Slot, Kept, Tensor]] = []  # those of ordinary tensors

    def _pack(self, tensor: Tensor) -> Slot | PlainSlot:
        with without_torch_function():
            if self.outer_hooks is None and (type(tensor) is nn.Parameter or tensor.dim() < 2):
                return PlainSlot(tensor)
            slot = Slot(kept := Kept(tensor, self.tracker.step))
            self.slots.append((slot, kept))
            if is_ordinary(tensor):
                self.followed.append((slot, kept, tensor))
            return slot

    def during(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(self._pack, _read):
            return function(*args, **kwargs)

    def unsettled(self) -> list[tuple[Slot, Kept, Tensor]]:
        """The slots that still hold their tensors, unless those have changed since."""
        return [
            (slot, kept, tensor)
            for slot, kept, tensor in self.followed
            if slot.source.value is kept and version_of(tensor) == kept.watch.version
        ]

    def __enter__(self) -> "_Saves":
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            with without_torch_function():
                for slot, _, tensor in self.unsettled():
                    self.tracker.release(slot, tensor)
                for slot, kept in self.slots:
                    slot.original = None
                    if self.outer_hooks is not None and (slot.source.value is kept or kept.dependents):
                        kept.hand_to(self.outer_hooks)
        finally:
            del self.slots, self.followed, self.tracker  # autograd holds on to `_pack`, and through it to these


class Recorder(Observer):
    """While it is on the stack of torch function modes, autograd saves recipes in place of tensors."""

    def __init__(self, owner: object, frame: FrameType | None) -> None:
        super().__init__()
        # An interrupted call leaves it on the stack, where it must not keep the model alive.
        self.owner, self._frame = id(owner), frame and (id(frame), frame.f_code)
        self.outer_hooks, self.tracker, self._casts = internals.saved_tensor_hooks(), StorageTracker(), weights.Casts()
        # By their ids: what torch would have returned as a view.
        self._not_views: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._launched: list[Tensor] = []
        self._unspent = 0  # the values that were followed, less `_NEGLIGIBLE` times those that were not
        self._expected: Kept | None = None  # the tracker holds it only weakly

    def is_abandoned(self, starting: FrameType | None = None) -> bool:
        """A `KeyboardInterrupt` leaves a module's call without running its hooks. A new frame may get its id."""
        if self._frame is None:
            return False
        (own, code), caller = self._frame, sys._getframe() if starting is None else starting.f_back
        while caller is not None and not (caller.f_code is code and id(caller) == own):
            caller = caller.f_back
        return caller is None

    def _is_in_charge(self) -> bool:
        """Hooks that came after it, such as a checkpoint's, get every tensor, as they expect."""
        return (
            internals.saved_tensor_hooks() == self.outer_hooks
            and internals.allows_saved_tensor_hooks()
            and not self.is_abandoned()
        )

    @internals.never_compile_alone
    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            is_dynamo_compiling()
            or (effect := effect_of(function)) is Effect.NONE
            or is_inside_compile()
            or is_watched()
        ):
            return function(*args, **kwargs)
        if types and function in _REBUILT and any(map(internals.has_say_in_functions, types)):
            return NotImplemented  # the subclass goes first, and what it asks of torch comes back here

        if function is torch.batch_norm_elemt and internals.is_inside_autograd_function() and not kwargs:
            return self._synchronized_batch_norm(*args)

        is_in_place = effect is Effect.OVERWRITES or bool(kwargs.get("inplace"))
        overwritten, self.tracker.step = None, self.tracker.step + 1
        with without_torch_function():
            given = tensors_among((*args, *kwargs.values()) if kwargs else args)
            sealed = [] if effect is Effect.EXPOSES else self.tracker.check_seals(given)
            if is_in_place or effect is Effect.EXPOSES or "out" in kwargs:
                overwritten = self._prepare(effect, is_in_place, args, kwargs)
            if is_in_place and given and self._not_views.pop(id(given[0]), None) is not None:
                internals.gradient_hooks_of(given[0]).clear()  # when a view is overwritten, torch drops them too
            is_followed = self._is_worth_following(given)
        if function in weights.MULTIPLYING and is_any_autocast_enabled() and torch.is_grad_enabled():
            result = self._multiply(function, args, kwargs, given)
        elif is_followed:
            result = self._record(function, args, kwargs, given, is_in_place, overwritten)
        else:
            result = function(*args, **kwargs)
        if sealed:
            self._seal_again(sealed)
        return result

    def _is_worth_following(self, given: list[Tensor]) -> bool:
        """Following a function takes some 40 µs. Not, then, if it saves nothing, or next to nothing beside the rest."""
        values, needs_grad = 0, False
        for tensor in given:
            needs_grad = needs_grad or tensor.requires_grad
            values += 0 if type(tensor) is nn.Parameter else tensor.numel()
        if needs_grad and 0 < values * _NEGLIGIBLE <= self._unspent:
            self._unspent -= values * _NEGLIGIBLE
            return False
        self._unspent += values * needs_grad
        return needs_grad

    def _seal_again(self, tensors: list[Tensor]) -> None:
        """Some operators ask for a pointer to write through, only to read."""
        with without_torch_function():
            for tensor in tensors:
                if not internals.is_sealed(tensor):
                    internals.seal(tensor)

    def _multiply(self, function: Function, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        with without_torch_function():
            is_plain = all(type(tensor) in PLAIN_TYPES for tensor in given) and not self.is_abandoned()
            large = {id(value): value for value in args if is_plain and weights.would_be_cast(value)}
            copies = {key: self._casts.copy_of(weight) for key, weight in large.items()}
            for key, copy in copies.items() if self._is_in_charge() else ():
                self.tracker.note_value(copy, weights.WeightCopy(large[key], copy))
        try:
            args = [copies.get(id(value), value) for value in args]
            return self._record(function, args, kwargs, [*given, *copies.values()], False, None)
        finally:
            with without_torch_function():
                for key, copy in copies.items():
                    self._casts.after_use(large[key], copy)

    def _record(
        self, function: Function, args: Any, kwargs: Any, given: list[Tensor], is_in_place: bool, overwritten: Any
    ) -> Any:
        if not (torch.is_grad_enabled() and self._is_in_charge()):
            return function(*args, **kwargs)
        can_repeat = function in _REBUILT and "out" not in kwargs and (overwritten or not is_in_place)
        if function in SAVING_NOTHING:
            result = function(*args, **kwargs)
            with without_torch_function():
                if can_repeat and is_ordinary(result) and result.grad_fn is not None:
                    self._note_result(function, args, kwargs, result, None)
            return result
        with _Saves(self.tracker, self.outer_hooks) as saves:
            result = saves.during(function, *args, **kwargs)
            with without_torch_function():
                if saves.followed and (function in compact.DROPOUTS or function in compact.MAX_POOLS):
                    self._note_compact(function, args, kwargs, saves, None if is_in_place else result)
                if saves.followed:
                    self._note_saved(saves, result, [] if is_in_place else given, overwritten)
                if (
                    can_repeat
                    and function not in compact.DROPOUTS
                    and is_ordinary(result)
                    and result.grad_fn is not None
                ):
                    self._note_result(function, args, kwargs, result, overwritten and overwritten[0])
                    if function is F.instance_norm:
                        result = norms.apart_from_its_base(result)
                        self._not_views[id(result)] = result
        return result

    def _note_compact(self, function: Function, args: Any, kwargs: Any, saves: _Saves, result: Tensor | None) -> None:
        x, rate = args[0] if args else kwargs["input"], args[1] if len(args) > 1 else kwargs.get("p", 0.5)
        for _, _, tensor in saves.followed:
            if tensor.requires_grad or not fills_its_memory(tensor):
                continue
            if function in compact.MAX_POOLS and tensor.dtype is torch.int64:
                recipe, narrow = compact.of_indices(tensor, x, compact.MAX_POOLS[function])
                self.tracker.note_value(tensor, Rebuilt(recipe, [narrow], tensor))
            elif function in compact.DROPOUTS and tensor.shape == x.shape and 0 < rate < 1:
                recipe, bits = compact.of_mask(tensor, rate)
                self.tracker.note_value(tensor, Rebuilt(recipe, [bits], tensor))
                if result is not None and is_ordinary(result):
                    self.tracker.note_rebuilt(result, compact.dropping(x, tensor, rate))

    def launching(self, operands: Any) -> None:
        if not is_inside_compile():
            with without_torch_function():
                self.tracker.step += 1
                self._launched = self.tracker.check_seals(tensors_among([*operands.values()]))

    def _expect(self, tensor: Tensor) -> bool:
        """Count it as kept already. Under other hooks that would hold it on the device, so there it does not."""
        if not (self.outer_hooks is None and self._is_in_charge() and is_ordinary(tensor) and tensor.requires_grad):
            return False
        self._expected = Kept(tensor, self.tracker.step)
        self.tracker.note_kept(tensor, self._expected)
        return True

    def _synchronized_batch_norm(self, x: Tensor, *rest: Any) -> Tensor:
        """The last step of torch's SyncBatchNorm, whose autograd function goes on to keep x without our seeing it."""
        y = torch.batch_norm_elemt(x, *rest)
        with without_torch_function():
            if self._expect(x):
                self.tracker.note_rebuilt(y, recipes.repeating(torch.batch_norm_elemt, (x, *rest), {}))
        return y

    def _prepare(self, effect: Effect, is_in_place: bool, args: Any, kwargs: Any) -> tuple[Source, Edge] | None:
        """Before memory changes. Gives what is about to be overwritten, if that can be rebuilt."""
        if effect is Effect.EXPOSES:
            # Our own checks and kernels look at addresses too, but change no input.
            if not _is_called_by_us():
                for tensor in filter(is_ordinary, tensors_among((*args, *kwargs.values()))):
                    self.tracker.expose(tensor)
            return None
        target = args[0] if args and is_in_place else kwargs.get("out")
        source = self.tracker.source_of(target) if is_in_place else None
        for tensor in filter(is_ordinary, tensors_among([target])):
            self.tracker.before_change(tensor)
        return None if source is None or isinstance(source.value, Kept) else (source, recipes.edge_of(target))

    def _note_saved(
        self, saves: _Saves, result: Any, arguments: Sequence[Any], overwritten: tuple[Source, Edge] | None = None
    ) -> None:
        """Each saved tensor is rebuilt, or is a copy of an argument that is at hand, or else is kept."""
        given = tensors_among(arguments)
        for slot, kept, tensor in saves.unsettled():
            if self.tracker.release(slot, tensor):
                continue
            whole = base_of(tensor)
            if whole.grad_fn is not None and not any(whole is base_of(argument) for argument in given):
                if overwritten is not None:
                    is_its_clone = whole is tensor and tensor.dtype is result.dtype and tensor.shape == result.shape
                    if is_its_clone and recipes.copied_from(tensor, [overwritten[1]]) is not None:
                        slot.redirect(overwritten[0], None)
                        continue
                elif (index := recipes.copied_from(whole, [*map(recipes.edge_of, given)])) is not None:
                    if recipe := recipes.copying(given[index], whole):
                        self.tracker.note_rebuilt(whole, recipe)
                    if self.tracker.release(slot, tensor):
                        continue
            self.tracker.note_kept(tensor, kept)

    def _note_result(self, function: Function, args: Any, kwargs: Any, result: Tensor, first: Source | None) -> None:
        if (norm := TORCH_NORMS.get(function)) is not None:
            for tensor, recipe in norms.BY_METHOD[norm.method](result, **norm.bind(args, kwargs) or {}):
                self.tracker.note_rebuilt(tensor, recipe)
        elif function in REPEATABLE:
            self.tracker.note_rebuilt(result, recipes.repeating(function, args, kwargs), first)
        elif args and is_ordinary(args[0]) and (copy := recipes.copying(args[0], result)):
            self.tracker.note_rebuilt(result, copy)

    def attaching(self, attach: Callable[..., Any], call: tuple[Any, ...], *tensors: Tensor) -> Any:
        self._seal_again(self._launched)
        self._launched = []
        if is_inside_compile() or not self._is_in_charge():
            return attach(call, *tensors)
        with without_torch_function(), _Saves(self.tracker, self.outer_hooks) as saves:
            attached = saves.during(attach, call, *tensors)
            self._note_saved(saves, None, ())
            for tensor, recipe in norms.of_kernel(*call[:3]) if isinstance(call[0], Saving) else ():
                self.tracker.note_rebuilt(tensor, recipe)
        return attached


@internals.never_compile_alone
def start(owner: object, frame: FrameType | None) -> None:
    """Record until `stop(owner)`, or until `frame` has ended, unless there is nothing to gain or no way to be sure."""
    if is_inside_compile() or fallback.why_off("save_memory"):
        return
    for mode in internals.function_modes():
        if isinstance(mode, Recorder) and mode.is_abandoned(frame):
            internals.remove_function_mode(mode)
    if not torch.is_grad_enabled() or is_watched():
        return
    hooks = internals.saved_tensor_hooks()
    for mode in internals.function_modes():
        # A mode below ours could give a function another meaning, and would be gone when backward repeats the call.
        is_harmless = internals.only_sets_device(mode) or (isinstance(mode, Observer) and mode.only_looks)
        if mode.outer_hooks == hooks if isinstance(mode, Recorder) else not is_harmless:
            return
    if hooks is None or not internals.open_checkpoints():
        weights.watch_optimizers()
        Recorder(owner, frame).__enter__()


@internals.never_compile_alone
def stop(owner: object) -> None:
    if not is_inside_compile():
        for mode in internals.function_modes():
            if isinstance(mode, Recorder) and mode.owner == id(owner):
                with without_torch_function():
                    mode.tracker.settle()
                internals.remove_function_mode(mode)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Saves memory in whatever the block, or the function that it decorates, runs."""
    start(owner := object(), None)
    try:
        yield
    finally:
        stop(owner)
