import functools
import json
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import normkit
from normkit.lab.compare import data, experiment, results
from normkit.lab.compare.report import Chance, Comparison
from normkit.lab.compare.results import METHODS, Run, Store

QUICK = {"batch_sizes": [32], "seeds": 1, "epochs": 1, "train_size": 64, "show_progress": False}


@pytest.mark.heavy
def test_every_method_learns():
    result = normkit.compare(**QUICK | {"epochs": 2, "train_size": None})
    assert [run.method for run in result.runs] == list(METHODS)
    assert all(run.test_error < 0.6 for run in result.runs) and result.runs[0].test_error < 0.05


def test_an_interrupted_run_resumes(tmp_path, monkeypatch):
    trained, train, options = [], experiment.train, QUICK | {"methods": ["batch", "group", "none"]}

    def interrupted_once(*arguments):
        trained.append(arguments[2].method)
        if len(trained) == 2:
            raise KeyboardInterrupt
        return train(*arguments)

    monkeypatch.setattr(experiment, "train", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        normkit.compare(results=tmp_path / "runs.json", **options)
    resumed = normkit.compare(results=tmp_path / "runs.json", **options)
    assert trained == ["batch", "group", "group", "none"]
    assert [run.test_error for run in resumed.runs] == [run.test_error for run in normkit.compare(**options).runs]

    normkit.compare(results=tmp_path / "runs.json", **options | {"train_size": 32})
    assert [len(entry["runs"]) for entry in json.loads((tmp_path / "runs.json").read_text())["experiments"]] == [3, 3]


def test_format_1_opens():
    path = Path(__file__).with_name("results_format_1.json")
    runs = Store(path, json.loads(path.read_text())["experiments"][0]["experiment"]).runs.values()
    assert [(run.method, run.batch_size, run.seed) for run in runs] == [("batch", 32, 0)]


def test_another_file_is_never_overwritten(tmp_path):
    (tmp_path / "notes.json").write_text('{"mine": 1}')
    with pytest.raises(normkit.ArgumentError, match="not a results file"):
        normkit.compare(results=tmp_path / "notes.json", **QUICK)
    assert (tmp_path / "notes.json").read_text() == '{"mine": 1}'


def test_divergence_is_a_result(tmp_path):
    result = normkit.compare(methods=["none"], learning_rates=[1e12], **QUICK | {"epochs": 4})
    assert result.runs[0].test_error is None and "every run diverged" in str(result)
    result.plot(tmp_path / "plot.png")


def test_a_users_model_is_copied():
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    weight = model[0].weight.clone()
    assert all(run.test_error is not None for run in normkit.compare(model=model, **QUICK).runs)
    assert torch.equal(model[0].weight, weight) and type(model[1]) is nn.BatchNorm2d


def test_a_winner_is_named_only_when_the_seeds_tell():
    errors = {
        ("batch", 32): [0.10, 0.11, 0.10],
        ("group", 32): [0.20, 0.21, 0.19],
        ("batch", 2): [0.2, 0.3, 0.1],
        ("group", 2): [0.19, 0.2, 0.18],
    }
    runs = [
        Run(*key, 0.1, 1.0, seed, error, 0.01, 1) for key, values in errors.items() for seed, error in enumerate(values)
    ]
    advice = Comparison({}, runs).recommendations()
    assert advice[32].startswith("use batch") and advice[2].startswith("the seeds cannot tell group")


IMAGES, LABELS = np.random.default_rng(0).integers(0, 255, (20, 3, 9, 8), np.uint8), np.arange(20) % 2


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES.transpose(0, 2, 3, 1), "labels": LABELS[:, None]},
        {"X": np.asfortranarray(IMAGES.astype(">f8")), "Y": np.eye(2)[LABELS]},
        {"arr_0": IMAGES, "arr_1": np.array(["cat", "dog"])[LABELS]},
        {"data": IMAGES, "target": LABELS * 7.0 + 1},
    ],
)
def test_npz_however_it_is_saved(tmp_path, arrays):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    assert data.load(tmp_path / "data.npz").digest() == data.load((IMAGES, LABELS)).digest()


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"pictures": IMAGES}, "needs arrays named x and y"),
        ({"x": IMAGES, "y": LABELS[:5]}, "one label each"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "finite"),
        ({"x": IMAGES, "y": LABELS * 0}, "two or more classes"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "plain arrays"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(normkit.ArgumentError, match=message):
        data.load(tmp_path / "data.npz")


def test_a_folder_of_mixed_images_among_stray_files(tmp_path):
    for name, level in (("dark", 50), ("light", 200)):
        (tmp_path / name).mkdir()
        grey = Image.new("L", (40, 25), level)
        for mode, file in (("L", "a.PNG"), ("RGB", "b.JPG"), ("RGBA", "c.png"), ("P", "d.gif"), ("CMYK", "e.tiff")):
            grey.convert(mode).save(tmp_path / name / file)
        Image.fromarray(np.full((7, 90), level * 257, np.uint16)).save(tmp_path / name / "f.png")
        for stray in ("Thumbs.db", ".DS_Store", "._a.PNG", "notes.txt", "paper.pdf"):
            (tmp_path / name / stray).write_text("no image")
    (tmp_path / "README.md").touch()
    (tmp_path / ".ipynb_checkpoints").mkdir()
    loaded = data.load(tmp_path)
    assert (loaded.classes, len(loaded.train_labels), len(loaded.test_labels)) == (2, 10, 2)
    assert (loaded.train_images - (2 * loaded.train_labels - 1).view(-1, 1, 1, 1)).abs().max() < 0.02

    (tmp_path / "dark/broken.jpg").write_text("no image")
    with pytest.raises(normkit.ArgumentError, match=r"broken\.jpg"):
        data.load(tmp_path)


def test_a_method_that_diverges_is_not_the_equal_of_one_that_does_not():
    errors = {"batch": [0.10, 0.11, 0.12], "none": [None, None, 0.11]}
    runs = [Run(name, 32, 0.1, 1.0, *seeded, 0.01, 1) for name in errors for seeded in enumerate(errors[name])]
    assert Comparison({}, runs).recommendations()[32].startswith("use batch")
    assert "2 of 3 diverged" in Comparison({}, runs[3:]).recommendations()[32]


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 10))


