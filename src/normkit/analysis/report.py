"""The report of a tool, and the choice of layers by name."""

import dataclasses
import fnmatch
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from normkit.analysis.recognize import Found, find_norms
from normkit.errors import ArgumentError
from normkit.table import Table, Tabular

Only = str | Iterable[str] | Callable[[str], bool] | None


@dataclasses.dataclass(frozen=True)
class Entry:
    """What a rewrite did with one layer.

    Attributes:
        layer: Its name in `named_modules`.
        type: The name of its class before the rewrite.
        changed: Whether it was rewritten.
        detail: What was done, or why nothing was.
    """

    layer: str
    type: str
    changed: bool
    detail: str


@dataclasses.dataclass(repr=False)
class Report(Tabular):
    """What a rewrite did. It prints as a table, where entries that differ only in their names share a row.

    Attributes:
        verb: What the rewrite does to a layer, such as "folded".
        entries: An `Entry` for each norm. Iterating over the report gives these too.
        notes: Remarks on the model as a whole.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, bias=False), torch.nn.BatchNorm2d(8))
        >>> [(entry.layer, entry.changed) for entry in normkit.freeze(model)]
        [('1', True)]
    """

    verb: str
    entries: list[Entry] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def changed(self) -> list[str]:
        """The names of the layers that were rewritten."""
        return [entry.layer for entry in self.entries if entry.changed]

    def add(self, found: Found, changed: bool, detail: str) -> None:
        self.entries.append(Entry(found.name, found.type, changed, detail))

    def table(self) -> Table:
        alike: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        for entry in self.entries:
            result = self.verb if entry.changed else "left alone"
            alike[entry.type, result, entry.detail].append(entry.layer or "(model)")
        rows = [
            [first + (f" and {len(others)} more" if others else ""), *cells]
            for cells, (first, *others) in alike.items()
        ]
        summary = f"{len(self.changed)} of {len(self)} norms {self.verb}."
        return Table(["layer", "type", "result", "detail"], rows, " ".join([summary, *self.notes]))

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, ready for `json.dumps`."""
        return dataclasses.asdict(self)


def selected_norms(model: nn.Module, only: Only, report: Report, more: Iterable[Found] = ()) -> Iterator[Found]:
    """Those of the model's norms, and of `more`, that `only` picks. The others go into the report.

    A pattern is a glob on the names in `named_modules`, and takes in everything below the module that it matches.
    """
    if isinstance(only, nn.Module):  # it would be taken for a function of the name
        raise ArgumentError("only takes names, not modules; pass the module's name in model.named_modules()")
    norms = [*find_norms(model), *more]
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and "norm" in (kind := module.original_name).lower():
            report.add(Found(name, kind, module, None, ""), False, "it is scripted; rewrite the model before scripting")
    if only is None or callable(only):
        chosen = {found.name for found in norms if only is None or only(found.name)}
    else:
        chosen = set()
        for pattern in [only] if isinstance(only, str) else only:
            globs = pattern, f"{pattern}.*"
            matches = {found.name for found in norms if any(fnmatch.fnmatchcase(found.name, glob) for glob in globs)}
            if not matches:
                raise ArgumentError(f"no norm's name matches {pattern!r}")
            chosen |= matches
    for found in norms:
        if found.name in chosen:
            yield found
        else:
            report.add(found, False, "not selected")
