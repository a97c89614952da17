"""The public function, and what it gives."""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from normkit import internals
from normkit.analysis.recognize import find_norms
from normkit.diagnosis.findings import named
from normkit.diagnosis.monitoring.entrances import Entrances, called_parts, new_key
from normkit.diagnosis.monitoring.measures import History, measures_of
from normkit.diagnosis.monitoring.plot import run_figure
from normkit.diagnosis.monitoring.sample import Sample, autocast_of
from normkit.diagnosis.monitoring.steps import Steps
from normkit.diagnosis.monitoring.trends import RunFinding, Trends
from normkit.diagnosis.observation.examine import nonfinite_names, skipped_of
from normkit.diagnosis.report import rows_of
from normkit.errors import ArgumentError
from normkit.extras import saved
from normkit.internals import is_inside_compile, never_compile, never_compile_alone
from normkit.recomputation import is_inside_graph, is_recomputing
from normkit.state import is_compiled_wrapper, require_module, unwrapped
from normkit.table import Table, Tabular

Log = Callable[[str, float, int], object]

_DEEPEST_ENTRANCE = 3  # levels below the model, as where a LightningModule calls `self.model.encode(x)`
_logger = logging.getLogger("normkit")


@dataclasses.dataclass(repr=False, eq=False)
class Watch(Tabular):
    """What `monitor` has seen so far. It prints as a table.

    Attributes:
        findings: What has begun to go wrong, in the order in which it was found. A healthy run has none.
        notes: What could not be observed.
    """

    findings: list[RunFinding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._history = History()

    @property
    def history(self) -> dict[str, list[tuple[int, float]]]:
        """The steps and values under each name that was logged. A long run is thinned to about 512 samples."""
        return self._history.by_name()

    def table(self) -> Table:
        steps = dict.fromkeys(finding.step for finding in self.findings)
        rows = [[str(step), *row] for step in steps for row in rows_of(f for f in self.findings if f.step == step)]
        count = len(self.findings)
        footer = f"Sampled {self._history.count} of the steps: {count or 'no'} finding{'s' * (count != 1)}."
        return Table(["step", "severity", "code", "layer", "evidence and fix"], rows, "\n".join([footer, *self.notes]))

    def to_dict(self) -> dict[str, Any]:
        """Plain data, with None for any number that is not finite, so that it is valid JSON."""
        history = {
            name: [[step, value if math.isfinite(value) else None] for step, value in points]
            for name, points in self.history.items()
        }
        return {"findings": [*map(dataclasses.asdict, self.findings)], "notes": [*self.notes], "history": history}

    def plot(self, path: str | Path | None = None) -> Any:
        """A matplotlib figure of each measure against the steps, saved if given a path."""
        return saved(run_figure(self.history, self.findings), path)


def monitor(
    model: nn.Module, log: Log | None = None, every: int = 50, *, first_step: int = 0
) -> contextlib.AbstractContextManager[Watch]:
    """Watch a model's norms while the block trains it, and name the layer where something begins to go wrong.

    It changes no number of the training. Findings also go to Python's logger "normkit", as soon as they are made.

    Args:
        model: Any module but TorchScript, with or without its wrappers.
        log: Is called as `log(name, value, step)` for each measure of each norm, such as "input_rms/layers.3.norm".
            TensorBoard's `writer.add_scalar` fits.
        every: The steps from one sample to the next. A step is an optimizer's, however many batches it takes.
        first_step: The number of the first step, for a run that resumes.

    Returns:
        A context manager. It gives a `Watch`, with `findings`, `history`, `to_dict()` and `plot(path)`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 1))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        >>> with normkit.monitor(model, every=5) as watch:
        ...     for _ in range(12):
        ...         optimizer.zero_grad()
        ...         model(torch.randn(16, 8)).square().mean().backward()
        ...         optimizer.step()
        >>> watch.findings, [step for step, _ in watch.history["input_rms/1"]]
        ([], [0, 5, 10])
    """
    require_module(model)
    if isinstance(unwrapped(model), torch.jit.ScriptModule):
        raise ArgumentError("monitor cannot see inside TorchScript; train the model that it was made from")
    if type(every) is not int or every < 1:
        raise ArgumentError(f"every must be a whole number of steps, at least 1, got {every!r}")
    if type(first_step) is not int or first_step < 0:
        raise ArgumentError(f"first_step must be a whole number, at least 0, got {first_step!r}")
    if log is not None and not callable(log):
        raise TypeError(f"log must be a function of name, value and step, such as writer.add_scalar, got {log!r}")
    return _Monitor(model, log, every, first_step).watching()


class _Monitor:
    def __init__(self, model: nn.Module, log: Log | None, every: int, first_step: int) -> None:
        self._wrapped, self._model, self._log, self._every = model, unwrapped(model), log, every
        self._watch, self._trends, self._due = Watch(), Trends(first_step), first_step
        self._steps = Steps(self._model, first_step, self._end_step)
        self._entrances, self._level = Entrances(self._enter, self._leave), 0
        self._inner_hooks = new_key(), self._before, self._after
        self._sample: Sample | None = None
        self._traced_call: tuple[Any, ...] | None = None  # the last that a compiled graph has reported

    def __deepcopy__(self, memo: Any) -> "_Monitor":
        """For a module that copies its hooks in its own way. They ignore the copy."""
        return self

    @contextlib.contextmanager
    def watching(self) -> Iterator[Watch]:
        self._thread, self._norms = threading.get_ident(), list(find_norms(self._model))
        self._entrances.move_to(self._outermost())
        try:
            with self._steps.counting():
                yield self._watch
        finally:
            self._entrances.move_to([])
            if self._sample is not None:
                self._report(self._sample)
            self._sample = self._traced_call = None

    def _outermost(self) -> list[nn.Module]:
        """A compiled wrapper's hooks run outside its graph. Any other wrapper may be passed by."""
        is_compiled = any(map(is_compiled_wrapper, (self._wrapped, *self._wrapped.children())))
        return [self._wrapped if is_compiled and self._wrapped is not self._model else self._model]

    @never_compile_alone
    def _enter(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        if not is_dynamo_compiling():
            self._see_call(module, args, kwargs, is_inside_compile())
        elif torch.is_grad_enabled() and not torch.compiler.is_exporting() and not is_inside_graph():
            self._traced_call = module, args, kwargs, autocast_of(args, kwargs)  # the graph itself stays as it is

    @never_compile
    def _see_call(self, module: nn.Module, args: Any, kwargs: Any, is_compiled: bool) -> None:
        if threading.get_ident() != self._thread:
            return
        self._steps.catch_up()
        if self._steps.current < self._due:
            return
        is_training = torch.is_grad_enabled() or (module.training and internals.is_inside_autograd_function())
        if is_training and module in self._entrances.modules and not internals.is_watched() and not is_recomputing():
            sample = self._sample = self._sample or Sample(self._model, self._norms, self._inner_hooks)
            if sample.running is None and module not in sample.entered:
                sample.enter(module, args, kwargs, is_compiled)

    @never_compile_alone
    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not is_dynamo_compiling() and (sample := self._own_sample()) is not None and sample.running is module:
            sample.after(module, args, output)
            sample.leave(output)

    @never_compile_alone
    def _own_sample(self) -> Sample | None:
        return self._sample if self._sample is not None and threading.get_ident() == self._thread else None

    @never_compile_alone
    def _before(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        """torch passes no `kwargs` on another thread, if the hook is taken off during that call."""
        if not is_dynamo_compiling() and (sample := self._own_sample()) is not None:
            sample.before(module, args, kwargs)

    @never_compile_alone
    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if not is_dynamo_compiling() and (sample := self._own_sample()) is not None:
            sample.after(module, args, output)

    def _end_step(self) -> None:
        traced, self._traced_call = self._traced_call, None
        if self._steps.current < self._due:
            return
        sample, self._sample = self._sample or Sample(self._model, self._norms, self._inner_hooks), None
        if (
            not sample.entered
            and traced is not None
            and not any(map(internals.is_sharding_unit, self._model.modules()))
        ):
            self._sample, (module, args, kwargs, autocast) = sample, traced
            with torch.autocast(*autocast):
                sample.enter(module, args, kwargs, is_compiled=True)
            self._sample = None
        if not sample.entered and traced is None and self._level < _DEEPEST_ENTRANCE:
            # The loop calls something further inside. The next step is sampled in place of this one.
            self._level += 1
            inside = self._entrances.modules if self._level > 1 else [self._model]
            self._entrances.move_to([part for module in inside for part in [*called_parts(module)] or [module]])
            return
        self._level = _DEEPEST_ENTRANCE
        self._report(sample)

    def _report(self, sample: Sample) -> None:
        sample.leave()
        examination, step, watch = sample.examination, self._steps.current, self._watch
        self._due = (step // self._every + 1) * self._every
        # The model may have been moved to a device since, or FSDP may have freed the tensors that the forward saw.
        self._norms, visits = list(find_norms(self._model)), {visit.name: visit for visit in examination.norms}
        examination.norms = [
            dataclasses.replace(visits[found.name], found=found, skipped=skipped_of(found))
            for found in self._norms
            if found.name in visits
        ]
        if examination.nonfinite is not None:
            examination.nonfinite_parameter = next(nonfinite_names(dict(self._model.named_parameters())), None)
        if sample.failure is not None:
            self._note(
                f"Some samples are incomplete, since a measurement failed with {type(sample.failure).__name__}.",
                f" {sample.failure}",
            )
        elif examination.norms and not any(visit.calls for visit in examination.norms):
            self._note(
                "No forward pass was seen, so only gains and statistics are watched. "
                "Give monitor what torch.compile returned, and under FSDP compile each block and not the whole model."
            )
        with torch.no_grad():
            measures, findings = measures_of(examination), list(self._trends.new_findings(examination, step))
        watch._history.add(step, measures)
        watch.findings += findings
        for finding in {finding.code: finding for finding in reversed(findings)}.values():
            _logger.warning("step %d, %s in %s: %s", finding.step, finding.code, named(finding.layer), finding.message)
        for name, value in measures.items() if self._log is not None else ():
            self._log(name, value, step)  # type: ignore[misc]

    def _note(self, text: str, detail: str = "") -> None:
        if not any(note.startswith(text) for note in self._watch.notes):
            self._watch.notes.append(text + detail)
            _logger.warning("%s%s", text, detail)
