"""Following each sample's length through a forward pass, so that it gets what it would get without its padding.

A tensor carries its lengths in an attribute, which Dynamo can follow too. `length_rules` says what each function does.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normkit import internals
from normkit.analysis.blocks import AROUND, Block
from normkit.analysis.functions import function_name
from normkit.analysis.recognize import Found
from normkit.analysis.watcher import NormCall
from normkit.errors import ArgumentError
from normkit.private import constant_when_compiled
from normkit.statistics import length_rules
from normkit.statistics.length_rules import Track, carrying, the_only, tracks_of


class Lengths(Block):
    stage = AROUND

    def __init__(self, model: nn.Module, norms: list[Found], lengths: Tensor | Sequence[int], axis: int | None) -> None:
        # A kernel is none of torch's functions, so the lengths are handed past normkit's layers.
        ours = [found for found in norms if found.name and type(found.module).__module__.startswith("normkit.")]
        super().__init__("masked", [Found("", type(model).__name__, model, None, ""), *ours])
        self.lengths, self.axis = _checked(lengths), axis

    def around(self, found: Found, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if found.name:
            result = forward(*args, **kwargs)
            length_rules.inherit([*args, *kwargs.values()], result)
            return result
        self.prepare_for_repeats(found)
        if torch.compiler.is_dynamo_compiling():
            _show_padding_to_modes()
        given = [*args, *kwargs.values()]
        first = next((value for value in given if isinstance(value, Tensor) and value.dim() > 1), None)
        if first is None or first.shape[0] != self.lengths.shape[0]:
            got = "none" if first is None else f"one of shape {tuple(first.shape)}"
            raise ArgumentError(
                f"lengths= needs an argument of {self.lengths.shape[0]} samples, and the model got {got}"
            )
        x = carrying(first.view_as(first), self._tracks_for(first))  # the caller's own tensor stays as it is
        is_repeat = not torch.compiler.is_compiling() and any(
            isinstance(mode, _Following) for mode in internals.function_modes()
        )
        with contextlib.nullcontext() if is_repeat else _Following(self):
            args = tuple(x if value is first else value for value in args)
            return forward(*args, **{name: x if value is first else value for name, value in kwargs.items()})

    def _tracks_for(self, x: Tensor) -> list[Track]:
        """One for each axis that could be time. The first layers show which of them hold channels."""
        if self.axis is not None and (not -x.dim() < self.axis < x.dim() or self.axis == 0):
            raise ArgumentError(f"axis={self.axis} is no axis after the batch in an input of shape {tuple(x.shape)}")
        axes = [self.axis % x.dim()] if self.axis is not None else [a for a in range(1, x.dim()) if x.shape[a] > 1]
        axes, lengths = axes or [x.dim() - 1], self.lengths.to(x.device)
        if torch.compiler.is_compiling():  # a graph must serve any lengths
            internals.assert_when_run((lengths <= max(x.shape[a] for a in axes)).all(), "a length exceeds the input")
            return [Track(0, axis, lengths) for axis in axes]
        longest = int(self.lengths.max())
        if all(x.shape[axis] < longest for axis in axes):
            raise ArgumentError(f"a length of {longest} exceeds the input, whose shape is {tuple(x.shape)}")
        return [Track(0, axis, lengths, (), x.shape[axis] == longest) for axis in axes if x.shape[axis] >= longest]

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        with self.applied(), _Following(self):
            yield


@constant_when_compiled
def _show_padding_to_modes() -> None:
    """Dynamo would inline `F.pad` down to an operator that it shows to no mode."""
    torch.compiler.allow_in_graph(nn.functional.pad)


def _checked(given: Tensor | Sequence[int]) -> Tensor:
    lengths = torch.as_tensor(given)
    if lengths.dim() != 1 or not len(lengths) or lengths.is_floating_point() or lengths.dtype is torch.bool:
        raise ArgumentError(
            f"lengths must hold one integer for each sample, got {lengths.dtype} {tuple(lengths.shape)}"
        )
    if (lengths < 0).any():
        raise ArgumentError(f"lengths must not be negative, got {int(lengths.min())}")
    return lengths.to(torch.int64, copy=True)


class _Following(TorchFunctionMode):
    def __init__(self, block: Lengths) -> None:
        super().__init__()
        self.block = block

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, rule = kwargs or {}, length_rules.RULES.get(function_name(function))
        if rule is None or not args or not tracks_of(args[0]):
            result = function(*args, **kwargs)
            if function_name(function) not in length_rules.REORDERING:
                length_rules.inherit([*args, *kwargs.values()], result)
            return result
        if not torch.compiler.is_compiling():
            if self.block.is_in_reentrant_checkpoint():
                raise ArgumentError(
                    "lengths= cannot be followed through a reentrant checkpoint; use use_reentrant=False"
                )
            internals.repeat_checkpoints_within(self.block.repeating)
        return rule(function, args[0], args[1:], kwargs)


def lies_along(x: Tensor, axes: Iterable[int]) -> bool:
    """Whether time is certainly one of these axes."""
    tracks, among = tracks_of(x), list(axes)
    return bool(tracks) and all(track.time in among for track in tracks)


def mask_for(name: str, call: NormCall) -> Tensor | None:
    """The mask of a norm's call, whose result will carry the lengths on. None if its input has no positions."""
    x = call.arguments["input"]
    tracks = [track for track in tracks_of(x) if track.time != 1 and track.batch != 1]
    if not tracks and (length_rules.is_pooled(x) or (x.dim() == 2 and not call.uses_input)):
        return None
    if not tracks:
        raise ArgumentError(
            f"the lengths could not be followed to the positions of {name}, whose input has shape {tuple(x.shape)}; "
            "give masks in place of lengths=, or leave the layer out with only="
        )
    track = the_only(tracks, x)
    call.arguments["input"] = carrying(x.view_as(x), [])  # the norm's own reductions have the mask already
    # Dynamo sets attributes only on a tensor that it has just seen made.
    call.finish = lambda y: carrying(y.view_as(y) if torch.compiler.is_compiling() else y, [track])
    return track.valid(x).squeeze(1).expand(x.shape[0], *x.shape[2:])
