"""Running the grid."""

import hashlib
import itertools
import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from normkit.errors import ArgumentError
from normkit.extras import require
from normkit.lab.compare import data as datasets
from normkit.lab.compare.networks import Model, fresh, obstacle_to_running
from normkit.lab.compare.report import Comparison
from normkit.lab.compare.results import METHODS, Setting, Store
from normkit.lab.compare.training import train
from normkit.ops import checks
from normkit.table import progress


def compare(
    data: Any = "digits",
    *,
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

    `data` is "digits", "fashion-mnist", the path of an .npz or of a folder of class folders, or (images, labels).
    `model` is a classifier with BatchNorm layers, which are replaced, or a function that builds one. By default all
    methods that can run in it are tried. Learning rates are for batch size 32 and are scaled in proportion. Each
    finished run goes into the JSON file `results`, and runs found there are not repeated.
    """
    settings = _settings(METHODS if methods is None else methods, batch_sizes, learning_rates, init_scales)
    for name, value in (("seeds", seeds), ("epochs", epochs), ("train_size", 1 if train_size is None else train_size)):
        checks.integer(name, value)
    require("scipy.stats")  # now, and not after the training
    loaded = datasets.load(data, train_size)
    if max(batch_sizes) > len(loaded.train_labels):
        raise ArgumentError(f"batch size {max(batch_sizes)} exceeds the {len(loaded.train_labels)} training images")

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        sample = fresh(model, loaded)
        # The initial weights tell apart models that print alike.
        identity = repr(sample).encode() + b"".join(
            p.detach().cpu().float().numpy().round(3).tobytes() for p in sample.parameters()
        )
        network = (
            "six convolutions"
            if model is None
            else f"{type(sample).__name__} {hashlib.sha256(identity).hexdigest()[:12]}"
        )
        experiment = {
            "data": loaded.digest(),
            "train_size": len(loaded.train_labels),
            "network": network,
            "epochs": epochs,
        }
        store = Store(None if results is None else Path(results), experiment)
        obstacles = {
            method: obstacle
            for method in dict.fromkeys(setting.method for setting in settings)
            if (obstacle := obstacle_to_running(model, loaded, method, min(batch_sizes))) is not None
        }
        settings = [setting for setting in settings if setting.method not in obstacles]
        if obstacles and (methods is not None or not settings):
            raise ArgumentError(next(iter(obstacles.values())))
        wanted = [(setting, seed) for seed in range(seeds) for setting in settings]
        missing = [key for key in wanted if key not in store.runs]
        with progress("compare", len(missing), show_progress) as begin:
            for setting, seed in missing:
                begin("{}, batch {}, learning rate {:g}, init {:g}, seed {}".format(*setting, seed))
                store.add(train(model, loaded, setting, seed, epochs, torch.device(device)))
    return Comparison(experiment, [store.runs[key] for key in wanted], list(obstacles.values()))


def _settings(
    methods: Sequence[str], batch_sizes: Sequence[int], learning_rates: Sequence[float], init_scales: Sequence[float]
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
