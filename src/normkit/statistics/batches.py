"""Turning a loader's batch into a model's arguments, without dropping anything that the forward could use."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import Parameter
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from normkit.errors import ArgumentError
from normkit.internals import tree_leaves, tree_map_only
from normkit.state import Example, Snapshot, tensors_in

_MOST_BYTES_KEPT, _BYTES_OF_A_BATCH = 2**26, 2**10  # the latter for its Python objects
_LABELS = {"label", "labels", "target", "targets", "y"}
_ADVICE = "Pass inputs=, a function from a batch to the model's arguments, such as inputs=lambda batch: batch[0]"


class Feeder:
    """Runs a model on each batch that it is given."""

    def __init__(self, model: nn.Module, inputs: Callable[[Any], Any] | None) -> None:
        self._model, self._inputs = model, inputs
        self._parameters: list[Parameter] | None = None  # of the forward that gets the batch in the end
        tensors = (*model.parameters(), *model.buffers())
        self._device = next((tensor.device for tensor in tensors if not tensor.is_meta), None)

    def example(self, batch: Any) -> Example:
        example = Example.of(batch if self._inputs is None else self._inputs(batch))
        if self._inputs is None:
            if self._parameters is None:
                self._parameters = _parameters_of(_receiver(self._model, example))
            if {*getattr(batch, "_fields", [None])} <= {parameter.name for parameter in self._parameters}:
                batch = batch._asdict()  # a named tuple whose names fit
            example = (_by_name if isinstance(batch, Mapping) else _by_position)(self._parameters, batch)
        return Example(*tree_map_only(Tensor, lambda tensor: tensor.to(self._device), tuple(example)))

    @contextlib.contextmanager
    def explaining(self, batch: Any, is_first: bool) -> Iterator[None]:
        """If the first batch fails and could have been read in another way, that is the likely cause."""
        try:
            yield
        except Exception as error:
            if not is_first or self._inputs or isinstance(batch, Tensor) or isinstance(error, torch.OutOfMemoryError):
                raise
            raise ArgumentError(f"the model fails on the first batch, as it was read: {error}. {_ADVICE}") from error


class Replay:
    """Batches that can be read again. Those of an iterator are kept for that, unless they are too many."""

    def __init__(self, source: Iterable[Any]) -> None:
        self.source = source

    def read(self, again: bool) -> Iterator[Any]:
        if not (again and isinstance(self.source, Iterator)):
            yield from self.source
            return
        kept, size = [], 0
        for batch in self.source:
            size += _BYTES_OF_A_BATCH + sum(tensor.nbytes for tensor in tensors_in(batch))
            if size <= _MOST_BYTES_KEPT:  # as a copy, since the iterator may fill the same tensors again
                kept.append(tree_map_only(Tensor, Tensor.clone, batch))
            else:
                kept.clear()
            yield batch
        self.source = kept


def _parameters_of(module: nn.Module) -> list[Parameter]:
    if isinstance(module, torch.jit.ScriptModule):  # it has no signature
        return [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
    return list(inspect.signature(module.forward).parameters.values())


def _has(parameters: list[Parameter], kind: Any) -> bool:
    return any(parameter.kind is kind for parameter in parameters)


def _outermost_with_signature(module: nn.Module) -> Iterator[nn.Module]:
    if _has(_parameters_of(module), Parameter.VAR_POSITIONAL):
        for child in module.children():
            yield from _outermost_with_signature(child)
    else:
        yield module


class _Reached(BaseException):
    """Ends a trial call. Its arguments are a module and what that was called with."""


def _receiver(model: nn.Module, example: Example) -> nn.Module:
    """The module to which a wrapper, such as `AveragedModel` or PEFT's, hands its `*args` unchanged. Else the model."""
    inner = list(_outermost_with_signature(model))
    if inner in ([], [model]):
        return model

    def stand_in(module: nn.Module) -> Callable[..., NoReturn]:
        def forward(*args: Any, **kwargs: Any) -> NoReturn:
            raise _Reached(module, args, kwargs)

        return forward

    snapshot, receiver = Snapshot(model), model
    try:
        for module in inner:
            vars(module)["forward"] = stand_in(module)
        model(*example.args, **example.kwargs)
    except _Reached as reached:
        module, args, kwargs = reached.args
        if [*map(id, args)] == [*map(id, example.args)] and example.kwargs.keys() <= kwargs.keys():
            receiver = module
    except Exception:  # the real call will show it
        pass
    finally:
        snapshot.restore()
    return receiver


