"""Labelled images from any of the sources, as standardized training and test tensors."""

import gzip
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.extras import require
from normkit.lab.compare.images import read_classes, visible
from normkit.lab.files import load_arrays

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

_IMAGES, _LABELS = ("x", "images", "data", "arr_0"), ("y", "labels", "target", "targets", "arr_1")
_TRAIN, _TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")

Split = tuple[Any, Any]  # images and labels


class Data(NamedTuple):
    train_images: Tensor
    train_labels: Tensor
    test_images: Tensor
    test_labels: Tensor
    classes: int

    def digest(self) -> str:
        return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in self[:4])).hexdigest()[:12]


def load(source: Any, train_size: int | None = None) -> Data:
    """`source` is "digits", "fashion-mnist", the path of an .npz or a folder, or a pair of images and labels."""
    train, test = _read(source)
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

    images = [torch.from_numpy(np.ascontiguousarray(array, np.float32)) for array in (train[0][chosen], test[0])]
    labels = [torch.from_numpy(np.searchsorted(names, array)) for array in (train[1][chosen], test[1])]
    spread, mean = torch.std_mean(images[0], (0, 2, 3), keepdim=True)
    images = [(tensor - mean) / torch.where(spread > 0, spread, 1.0) for tensor in images]
    return Data(images[0], labels[0], images[1], labels[1], len(names))


def _read(source: Any) -> tuple[Split, Split | None]:
    if not isinstance(source, (str, Path)):
        images, labels = source
        return (np.asarray(images), np.asarray(labels)), None
    if source == "digits":
        digits = require("sklearn.datasets").load_digits()
        return (digits.images, digits.target), None
    path = FASHION_MNIST if source == "fashion-mnist" else Path(source).expanduser()
    if not path.exists():
        hint = "on Debian, apt-get install dataset-fashion-mnist; or pass the folder of its four .gz files"
        known = "give digits, fashion-mnist, an .npz file or a folder"
        raise ArgumentError(f"{path} does not exist: {hint if path == FASHION_MNIST else known}")
    if not path.is_dir():
        return _read_npz(path)
    if (path / "train-images-idx3-ubyte.gz").exists():
        return _read_idx(path, "train"), _read_idx(path, "t10k")
    folders = {folder.name.lower(): folder for folder in visible(path) if folder.is_dir()}
    train, held = (next((folders[name] for name in names if name in folders), None) for names in (_TRAIN, _TEST))
    if train is not None and any(entry.is_dir() for entry in visible(train)):
        return read_classes(train), None if held is None else read_classes(held)
    return read_classes(path), None


def _read_idx(folder: Path, split: str) -> Split:
    images, labels = (
        gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()) for name in ("images-idx3", "labels-idx1")
    )
    shape = np.frombuffer(images, ">i4", count=3, offset=4)
    return np.frombuffer(images, np.uint8, offset=16).reshape(shape), np.frombuffer(labels, np.uint8, offset=8)


def _read_npz(path: Path) -> tuple[Split, Split | None]:
    loaded = load_arrays(path)
    arrays = {name.lower(): array for name, array in loaded.items()} if isinstance(loaded, dict) else {}

    def pair(*patterns: str) -> Any:
        keys = [[pattern.format(name) for name in names for pattern in patterns] for names in (_IMAGES, _LABELS)]
        found = [next((arrays[key] for key in options if key in arrays), None) for options in keys]
        return None if any(array is None for array in found) else tuple(found)

    train = pair("{}_train", "train_{}", "{}")
    if train is None:
        raise ArgumentError(
            f"{path} needs arrays named x and y, or x_train, y_train, x_test and y_test; it has {list(arrays)}"
        )
    return train, next(filter(None, (pair(f"{{}}_{name}", f"{name}_{{}}") for name in _TEST)), None)


def _tidy(images: Any, labels: Any) -> Split:
    """Images as (N, C, H, W), and one label for each."""
    if images.ndim not in (3, 4) or images.dtype.kind not in "biuf" or images.size == 0:
        raise ArgumentError(
            f"images must be numbers, as (N, H, W), (N, C, H, W) or (N, H, W, C); got {images.dtype} {images.shape}"
        )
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
    return images.transpose(0, 3, 1, 2) if images.shape[3] < images.shape[1] else images, labels
