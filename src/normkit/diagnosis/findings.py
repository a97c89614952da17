"""A finding, and the pieces that fixes are written with."""

import dataclasses
import functools
import glob
from collections.abc import Callable, Iterator
from typing import Literal

from normkit.diagnosis.observation.records import Examination, NormVisit

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that `doctor` found.

    Attributes:
        code: The kind of finding, such as "small-batch".
        layer: Its name in `named_modules`.
        severity: "error", "warning" or "note".
        message: The evidence.
        fix: What to do. Where code can do it, this is Python in terms of `model`, `batches` and `optimizer`.
    """

    code: str
    layer: str
    severity: Severity
    message: str
    fix: str


Verdict = tuple[Severity, str, str] | None  # severity, message and fix
Rule = Callable[[Examination], Iterator[Finding]]


def for_each_norm(judge: Callable[[NormVisit], Verdict]) -> Rule:
    """The rule that gives this verdict on every norm. The function's name is the code."""

    @functools.wraps(judge)
    def rule(examination: Examination) -> Iterator[Finding]:
        for visit in examination.norms:
            if (verdict := judge(visit)) is not None:
                yield Finding(judge.__name__.replace("_", "-"), visit.name, *verdict)

    return rule


def named(layer: str) -> str:
    return repr(layer) if layer else "the model"


def path(layer: str) -> str:
    return f"model.get_submodule({layer!r})"


def only(visit: NormVisit) -> str:
    """The argument that picks this norm in a rewrite."""
    return repr(glob.escape(visit.name))


def set_eps(visit: NormVisit, value: float) -> str:
    attribute = visit.eps[0] if visit.eps else None
    return f"{path(visit.name)}.{attribute} = {value:g}" if attribute else f"In its code, set eps to {value:g}."


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def first_of(count: int, things: str) -> str:
    """A sentence for a finding that stands for several."""
    return f" This is the first of {count} such {things}." if count > 1 else ""
