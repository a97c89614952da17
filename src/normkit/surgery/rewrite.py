"""What every rewrite shares: its report, the choice of layers by name, checking, and all-or-nothing."""

import contextlib
import dataclasses
import fnmatch
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normkit.errors import ArgumentError, RewriteError
from normkit.state import (
    Example,
    Snapshot,
    has_meta_tensors,
    offloaded_modules,
    require_module,
    tensors_in,
    untouched,
    with_gradients_if_needed,
)
from normkit.surgery.recognize import Found, find_norms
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


@contextlib.contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[Callable[[Tensor, Tensor], None]]:
    """On any error the model is put back. Gives `assign(tensor, values)`, for changes that must be undone too."""
    require_module(model)
    snapshot, undo = Snapshot(model), []

    def assign(tensor: Tensor, values: Tensor) -> None:
        # New memory, because a state dict or another model may share the old.
        undo.append((tensor, tensor.data))
        tensor.data = torch.empty_like(tensor.data).copy_(values)

    try:
        with torch.inference_mode(False), torch.no_grad():
            yield assign
    except BaseException:
        snapshot.restore()
        for tensor, values in reversed(undo):
            tensor.data = values
        raise


def require_values(model: nn.Module) -> None:
    """For a rewrite that runs the model."""
    offloaded = offloaded_modules(model)
    for name, module in model.named_modules():
        if has_meta_tensors(module) and module not in offloaded:
            raise ArgumentError(f"{name or 'the model'} is on the meta device, and has no values; load them first")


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


def outputs_of(model: nn.Module, example: Example) -> list[Tensor]:
    def outputs() -> list[Tensor]:
        with untouched(model):
            return [tensor.detach() for tensor in tensors_in(example.run(model)) if tensor.is_floating_point()]

    return with_gradients_if_needed(outputs)


def difference_between(first: list[Tensor], second: list[Tensor]) -> float:
    """The largest relative root-mean-square difference. Entries that are not finite must match."""
    if [(t.shape, t.dtype) for t in first] != [(t.shape, t.dtype) for t in second]:
        return torch.inf
    worst = 0.0
    for old, new in zip(first, second, strict=True):
        if not torch.equal(old.isfinite(), new.isfinite()):
            return torch.inf
        old, new = (tensor.cpu().double().nan_to_num(0, 0, 0) for tensor in (old, new))
        worst = max(worst, float((old - new).norm() / old.norm().clamp_min(1e-30)))
    return worst


def _sensitivity(measure: Callable[[], list[Tensor]], modules: Iterable[nn.Module]) -> float:
    """How much what is measured moves if each module's output is off by one rounding. Depth magnifies that."""
    generator, is_jittering = torch.Generator().manual_seed(0), False

    def jitter(module: nn.Module, args: Any, output: Any) -> Any:
        if not is_jittering or not isinstance(output, Tensor):
            return output
        noise = torch.randn(output.shape, generator=generator).to(output.device)
        return output.clone().mul_(1 + noise * max(1e-6, torch.finfo(output.dtype).eps))

    with contextlib.ExitStack() as hooks:  # on in both runs, since they switch fusion off
        for module in modules:
            hooks.enter_context(module.register_forward_hook(jitter))
        steady, is_jittering = measure(), True
        return difference_between(steady, measure())


def require_explained(
    what: str, difference: float, floor: float, measure: Callable[[], list[Tensor]], touched: Iterable[nn.Module]
) -> None:
    """Raise unless the difference is below the floor, or rounding in the `touched` modules explains it."""
    if difference > floor and (difference == torch.inf or difference > 10 * _sensitivity(measure, touched)):
        raise RewriteError(
            f"the rewrite changed the {what} by {difference:.1e} of its size, which rounding does not explain, "
            "so the model was left as it was"
        )


def verify(model: nn.Module, example: Example, before: list[Tensor], touched: Iterable[nn.Module]) -> str:
    """Raise unless the outputs are as `before`, up to rounding."""
    return compare_outputs(model, example, before, outputs_of(model, example), touched)


def compare_outputs(
    model: nn.Module, example: Example, before: list[Tensor], after: list[Tensor], touched: Iterable[nn.Module]
) -> str:
    if not before or any(tensor.is_meta for tensor in before):
        return "The model returned no floating-point values, so its output was not compared."
    difference = difference_between(before, after)
    require_explained("output", difference, 1e-5, lambda: outputs_of(model, example), touched)
    return f"The output on the example differs by {difference:.1e} of its size."
