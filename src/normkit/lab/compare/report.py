"""What the runs add up to: a table, a recommendation for each batch size, and plots."""

import dataclasses
import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from normkit.extras import new_figure, require
from normkit.lab.compare.results import METHODS, PLOT_MARK, Run, Setting
from normkit.table import Table, Tabular

_AXES = {"batch_size": "batch size", "learning_rate": "learning rate at batch 32", "init_scale": "initialization scale"}


def _errors(runs: list[Run]) -> list[float]:
    """A diverged run gets nothing right."""
    return [1.0 if run.test_error is None else run.test_error for run in runs]


def _mean(runs: list[Run]) -> float:
    return statistics.mean(_errors(runs))


def _spread(runs: list[Run]) -> float:
    return statistics.stdev(_errors(runs)) if len(runs) > 1 else 0.0


def _finished(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.test_error is not None]


def _cost(runs: list[Run]) -> list[str]:
    if not (stepped := [run for run in runs if run.seconds_per_step]):
        return ["", ""]
    step = statistics.median(run.seconds_per_step for run in stepped)
    return [f"{step * 1e3:.1f} ms", f"{stepped[0].activation_bytes / 2**20:.2f} MiB"]


def _diverged(runs: list[Run]) -> int:
    return sum(run.test_error is None for run in runs)


def _is_worse(runs: list[Run], best: list[Run]) -> bool:
    """Welch's test at the 5% level. It would miss divergence, which widens the spread as much as the gap."""
    if _diverged(runs) > _diverged(best):
        return True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of samples with no spread
        return bool(require("scipy.stats").ttest_ind(_errors(runs), _errors(best), equal_var=False).pvalue < 0.05)


def _marking(path: Any) -> dict[str, Any]:
    """The options of `savefig` that write PLOT_MARK near the start of a picture."""
    suffix = Path(path).suffix.lower() if isinstance(path, (str, Path)) else None
    if suffix in (".png", ""):
        return {"metadata": {"Comment": PLOT_MARK}}
    return {"pil_kwargs": {"comment": PLOT_MARK}} if suffix in (".jpg", ".jpeg") else {}


