"""Labelled images from any of the sources, as standardized training and test tensors."""

import gzip
import hashlib
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.extras import require
from normkit.lab import limits
from normkit.lab.compare.folders import LAYOUTS, TESTING, TRAINING, list_images
from normkit.lab.compare.images import read_images
from normkit.lab.files import load_arrays, shapes_in
from normkit.lab.names import listed

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

_IMAGES, _LABELS = ("x", "images", "data", "arr_0"), ("y", "labels", "target", "targets", "arr_1")

Split = tuple[Any, Any]  # images and labels


class Data(NamedTuple):
    train_images: Tensor
    train_labels: Tensor
    test_images: Tensor
    test_labels: Tensor
    classes: int
    notes: tuple[str, ...] = ()  # what was ignored, and what had to be decided

    @property
    def pixels(self) -> int:
        return math.prod(self.train_images.shape[2:])

    @property
    def bulk_size(self) -> int:
        """How many images go through at once to initialize or test a network."""
        return min(256, limits.CPU_BATCH_PIXELS // self.pixels)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self[:4]:
            digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()[:12]


def load(source: Any, train_size: int | None = None, layout: str | None = None) -> Data:
    """`source` is "digits", "fashion-mnist", the path of an .npz or a folder, or a pair of images and labels."""
    if layout not in (None, *LAYOUTS):
        raise ArgumentError(f"unknown layout {layout!r}; choose from {', '.join(LAYOUTS)}")
    train, test, notes = _read(source, layout)
    train, test = _tidy(*train), None if test is None else _tidy(*test)
    generator = np.random.default_rng(0)
    if test is None:  # every fifth image of each class, from the second on, so that each class is trained
        order = generator.permutation(len(train[1]))
        held = np.concatenate([order[train[1][order] == label][1::5] for label in np.unique(train[1])])
        kept = np.setdiff1d(order, held)
        train, test = (train[0][kept], train[1][kept]), (train[0][held], train[1][held])
    chosen = generator.permutation(len(train[1]))[:train_size]
    names = np.unique(np.concatenate([train[1], test[1]]))
    if len(names) < 2 or len(test[1]) == 0:
        raise ArgumentError(f"the data needs two or more classes of two or more images; it has {len(names)} classes")
    if len(unseen := np.setdiff1d(names, train[1])):
        raise ArgumentError(f"the test set has the class {unseen.tolist()[0]!r}, which the training set lacks")
    if train[0].shape[1:] != test[0].shape[1:]:
        raise ArgumentError(f"training images have shape {train[0].shape[1:]}, but test images {test[0].shape[1:]}")

    images = _standardized(train[0][chosen], test[0])
    labels = [torch.from_numpy(np.searchsorted(names, array)) for array in (train[1][chosen], test[1])]
    sample = images[0][:256]
    if (sample - sample.roll(1, 0)).abs().amax((1, 2, 3)).median() < 1e-3:
        notes.append("Most images look the same: they are blank, or a few extreme values set the scale")
    return Data(images[0], labels[0], images[1], labels[1], len(names), tuple(notes))


def _standardized(train: np.ndarray, test: np.ndarray) -> list[Tensor]:
    """Both by the mean and spread of each channel over the whole training set."""
    low, high = float(train.min()), float(train.max())
    size = max(abs(low), abs(high))
    if low < high and not (1e-15 < size < 1e15 and high - low > 0.01 * size):  # float32 would lose the signal
        train, test = ((array.astype(np.float64) - (low / 2 + high / 2)) / size for array in (train, test))
    images = [torch.from_numpy(np.ascontiguousarray(array, np.float32)) for array in (train, test)]
    spread, mean = torch.std_mean(images[0], (0, 2, 3), keepdim=True)
    return [(tensor - mean) / torch.where(spread > 0, spread, 1.0) for tensor in images]


def _read(source: Any, layout: str | None) -> tuple[Split, Split | None, list[str]]:
    if not isinstance(source, (str, Path)):
        images, labels = source
        return (np.asarray(images), np.asarray(labels)), None, []
    if source == "digits":
        digits = require("sklearn.datasets").load_digits()
        return (digits.images, digits.target), None, []
    path = FASHION_MNIST if source == "fashion-mnist" else Path(source).expanduser()
    if not path.exists():
        hint = "on Debian, apt-get install dataset-fashion-mnist; or pass the folder of its four .gz files"
        known = "give digits, fashion-mnist, an .npz file or a folder"
        raise ArgumentError(f"{path} does not exist: {hint if path == FASHION_MNIST else known}")
    if not path.is_dir():
        return _read_npz(path)
    if (path / "train-images-idx3-ubyte.gz").exists():
        return _read_idx(path, "train"), _read_idx(path, "t10k"), []
    return _read_folder(path, layout)


def _read_folder(path: Path, layout: str | None) -> tuple[Split, Split | None, list[str]]:
    listing = list_images(path, layout)
    named = [(file, name) for split in (listing.train, listing.test) for name in split for file in split[name]]
    images, notes = read_images([file for file, _ in named])  # both splits together, for one scale
    labels, count = np.array([name for _, name in named]), sum(map(len, listing.train.values()))
    test = (images[count:], labels[count:]) if listing.test else None
    return (images[:count], labels[:count]), test, listing.notes + notes


def _read_idx(folder: Path, split: str) -> Split:
    try:
        images, labels = (
            gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
            for name in ("images-idx3", "labels-idx1")
        )
        shape = np.frombuffer(images, ">i4", count=3, offset=4)
        return np.frombuffer(images, np.uint8, offset=16).reshape(shape), np.frombuffer(labels, np.uint8, offset=8)
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise ArgumentError(f"one of the {split}-*.gz files in {folder} is damaged: {error}") from error


def _read_npz(path: Path) -> tuple[Split, Split | None, list[str]]:
    shapes = shapes_in(path)
    spelling = {name.lower(): name for name in shapes}

    def pair(*splits: str) -> list[str]:
        """The names of the images and the labels, in the first of the splits that has both."""
        for split in splits:
            patterns = (f"{{}}_{split}", f"{split}_{{}}") if split else ("{}",)
            keys = [[pattern.format(name) for name in names for pattern in patterns] for names in (_IMAGES, _LABELS)]
            found = [[spelling[key] for key in options if key in spelling] for options in keys]
            if all(found):
                return [options[0] for options in found]
        return []

    train, test = pair(*TRAINING, ""), pair(*TESTING)
    if not train:
        raise ArgumentError(
            f"{path} needs arrays named x and y, or x_train, y_train, x_test and y_test; it has {list(shapes)}"
        )
    for name in train[:1] + test[:1]:
        _check_size(shapes[name])
    arrays, ignored = load_arrays(path, train + test), [name for name in shapes if name not in train + test]
    notes = [f"Ignored in {path.name}: {listed(ignored, 5)}"] if ignored else []
    return (arrays[0], arrays[1]), (arrays[2], arrays[3]) if test else None, notes


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[3] < shape[1]


def _check_size(shape: tuple[int, ...]) -> None:
    if len(shape) in (3, 4):
        height, width = shape[1:3] if _is_channels_last(shape) else shape[-2:]
        limits.at_most(f"pixels in images of {height}×{width}", height * width, limits.IMAGE_PIXELS)
        limits.at_most("values in one image", math.prod(shape[1:]), limits.IMAGE_VALUES)
    limits.at_most("values in the images", math.prod(shape), limits.DATA_VALUES)


def _tidy(images: Any, labels: Any) -> Split:
    """Images as (N, C, H, W), and one label for each."""
    if images.ndim not in (3, 4) or images.dtype.kind not in "biuf" or images.size == 0:
        raise ArgumentError(
            f"images must be numbers, as (N, H, W), (N, C, H, W) or (N, H, W, C); got {images.dtype} {images.shape}"
        )
    _check_size(images.shape)
    if labels.ndim == 2 and (
        labels.shape[1] == 1 or (labels.dtype.kind in "biuf" and ((labels != 0).sum(1) == 1).all())
    ):
        labels = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)
    if labels.shape != images.shape[:1]:
        raise ArgumentError(f"{len(images)} images need one label each, but the labels have shape {labels.shape}")
    if not np.isfinite(images).all() or (labels.dtype.kind == "f" and (labels != labels.round()).any()):
        raise ArgumentError("the images must be finite, and the labels names or whole numbers")
    if images.ndim == 3:
        return images[:, None], labels
    return images.transpose(0, 3, 1, 2) if _is_channels_last(images.shape) else images, labels
