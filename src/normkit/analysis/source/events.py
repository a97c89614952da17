"""What can happen to a layer or a norm, and where."""

import dataclasses
import enum
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from normkit.analysis.source.values import Value


class Place(NamedTuple):
    """Where something happens, when a method of `entry` is called from outside."""

    entry: nn.Module
    side_method: str | None  # the name of that method, if the model can do without it
    function: str
    line: int

    def __str__(self) -> str:
        return f"{self.function}, line {self.line}"


class Event(enum.Enum):
    """Each comes with a detail, which is in brackets here."""

    USE = enum.auto()  # a layer's output goes somewhere (the norm that gets it, or None)
    FEED = enum.auto()  # a norm is called (what it may be given)
    KEYWORD = enum.auto()  # with a keyword (its name)
    READ = enum.auto()  # an attribute of a norm, or a tensor of a layer, is used (its name)
    CLASS_TEST = enum.auto()  # a norm passes a test of its class (the classes)
    RESET = enum.auto()  # a norm gets another mode or eps
    DISPLACEMENT = enum.auto()  # a module is taken out, moved, or exchanged for another of the model's
    RENEWAL = enum.auto()  # anything else takes its place (the function that does it)
    UNREAD = enum.auto()  # some code may do anything with it (why)
    STRAIGHT = enum.auto()  # a forward without source, but with a single path, names it


@dataclasses.dataclass
class Record:
    """What the reading of some code has found."""

    events: dict[tuple[Event, nn.Module, Any, Place], None] = dataclasses.field(default_factory=dict)
    results: dict[Any, Value] = dataclasses.field(default_factory=dict)  # of each call, which is read only once
    entered: set[tuple[FunctionType, Value]] = dataclasses.field(default_factory=set)  # with its first argument
