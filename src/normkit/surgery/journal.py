"""The record of what served each call of an accelerated norm. It is kept only while `accelerate` runs the example."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from normkit.spec.activations import Act, parse


class Outcome(NamedTuple):
    is_on_kernels: bool
    detail: str  # what ran there, or why nothing did


class Journal:
    def __init__(self) -> None:
        self.outcomes: dict[nn.Module, dict[Outcome, None]] = defaultdict(dict)  # the distinct ones, in order
        self.latest: dict[nn.Module, Outcome] = {}  # in the call that is running: a later attempt may succeed


journals: list[Journal] = []  # the open ones


@contextlib.contextmanager
def keeping() -> Iterator[Journal]:
    journals.append(journal := Journal())
    try:
        yield journal
    finally:
        journals.remove(journal)


def described(method: str, act: Act = None, is_gated: bool = False) -> str:
    what = "the statistics of a custom norm" if method == "custom" else f"{method} norm"
    name = "prelu" if type(act) is nn.PReLU else parse(act)[0]
    partners = ["its gate"] * is_gated + [name] * (act is not None)
    return f"{what}, fused with {' and '.join(partners)}" if partners else what


def note(norm: nn.Module, is_on_kernels: bool, detail: str) -> None:
    for journal in journals:
        journal.latest[norm] = Outcome(is_on_kernels, detail)


def end_call(norm: nn.Module) -> None:
    for journal in journals:
        outcome = journal.latest.pop(norm, Outcome(False, "its forward called none of torch's norms"))
        journal.outcomes[norm][outcome] = None