def test_a_method_that_cannot_run_is_named_before_any_training(monkeypatch):
    monkeypatch.setattr(experiment, "train", None)
    with pytest.raises(normkit.ArgumentError, match="'instance' cannot run"):
        normkit.compare(model=perceptron, methods=["batch", "instance"], **QUICK)


def test_default_methods_that_cannot_run_are_left_out():
    result = normkit.compare(model=perceptron, batch_sizes=[32], seeds=1, epochs=1, train_size=64)
    assert {"batch", "group", "none"} <= {run.method for run in result.runs}
    assert "Left out: the method 'instance' cannot run" in str(result)


def test_a_factory_may_return_one_model():
    model = perceptron()
    normkit.compare(model=lambda: model, methods=["group", "batch"], **QUICK)
    assert type(model[2]) is nn.BatchNorm1d and model[2].num_batches_tracked == 0


def test_a_grid_of_numpy_numbers_is_saved(tmp_path):
    grid = {"methods": ["none"], "batch_sizes": 2 ** np.arange(5, 6), "learning_rates": np.float32([0.1])}
    result = normkit.compare(results=tmp_path / "runs.json", **QUICK | grid)
    assert list(Store(tmp_path / "runs.json", result.experiment).runs.values()) == result.runs


def test_splits_under_other_names(tmp_path):
    for folder in ("Training/cat", "Training/dog", "Testing/cat"):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / folder / "a.png")
    loaded = data.load(tmp_path)
    assert (sorted(loaded.train_labels.tolist()), loaded.test_labels.tolist()) == ([0, 1], [0])
    (tmp_path / "Testing/cat").rename(tmp_path / "Testing/cats")
    with pytest.raises(normkit.ArgumentError, match="class 'cats'"):
        data.load(tmp_path)

    np.savez(tmp_path / "data.npz", x_train=IMAGES, y_train=LABELS, x_val=IMAGES[:7], y_val=LABELS[:7])
    assert len(data.load(tmp_path / "data.npz").test_labels) == 7


@pytest.mark.parametrize("scale", [1e20, 1e300])
def test_a_run_that_fails_at_initialization_has_diverged(tmp_path, scale):
    options = QUICK | {"init_scales": [scale, 1], "results": tmp_path / "runs.json", "train_size": 32}
    result = normkit.compare(**options)
    errors = {(run.method, run.init_scale): run.test_error for run in result.runs}
    assert len(errors) == 2 * len(METHODS) and errors["weight", scale] is None and errors["weight", 1] is not None
    assert "1 of 1 diverged" in str(result) and normkit.compare(**options).runs == result.runs


