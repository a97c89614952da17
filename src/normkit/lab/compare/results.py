"""Finished runs, and the file that keeps them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from normkit.errors import ArgumentError
from normkit.lab.files import write_json
from normkit.registry import names_with_weight_along

FORMAT = 1
REFERENCE_BATCH = 32  # learning rates are given for this batch size

OUT_FOLDER, RESULTS_FILE, PLOT_FILE = "normkit-compare", "results.json", "errors.png"  # what the command writes
PLOT_MARK = "Plotted by normkit compare"

# Whatever can take Batch Norm's place, and three ways of doing without a norm.
METHODS = (*names_with_weight_along("channels"), "layer", "weight", "normalizer-free", "none")


class Setting(NamedTuple):
    """What the runs of `compare` have in common if they differ only in their seed.

    Attributes:
        method: The method's name.
        batch_size: The samples in a step.
        learning_rate: The rate at batch size 32, from which the one used is scaled.
        init_scale: The factor on the initial weights.
    """

    method: str
    batch_size: int
    learning_rate: float
    init_scale: float


class Run(NamedTuple):
    """One training run of `compare`.

    Attributes:
        method: The method's name.
        batch_size: The samples in a step.
        learning_rate: As in `Setting`.
        init_scale: As in `Setting`.
        seed: The random seed.
        test_error: The share of test images that it got wrong, or None if it diverged.
        seconds_per_step: The time of a training step, or 0 if it diverged at initialization.
        activation_bytes: What a step keeps for backward, or 0 if it diverged at initialization.
    """

    method: str
    batch_size: int
    learning_rate: float
    init_scale: float
    seed: int
    test_error: float | None
    seconds_per_step: float
    activation_bytes: int

    @property
    def setting(self) -> Setting:
        """Its method, batch size, learning rate and initialization scale."""
        return Setting(*self[:4])


def is_own_plot(image: Path) -> bool:
    """Results may be kept inside the folder of the data, where a plot must not pass for a training image."""
    if image.name == PLOT_FILE and (image.parent.name == OUT_FOLDER or image.with_name(RESULTS_FILE).exists()):
        return True
    with image.open("rb") as file:
        return PLOT_MARK.encode() in file.read(1024)


class Store:
    """The runs of one experiment, in a JSON file that may hold other experiments too. None of them is ever dropped."""

    def __init__(self, path: Path | None, experiment: dict[str, Any]) -> None:
        # Resolved, so that a link stays a link, and every name of the file has the same lock.
        self.path, self.experiment = None if path is None else path.expanduser().resolve(), experiment
        others, stored = self._read()  # needs no lock, since the file is replaced whole
        self.runs = {(run.setting, run.seed): run for run in stored}
        self.other_experiments = [entry["experiment"] for entry in others]

    def _read(self) -> tuple[list[Any], list[Run]]:
        """The other experiments, and the runs of this one."""
        if self.path is None or not self.path.exists() or not (content := self.path.read_bytes()):
            return [], []
        try:
            stored = json.loads(content)
            if stored["format"] != FORMAT:
                raise ValueError(f"its format is {stored['format']}, and this release reads {FORMAT}")
            ours = [entry for entry in stored["experiments"] if entry["experiment"] == self.experiment]
            others = [entry for entry in stored["experiments"] if entry not in ours]
            return others, [Run(**run) for entry in ours for run in entry["runs"]]
        except (ValueError, KeyError, TypeError) as error:
            raise ArgumentError(
                f"{self.path} is not a results file that can be resumed ({error}); choose another"
            ) from error

    def add(self, *runs: Run) -> None:
        """Saves the runs, and takes in those that other processes have saved meanwhile."""
        if self.path is None:
            self.runs |= {(run.setting, run.seed): run for run in runs}
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self.path}.lock"):
            others, stored = self._read()
            self.runs |= {(run.setting, run.seed): run for run in (*runs, *stored)}  # the first to finish counts
            ours = {"experiment": self.experiment, "runs": [run._asdict() for run in self.runs.values()]}
            write_json(self.path, {"format": FORMAT, "experiments": [*others, ours]})
