"""Noticing the things that traced code does behind the back of its symbolic values."""

import contextlib
import dis
import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from normkit.surgery.graph import Untraceable, Value

_HIDDEN_EFFECTS = {"STORE_GLOBAL": "it sets a global", "IMPORT_NAME": "it imports"}
_HIDDEN_EFFECTS |= dict.fromkeys(("MATCH_SEQUENCE", "MATCH_MAPPING", "MATCH_CLASS"), "it matches a pattern")
_TESTS_FOR_NONE = ("IF_NONE", "IF_NOT_NONE")
_UNKNOWN_NONE = "it asks whether a computed value is None"

Hazard = Callable[[FrameType], str | None]


def _may_be_none(name: str, frame: FrameType) -> str | None:
    value = frame.f_locals.get(name)
    return _UNKNOWN_NONE if type(value) is Value and not value.facts_ else None


def _always(reason: str, frame: FrameType) -> str:
    return reason


def _hazard(code: CodeType, line: list[dis.Instruction]) -> Hazard | None:
    """What could go wrong at the last instruction of `line`."""
    name = line[-1].opname
    if name in _HIDDEN_EFFECTS or (name == "STORE_DEREF" and line[-1].argval in code.co_freevars):
        return functools.partial(_always, _HIDDEN_EFFECTS.get(name, "it sets a nonlocal"))
    if name != "IS_OP" and not name.endswith(_TESTS_FOR_NONE):
        return None
    # `is` cannot be overloaded. It gives the right answer between a literal and something that the trace knows.
    operands = line[:-1] if name != "IS_OP" else line[:-2] if len(line) > 2 and line[-2].opname == "LOAD_CONST" else []
    if (
        operands
        and operands[-1].opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
        and isinstance(operands[-1].argval, str)
    ):
        return functools.partial(_may_be_none, operands[-1].argval)
    is_lookup = any(instruction.argval in ("get", "getattr") for instruction in operands)
    if operands and (operands[-1].opname == "LOAD_ATTR" or (operands[-1].opname == "CALL" and is_lookup)):
        return None
    return functools.partial(_always, "it compares objects by identity")


@functools.cache
def _hazards_by_line(code: CodeType) -> dict[Any, list[Hazard]]:
    instructions = [found for found in dis.get_instructions(code) if found.opname != "EXTENDED_ARG"]
    lines: dict[Any, list[dis.Instruction]] = defaultdict(list)
    hazards: dict[Any, list[Hazard]] = defaultdict(list)
    for instruction, following in itertools.pairwise(instructions):
        number = instruction.positions and instruction.positions.lineno
        lines[number].append(instruction)
        if (hazard := _hazard(code, lines[number])) is not None:
            hazards[number].append(hazard)
        if instruction.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START":
            hazards["any"].append(functools.partial(_always, "it catches exceptions"))
    return dict(hazards)


@functools.cache
def _offsets_before_none_tests(code: CodeType) -> set[int]:
    """Where a frame stands while it computes something that `is` then looks at."""
    kept = [found for found in dis.get_instructions(code) if found.opname not in ("EXTENDED_ARG", "PRECALL")]
    offsets: set[int] = set()
    for before, _, following, after in zip(kept, kept[1:], kept[2:], kept[3:], strict=False):
        if following.opname.endswith(_TESTS_FOR_NONE) or (following.opname, after.opname) == ("LOAD_CONST", "IS_OP"):
            offsets.update(range(before.offset + 1, following.offset))
    return offsets


def refuse_untestable_step(is_traced: Callable[[FrameType], bool]) -> None:
    """Call as a step is recorded: its result is unknown, so no traced frame may be about to compare it with None."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_traced(frame) and frame.f_lasti in _offsets_before_none_tests(frame.f_code):
            raise Untraceable(_UNKNOWN_NONE)
        frame = frame.f_back


@contextlib.contextmanager
def vetting(is_traced: Callable[[FrameType], bool]) -> Iterator[None]:
    """Raises `Untraceable` just before a traced frame would run a line that a graph cannot repeat."""

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        if event == "call" and not is_traced(frame):
            return None
        for hazard in _hazards_by_line(frame.f_code).get(
            {"call": "any", "line": frame.f_lineno}.get(event, "none"), ()
        ):
            if (reason := hazard(frame)) is not None:
                raise Untraceable(reason)
        return on_event

    previous = sys.gettrace()
    sys.settrace(on_event)
    try:
        yield
    finally:
        sys.settrace(previous)
