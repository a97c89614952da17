"""What the runs add up to: a table, a recommendation for each batch size, and plots."""

import dataclasses
import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from normkit.extras import new_figure, require, saved
from normkit.lab.compare.results import METHODS, Run, Setting
from normkit.table import Table, Tabular

_AXES = {"batch_size": "batch size", "learning_rate": "learning rate at batch 32", "init_scale": "initialization scale"}


def _errors(runs: list[Run]) -> list[float]:
    """A diverged run gets nothing right."""
    return [1.0 if run.test_error is None else run.test_error for run in runs]


def _mean(runs: list[Run]) -> float:
    return statistics.mean(_errors(runs))


def _spread(runs: list[Run]) -> float:
    return statistics.stdev(_errors(runs)) if len(runs) > 1 else 0.0


def _diverged(runs: list[Run]) -> int:
    return sum(run.test_error is None for run in runs)


def _is_worse(runs: list[Run], best: list[Run]) -> bool:
    """Welch's test at the 5% level. It would miss divergence, which widens the spread as much as the gap."""
    if _diverged(runs) > _diverged(best):
        return True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of samples with no spread
        return bool(require("scipy.stats").ttest_ind(_errors(runs), _errors(best), equal_var=False).pvalue < 0.05)


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Tabular):
    experiment: dict[str, Any]
    runs: list[Run]
    left_out: Sequence[str] = ()  # why each of the default methods that did not run could not

    def by_setting(self) -> dict[Setting, list[Run]]:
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
        advice = {}
        for size in sorted({run.batch_size for run in self.runs}, reverse=True):
            finished = {name: runs for name, runs in self._best(batch_size=size).items() if _mean(runs) < 1}
            if not finished:
                advice[size] = "every run diverged; lower the learning rate"
                continue
            (winner, best), *others = finished.items()
            tied = [name for name, runs in others if not _is_worse(runs, best)]
            score = f"{_mean(best):.1%} error"
            if _diverged(best):
                score += f", counting {_diverged(best)} of {len(best)} diverged runs as 100%"
            if not tied:
                advice[size] = f"use {winner} ({score})"
            elif len(best) == 1:
                advice[size] = f"{winner} did best ({score}), but one seed cannot tell the methods apart"
            else:
                advice[size] = f"the seeds cannot tell {winner} ({score}) from {', '.join(tied)}"
        return advice

    def table(self) -> Table:
        rows = []
        for setting, runs in self.by_setting().items():
            finished = [run for run in runs if run.test_error is not None]
            error = (
                f"{_mean(finished):.1%}" + (f" ± {_spread(finished) * 100:.1f}" if len(finished) > 1 else "")
                if finished
                else ""
            )
            failed = f"{_diverged(runs)} of {len(runs)} diverged" if _diverged(runs) else ""
            step = statistics.median(run.seconds_per_step for run in runs)
            cost = f"{step * 1e3:.1f} ms", f"{runs[0].activation_bytes / 2**20:.2f} MiB"
            rows.append(
                [
                    setting.method,
                    *(f"{value:g}" for value in setting[1:]),
                    ", ".join(filter(None, (error, failed))),
                    *cost,
                ]
            )
        advice = [f"At batch size {size}: {text}." for size, text in self.recommendations().items()]
        header = ["method", "batch", "learning rate", "init scale", "test error ± sd", "per step", "activations"]
        return Table(header, rows, "\n".join([*advice, *(f"Left out: {reason}." for reason in self.left_out)]))

    def to_dict(self) -> dict[str, Any]:
        runs = [run._asdict() for run in self.runs]
        return {"experiment": self.experiment, "runs": runs, "recommendations": self.recommendations()}

    def plot(self, path: str | Path | None = None) -> Any:
        """Test error against each quantity that was varied, with each method at its best value of the others."""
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
                panel.errorbar(
                    *zip(*points, strict=True), fmt="o-", capsize=3, label=method, color=f"C{METHODS.index(method)}"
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
        return saved(figure, path)
