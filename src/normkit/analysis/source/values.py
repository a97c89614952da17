"""What a variable may hold. A `Value` is the set of its possibilities; an empty one means that the code raises."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

from torch import nn

CONSTANTS = (type(None), bool, int, float, str)
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_MOST_COMBINATIONS = 32

Value = frozenset[Any]


class Data(enum.Enum):
    ANYTHING = enum.auto()  # but none of the model's modules, and nothing that is being followed
    SPATIAL = enum.auto()  # a tensor of shape (N, C, *), with at least one further axis
    POOLED = enum.auto()  # the same with a single position
    LARGE = enum.auto()  # a counter that has passed the end of every container of the module


UNKNOWN: Value = frozenset([Data.ANYTHING])


class Known:
    """A constant, or one real object."""

    __slots__ = ("_key", "thing")

    def __init__(self, thing: Any) -> None:
        self.thing, self._key = thing, (type(thing), thing) if type(thing) in CONSTANTS else id(thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@dataclasses.dataclass(frozen=True)
class Pattern:
    """A string of which only parts are known."""

    glob: str


@dataclasses.dataclass(frozen=True)
class Output:
    """The result of a layer or a norm that is being followed."""

    layer: nn.Module
    shape: Data
    reshapes: tuple[Any, ...] = ()  # the steps that it has gone through

    def reshaped(self, step: Any) -> "Output":
        return Output(self.layer, Data.ANYTHING, (*self.reshapes, step))


@dataclasses.dataclass(frozen=True)
class Held:
    """A module's weight or bias."""

    module: nn.Module
    name: str


@dataclasses.dataclass(frozen=True)
class Listed:
    """One of these modules, which a walk over a whole model has found. Only a call of it is followed."""

    modules: Value


@dataclasses.dataclass(frozen=True)
class Items:
    """A sequence."""

    values: tuple[Value, ...]
    may_end_early: bool = False


@dataclasses.dataclass(frozen=True)
class Bag:
    """A collection of unknown length and order."""

    member: Value


@dataclasses.dataclass(frozen=True)
class Closure:
    """A function that the code being read defines."""

    definition: Any
    frame: Any


@dataclasses.dataclass(frozen=True)
class Bound:
    """A function with its first arguments and some keywords."""

    function: Value
    args: tuple[Value, ...]
    keywords: tuple[tuple[str, Value], ...] = ()


@dataclasses.dataclass(frozen=True)
class Method:
    """That of a tensor or a built-in object."""

    receiver: Any
    name: str


@dataclasses.dataclass(frozen=True)
class Super:
    kind: type
    instance: Value


def is_constant(thing: Any) -> bool:
    return type(thing) in CONSTANTS or isinstance(thing, enum.Enum)


def is_setting(thing: Any) -> bool:
    if isinstance(thing, dict):
        return all(map(is_constant, (*thing, *thing.values())))
    return all(map(is_setting, thing)) if isinstance(thing, (list, tuple, set)) else is_constant(thing)


def one(possibility: Any) -> Value:
    return frozenset([possibility])


def known(thing: Any) -> Value:
    return one(Known(thing))


def union(values: Iterable[Value]) -> Value:
    return frozenset().union(*values)


def items(values: Iterable[Value], may_end_early: bool = False) -> Value:
    return one(Items(tuple(values), may_end_early))


def constant(value: Value, default: Any = ...) -> Any:
    """The constant that it must be, or else the default."""
    only = next(iter(value)) if len(value) == 1 else None
    return only.thing if isinstance(only, Known) and is_constant(only.thing) else default


def things_in(value: Value, kind: Any) -> list[Any]:
    """The real objects of that class which it may be."""
    return [each.thing for each in value if isinstance(each, Known) and isinstance(each.thing, kind)]


def outputs_in(value: Iterable[Any]) -> Value:
    return frozenset(each for each in value if isinstance(each, Output))


def combinations(values: Iterable[Value]) -> list[tuple[Any, ...]] | None:
    """Each way to pick a constant from each. None if one may be something else, or if there are too many ways."""
    choices = [[constant(one(each)) for each in value] for value in values]
    is_few = 0 < math.prod(map(len, choices)) <= _MOST_COMBINATIONS
    return list(itertools.product(*choices)) if is_few and all(... not in each for each in choices) else None


def leaves(*values: Value) -> Iterator[Any]:
    """The possibilities, with collections opened."""
    for each in union(values):
        if isinstance(each, Items):
            yield from leaves(*each.values)
        elif isinstance(each, Bag):
            yield from leaves(each.member)
        else:
            yield each


def _sequence(each: Any) -> Items | Bag:
    if isinstance(each, (Items, Bag)):
        return each
    if isinstance(each, Known) and isinstance(each.thing, (*CONTAINERS, dict)):
        return Items(tuple(map(known, each.thing)))
    return Bag(UNKNOWN)


def members(sequence: Items | Bag) -> Value:
    return union(sequence.values) if isinstance(sequence, Items) else sequence.member


def is_exact(sequence: Items | Bag) -> TypeGuard[Items]:
    return isinstance(sequence, Items) and not sequence.may_end_early


def chained(sequences: Sequence[Items | Bag]) -> tuple[list[Value], bool]:
    """The values of all of them, and whether their number is unknown."""
    values = [value for each in sequences for value in (each.values if is_exact(each) else [members(each)])]
    return values, not all(map(is_exact, sequences))


def as_sequence(value: Value) -> Items | Bag:
    """What iterating over it gives."""
    sequences = [_sequence(each) for each in value]
    listed = [sequence for sequence in sequences if isinstance(sequence, Items)]
    if not listed or len(listed) < len(sequences):
        return Bag(union(map(members, sequences)))
    lengths = {len(each.values) for each in listed}
    values = [union(each.values[index] for each in listed if index < len(each.values)) for index in range(max(lengths))]
    return Items(tuple(values), len(lengths) > 1 or any(each.may_end_early for each in listed))


def shape_of(value: Value) -> Value:
    """What is known of a tensor of the same shape."""
    shapes = (each.shape if isinstance(each, Output) else each for each in value)
    return frozenset(shape if shape in (Data.SPATIAL, Data.POOLED) else Data.ANYTHING for shape in shapes)


def truths(value: Value) -> set[bool]:
    """The ways that a branch on it may go."""
    found: set[bool] = set()
    for each in value:
        is_certain = isinstance(each, Known) and isinstance(each.thing, (*CONSTANTS, nn.Module))
        found |= {bool(each.thing)} if is_certain else {False, True}
    return found or {False, True}