def _are_classes(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.int64 and item.dim() == 1


def _is_named(parameter: Parameter) -> bool:
    return parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def _could_take(parameter: Parameter, item: Any) -> bool:
    """A switch takes no tensor, and `**kwargs` no class labels."""
    if parameter.kind is Parameter.VAR_KEYWORD:
        return not _are_classes(item)
    is_switch = type(parameter.default) in (bool, str) or parameter.annotation in (bool, bool | None, "bool | None")
    return not (is_switch and isinstance(item, Tensor))


def _refuse(what: str, takers: list[Parameter]) -> NoReturn:
    names = " or ".join(f"`{parameter.name}`" for parameter in takers)
    raise ArgumentError(f"the batch is ambiguous: {what} could be meant for the forward's {names}. {_ADVICE}")


def _by_position(parameters: list[Parameter], batch: Any) -> Example:
    items = Example.of(batch).args
    positional = [parameter for parameter in parameters if parameter.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    required = max(1, sum(parameter.default is Parameter.empty for parameter in positional))
    rest = items[required:]
    if not rest or _has(parameters, Parameter.VAR_POSITIONAL):
        return Example(items, {})
    first = positional[0] if positional else None
    wants_several = first and (
        first.name == "batch" or re.search(r"(?i)(list|tuple|sequence)\[", str(first.annotation))
    )
    if required == 1 and first is not None and wants_several and isinstance(items[0], Tensor):
        _refuse("all of it, or its first item,", [first])

    optional = [parameter for parameter in parameters if parameter not in positional[:required]]
    takers = [parameter for parameter in optional if any(_could_take(parameter, item) for item in rest)]
    if not takers:
        return Example(items[:required], {})
    places = list(zip(positional[required:], rest, strict=False))
    if len(places) == len(rest) and all(_could_take(*place) for place in places):
        # A tuple holds arguments, but a list is a DataLoader's, which knows nothing of the forward.
        is_call = isinstance(batch, tuple) and not _are_classes(rest[-1])
        is_labelled = len(rest) == 1 and places[0][0].name in _LABELS and (_are_classes(rest[0]) or len(takers) == 1)
        if is_call or is_labelled:
            return Example(items, {})
    _refuse(f"what follows its first {'item' if required == 1 else f'{required} items'}", takers)


def _by_name(parameters: list[Parameter], batch: Mapping[str, Any]) -> Example:
    named = [parameter for parameter in parameters if _is_named(parameter)]
    accepted = {parameter.name: batch[parameter.name] for parameter in named if parameter.name in batch}
    takes_any = _has(parameters, Parameter.VAR_KEYWORD)
    lacks_first = bool(named) and named[0].name not in batch and named[0].default is Parameter.empty
    if lacks_first or not (accepted or takes_any):
        return Example((batch,), {})  # the forward takes the dict itself
    if takes_any:
        return Example((), dict(batch))
    for key, item in batch.items():
        takers = [p for p in named if p.name not in accepted and _could_take(p, item)]
        if key in _LABELS:  # a conditional model takes them under another name
            takers = [p for p in takers if p.name in _LABELS or "label" in p.name or "class" in p.name]
        is_data = not all(isinstance(leaf, str | None) for leaf in tree_leaves(item))
        if key not in accepted and is_data and takers:
            _refuse(f"its {key!r}", takers)
    return Example((), accepted)