class Chance(NamedTuple):
    """What guessing achieves, which a method must beat to be recommended.

    Attributes:
        error: The error of always naming the test set's commonest class.
        test_images: The size of the test set.
    """

    error: float
    test_images: int

    @staticmethod
    def of(labels: Tensor) -> "Chance":
        return Chance(1 - int(labels.bincount().max()) / len(labels), len(labels))

    def is_beaten_by(self, error: float, tries: int) -> bool:
        """Whether luck gives so few mistakes, in the best of `tries` settings, less than 5% of the time.

        Under half of chance's error also counts, or else not even a perfect score would on a very small test set.
        """
        luck = require("scipy.stats").binom.cdf(round(error * self.test_images), self.test_images, self.error)
        return bool(luck * tries < 0.05) or error < self.error / 2


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Tabular):
    """The runs of `compare`. It prints as a table, with a recommendation for each batch size.

    Attributes:
        experiment: What all runs share, such as the data and the number of epochs.
        runs: A `Run` for each setting and seed.
        left_out: For each default method that could not run, the reason.
        notes: Remarks on how the data was read, and on saved runs that were not resumed.
        chance: What guessing achieves on the test set.

    Example:
        >>> comparison = normkit.compare(methods=["batch", "group"], batch_sizes=[32], epochs=1)  # doctest: +SKIP
        >>> figure = comparison.plot("errors.png")  # doctest: +SKIP
    """

    experiment: dict[str, Any]
    runs: list[Run]
    left_out: Sequence[str] = ()
    notes: Sequence[str] = ()
    chance: Chance | None = None

    def by_setting(self) -> dict[Setting, list[Run]]:
        """The runs of each setting, one for each seed."""
        groups = defaultdict(list)
        for run in sorted(self.runs, key=lambda run: (-run.batch_size, run.learning_rate, run.init_scale)):
            groups[run.setting].append(run)
        return dict(groups)

    def _best(self, **fixed: Any) -> dict[str, list[Run]]:
        """For each method, the runs of its best setting among those with the `fixed` values. The best comes first."""
        best: dict[str, list[Run]] = {}
        for setting, runs in sorted(self.by_setting().items(), key=lambda item: _mean(item[1])):
            if all(getattr(setting, name) == value for name, value in fixed.items()):
                best.setdefault(setting.method, runs)
        return best

    def recommendations(self) -> dict[int, str]:
        """For each batch size, a sentence that names the best method, or says why none can be named."""
        return {size: self._advice(size) for size in sorted({run.batch_size for run in self.runs}, reverse=True)}

    def _advice(self, size: int) -> str:
        tried = [runs for setting, runs in self.by_setting().items() if setting.batch_size == size]
        errors = [_mean(_finished(runs)) for runs in tried if _finished(runs)]
        if not errors:
            is_scaled_up = all(runs[0].init_scale > 1 for runs in tried)
            return "every run diverged; lower the learning rate" + " or the initialization scale" * is_scaled_up
        if self.chance is not None and not self.chance.is_beaten_by(min(errors), len(errors)):
            return (
                f"no method beat chance by more than luck would: the best has {min(errors):.1%} error on "
                f"{self.chance.test_images} test images, and always naming the commonest class has "
                f"{self.chance.error:.1%}. Check the data, train for longer, or try other learning rates"
            )
        (winner, best), *others = self._best(batch_size=size).items()
        tied = [name for name, runs in others if _finished(runs) and not _is_worse(runs, best)]
        score = f"{_mean(best):.1%} error"
        if _diverged(best):
            score += f", counting {_diverged(best)} of {len(best)} diverged runs as 100%"
        if not tied:
            return f"use {winner} ({score})"
        if len(best) == 1:
            return f"{winner} did best ({score}), but one seed cannot tell the methods apart"
        return f"the seeds cannot tell {winner} ({score}) from {', '.join(tied)}"

    def table(self) -> Table:
        rows = []
        for setting, runs in self.by_setting().items():
            finished = _finished(runs)
            error = (
                f"{_mean(finished):.1%}" + (f" ± {_spread(finished) * 100:.1f}" if len(finished) > 1 else "")
                if finished
                else ""
            )
            failed = f"{_diverged(runs)} of {len(runs)} diverged" if _diverged(runs) else ""
            rows.append(
                [
                    setting.method,
                    *(f"{value:g}" for value in setting[1:]),
                    ", ".join(filter(None, (error, failed))),
                    *_cost(runs),
                ]
            )
        advice = [f"At batch size {size}: {text}." for size, text in self.recommendations().items()]
        header = ["method", "batch", "learning rate", "init scale", "test error ± sd", "per step", "activations"]
        remarks = [*(f"Left out: {reason}" for reason in self.left_out), *self.notes]
        return Table(header, rows, "\n".join([*advice, *(f"{remark}." for remark in remarks)]))

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, ready for `json.dumps`."""
        runs = [run._asdict() for run in self.runs]
        return {
            "experiment": self.experiment,
            "runs": runs,
            "recommendations": self.recommendations(),
            "chance_error": None if self.chance is None else self.chance.error,
            "notes": list(self.notes),
        }

    def plot(self, path: str | Path | None = None) -> Any:
        """A matplotlib figure of the test error against each quantity that was varied, saved if given a `path`.

        Each method is shown at its best value of the other quantities.
        """
        varied = [name for name in _AXES if len({getattr(run, name) for run in self.runs}) > 1] or ["batch_size"]
        figure = new_figure(5 * len(varied) + 1.8, 4)
        for panel, name in zip(figure.subplots(1, len(varied), squeeze=False)[0], varied, strict=True):
            values = sorted({getattr(run, name) for run in self.runs})
            best = [self._best(**{name: value}) for value in values]
            for method in dict.fromkeys(run.method for run in self.runs):
                points = [
                    (v, 100 * _mean(b[method]), 100 * _spread(b[method]))
                    for v, b in zip(values, best, strict=True)
                    if method in b
                ]
                index = METHODS.index(method)  # matplotlib has ten colours
                panel.errorbar(
                    *zip(*points, strict=True),
                    fmt="o-" if index < 10 else "s--",
                    capsize=3,
                    label=method,
                    color=f"C{index}",
                )
            panel.set(
                xscale="log",
                xlabel=_AXES[name],
                ylabel="test error, % (diverged: 100)"
                if any(run.test_error is None for run in self.runs)
                else "test error, %",
            )
            panel.set_xticks(values, [f"{value:g}" for value in values])
            panel.set_xticks([], minor=True)
            panel.grid(alpha=0.3)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
        if path is not None:
            figure.savefig(path, **_marking(path))
        return figure