@pytest.mark.parametrize(
    "errors, chance, is_beaten",
    [
        ([0.5, 0.52], Chance(0.5, 1000), False),
        ([0.48, 0.52], Chance(0.5, 1000), False),  # 1.3 standard errors
        ([0.44, 0.52], Chance(0.5, 1000), True),  # 3.8
        ([0.05, 0.05], Chance.of(torch.arange(1000).lt(50).long()), False),  # it only names the common class
        ([0.0, 0.5], Chance(0.5, 4), True),
        ([1.0, None], Chance(0.5, 4), False),
    ],
)
def test_no_winner_is_named_unless_it_beats_chance(errors, chance, is_beaten):
    runs = [Run(method, 32, 0.1, 1.0, 0, error, 0.01, 1) for method, error in zip(METHODS, errors, strict=False)]
    assert ("no method beat chance" not in str(Comparison({}, runs, chance=chance))) == is_beaten


def test_noise_is_not_learned():
    noise = np.random.default_rng(0).normal(size=(200, 4, 4)), np.arange(200) % 2
    assert "no method beat chance" in str(normkit.compare(noise, methods=["batch", "none"], **QUICK))


class Classifier(nn.Module):
    def __init__(self, branch, warm_up=100):
        super().__init__()
        self.hidden, self.norm, self.head = nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 10)
        self.gate, self.branch, self.warm_up = nn.Parameter(torch.zeros(8)), branch, warm_up

    def forward(self, x):
        h = self.norm(self.hidden(x.flatten(1)))
        return self.head(h + self.gate * self.branch(h, self.training))


@pytest.mark.parametrize(
    "branch, warm_up, resumes",
    [
        (lambda h, training: h.clamp(min=0), 100, True),  # the same function, in other words
        (lambda h, training: h.relu(), 200, False),
        (lambda h, training: h.relu() * 1.001, 100, False),
        (lambda h, training: h.clamp(0, 6), 100, False),
        (lambda h, training: h.relu().detach(), 100, False),
        (lambda h, training: h.relu() if training else h, 100, False),
        (lambda h, training: nn.functional.dropout(h.relu(), 0.1, training), 100, False),
    ],
)
def test_only_a_model_that_computes_the_same_is_resumed(tmp_path, threads, branch, warm_up, resumes):
    compare = functools.partial(normkit.compare, methods=["batch"], results=tmp_path / "runs.json", **QUICK)
    threads(1)
    first = compare(model=lambda: Classifier(lambda h, training: h.relu()))
    threads(2)
    second = compare(model=lambda: Classifier(branch, warm_up))
    assert (second.runs == first.runs) == resumes and ("not resumed" in str(second)) != resumes
    assert len(json.loads((tmp_path / "runs.json").read_text())["experiments"]) == 2 - resumes


def test_writers_that_share_a_file_lose_nothing(tmp_path, monkeypatch):
    write = results.write_json
    monkeypatch.setattr(results, "write_json", lambda *arguments: (time.sleep(0.02), write(*arguments)))
    (tmp_path / "link.json").symlink_to("runs.json")
    writers = [
        threading.Thread(
            target=Store(tmp_path / ("runs.json", "link.json")[seed % 2], {"data": seed % 3}).add,
            args=[Run("none", 8, 0.1, 1.0, seed, 0.1, 0.1, 1)],
        )
        for seed in range(6)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    stored = json.loads((tmp_path / "runs.json").read_text())["experiments"]
    assert sorted(run["seed"] for entry in stored for run in entry["runs"]) == list(range(6))
    assert (tmp_path / "link.json").is_symlink()


def test_a_full_disk_leaves_the_results_as_they_were(tmp_path, monkeypatch):
    store = Store(tmp_path / "runs.json", {})
    store.add(Run("none", 8, 0.1, 1.0, 0, 0.1, 0.1, 1))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        store.add(Run("none", 8, 0.1, 1.0, 1, 0.1, 0.1, 1))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("offset, scale", [(1e12, 1), (0, 1e-60), (0, 1e300)])
def test_arrays_beyond_float32_keep_their_signal(offset, scale):
    loaded, plain = data.load((IMAGES * float(scale) + offset, LABELS)), data.load((IMAGES, LABELS))
    torch.testing.assert_close(loaded[:4], plain[:4])


@pytest.mark.parametrize(
    "shape, cause",
    [((20, 30000, 30000), "images of 30000×30000"), ((10**8, 32, 32), "values in"), ((40, 1024, 1024), "batch of 32")],
)
def test_absurd_images_are_refused(shape, cause):
    with pytest.raises(normkit.ArgumentError, match=f"{cause}.*the limit is"):
        normkit.compare((np.broadcast_to(np.uint8(0), shape), np.arange(40) % 2), batch_sizes=[32], train_size=32)


def test_unused_arrays_are_named(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=IMAGES, y_train=LABELS, x_test=IMAGES, names=np.array([{}]))
    assert data.load(tmp_path / "data.npz").notes == ("Ignored in data.npz: 'x_test', 'names'",)
