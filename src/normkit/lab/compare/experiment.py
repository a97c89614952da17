"""Running the grid."""

import itertools
import math
import numbers
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from normkit.errors import ArgumentError
from normkit.extras import require
from normkit.lab import limits
from normkit.lab.compare import data as datasets
from normkit.lab.compare.identity import describe_network
from normkit.lab.compare.networks import Model, obstacle_to_running
from normkit.lab.compare.report import Chance, Comparison
from normkit.lab.compare.results import METHODS, Setting, Store
from normkit.lab.compare.training import train
from normkit.spec import checks
from normkit.table import progress


def compare(
    data: Any = "digits",
    *,
    layout: str | None = None,
    methods: Sequence[str] | None = None,
    batch_sizes: Sequence[int] = (32, 8),
    learning_rates: Sequence[float] = (0.05,),
    init_scales: Sequence[float] = (1.0,),
    seeds: int = 3,
    epochs: int = 3,
    train_size: int | None = None,
    model: Model = None,
    results: str | Path | None = None,
    device: str = "cpu",
    show_progress: bool = True,
) -> Comparison:
    """Train one network with each method, batch size, learning rate, initialization scale and seed.

    Args:
        data: "digits", "fashion-mnist", the path of an .npz or of a folder of class folders, or (images, labels).
        layout: Whether the folders at the top of `data` are "classes" or "splits", if their names leave that open.
        methods: The names of the methods. By default, all that can run in the model.
        batch_sizes: The batch sizes to try. Each gets its own recommendation.
        learning_rates: The rates to try. They are for batch size 32, and are scaled in proportion.
        init_scales: The factors on the initial weights to try.
        seeds: How often each setting is trained.
        epochs: The length of each run.
        train_size: Use only this many training images.
        model: A classifier with BatchNorm layers, which are replaced, or a function that builds one.
        results: A JSON file that keeps each finished run. Runs found there are not repeated.
        device: Where to train.
        show_progress: Whether to write the progress, and notes on the data, to stderr.

    Example:
        >>> print(normkit.compare(methods=["batch", "group"], batch_sizes=[32], epochs=1))  # doctest: +SKIP
    """
    limits.check_count("seeds", seeds, limits.SEEDS)
    limits.check_count("epochs", epochs, limits.EPOCHS)
    checks.integer("train_size", 1 if train_size is None else train_size)
    settings = _settings(METHODS if methods is None else methods, batch_sizes, learning_rates, init_scales, seeds)
    where = limits.usable_device(device)
    require("scipy.stats")  # now, and not after the training
    loaded = datasets.load(data, train_size, layout)
    _check_batch_size(max(setting.batch_size for setting in settings), loaded, where)

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        obstacles = {
            method: obstacle
            for method in dict.fromkeys(setting.method for setting in settings)
            if (obstacle := obstacle_to_running(model, loaded, method, min(batch_sizes))) is not None
        }
        settings = [setting for setting in settings if setting.method not in obstacles]
        if obstacles and (methods is not None or not settings):
            raise ArgumentError(next(iter(obstacles.values())))
        experiment = {
            "data": loaded.digest(),
            "train_size": len(loaded.train_labels),
            **describe_network(model, loaded),
            "epochs": int(epochs),
        }
        store = Store(None if results is None else Path(results), experiment)
        wanted = [(setting, seed) for seed in range(seeds) for setting in settings]
        missing = [key for key in wanted if key not in store.runs]
        if missing:
            store.add()  # a file that cannot be written shows now, and not after a run
        notes = [*loaded.notes, *(_not_resumed(store) if len(missing) == len(wanted) else [])]
        for note in notes if show_progress and missing else ():
            print(f"{note}.", file=sys.stderr)
        with progress("compare", len(missing), show_progress) as begin:
            for setting, seed in missing:
                begin("{}, batch {}, learning rate {:g}, init {:g}, seed {}".format(*setting, seed))
                if (setting, seed) not in store.runs:  # another process may have done it by now
                    store.add(train(model, loaded, setting, seed, epochs, where))
    runs = [store.runs[key] for key in wanted]
    return Comparison(experiment, runs, list(obstacles.values()), notes, Chance.of(loaded.test_labels))


def _check_batch_size(size: int, data: datasets.Data, device: torch.device) -> None:
    if size > len(data.train_labels):
        raise ArgumentError(f"batch size {size} exceeds the {len(data.train_labels)} training images")
    if device.type == "cpu":
        limits.at_most(f"pixels in a batch of {size} images", size * data.pixels, limits.CPU_BATCH_PIXELS)


def _not_resumed(store: Store) -> list[str]:
    """Other data or epochs explain themselves. A network that looks the same but computes something else does not."""
    ours = store.experiment | {"function": None}
    if any(other | {"function": None} == ours for other in store.other_experiments):
        return ["The saved runs of a similar model were kept but not resumed, since it may compute something else"]
    return []


def _settings(
    methods: Sequence[str],
    batch_sizes: Sequence[int],
    learning_rates: Sequence[float],
    init_scales: Sequence[float],
    seeds: int,
) -> list[Setting]:
    if isinstance(methods, str):
        raise ArgumentError(f"methods must be a list, such as [{methods!r}]")
    for name, values in (
        ("batch_sizes", batch_sizes),
        ("learning_rates", learning_rates),
        ("init_scales", init_scales),
    ):
        if isinstance(values, numbers.Number):
            raise ArgumentError(f"{name} must be a list, such as [{values!r}]")
    lists = methods, batch_sizes, learning_rates, init_scales
    limits.at_most("runs", int(seeds) * math.prod(map(len, lists)), limits.RUNS)
    for method in methods:
        if method not in METHODS:
            raise ArgumentError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    for size in batch_sizes:
        checks.integer("each batch size", size)
    for value in (*learning_rates, *init_scales):
        checks.number("each learning rate and initialization scale", value, lowest=1e-30)
    # As Python's own numbers, which JSON can hold.
    grid = itertools.product(methods, map(int, batch_sizes), map(float, learning_rates), map(float, init_scales))
    settings = list(dict.fromkeys(itertools.starmap(Setting, grid)))
    if not settings:
        raise ArgumentError("methods, batch_sizes, learning_rates and init_scales each need at least one value")
    return settings
