"""Finished runs, and the file that keeps them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from normkit.errors import ArgumentError
from normkit.lab.files import write_json

FORMAT = 1
REFERENCE_BATCH = 32  # learning rates are given for this batch size

METHODS = ("batch", "layer", "instance", "group", "switchable", "batch-instance", "weight", "normalizer-free", "none")


class Setting(NamedTuple):
    method: str
    batch_size: int
    learning_rate: float
    init_scale: float


class Run(NamedTuple):
    method: str
    batch_size: int
    learning_rate: float
    init_scale: float
    seed: int
    test_error: float | None  # None if it diverged
    seconds_per_step: float
    activation_bytes: int

    @property
    def setting(self) -> Setting:
        return Setting(*self[:4])


class Store:
    """The runs of one experiment, in a JSON file that may hold other experiments too. None of them is ever dropped."""

    def __init__(self, path: Path | None, experiment: dict[str, Any]) -> None:
        self.path, self.experiment = path, experiment
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
        self.runs = {(run.setting, run.seed): run for run in self._read()[1]}

    def _read(self) -> tuple[list[Any], list[Run]]:
        """The other experiments, and the runs of this one."""
        if self.path is None or not self.path.exists():
            return [], []
        try:
            stored = json.loads(self.path.read_bytes())
            if stored["format"] != FORMAT:
                raise ValueError(f"its format is {stored['format']}, and this release reads {FORMAT}")
            ours = [entry for entry in stored["experiments"] if entry["experiment"] == self.experiment]
            others = [entry for entry in stored["experiments"] if entry not in ours]
            return others, [Run(**run) for entry in ours for run in entry["runs"]]
        except (ValueError, KeyError, TypeError) as error:
            raise ArgumentError(
                f"{self.path} is not a results file that can be resumed ({error}); choose another"
            ) from error

    def add(self, run: Run) -> None:
        others, stored = self._read()  # another process may have added some
        self.runs |= {(found.setting, found.seed): found for found in (*stored, run)}
        if self.path is not None:
            ours = {"experiment": self.experiment, "runs": [found._asdict() for found in self.runs.values()]}
            write_json(self.path, {"format": FORMAT, "experiments": [*others, ours]})
