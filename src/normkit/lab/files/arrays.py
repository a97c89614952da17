"""NumPy's files. Nothing is unpickled, and nothing is read before its size is known."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.lab import limits


def _members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if path.suffix.lower() == ".npy" or not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            yield path.stem, file
        return
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as member:
                    yield name.removesuffix(".npy"), member


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it starts as neither does" if "magic" in str(error) else str(error).split(". ")[0]
        raise ArgumentError(f"{path} is not an .npy or .npz file of plain arrays: {cause}") from error


def shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    """The name and shape of each array in an .npy or .npz file, from the headers alone."""
    shapes = {}
    with _reading(path):
        for name, file in _members(path):
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shapes[name] = read(file)[0]
        if not shapes:
            raise ValueError("it holds none")
    return shapes


def load_arrays(path: Path, names: list[str]) -> list[np.ndarray]:
    shapes = shapes_in(path)
    limits.at_most(f"values in {path}", sum(math.prod(shapes[name]) for name in names), limits.DATA_VALUES)
    with _reading(path):
        arrays = {name: np.lib.format.read_array(file) for name, file in _members(path) if name in names}
    return [arrays[name] for name in names]


def load_tensor(path: str | Path, most_values: int = limits.INPUT_VALUES) -> Tensor:
    """The one array in a file."""
    shapes = shapes_in(Path(path))
    if len(shapes) > 1:
        raise ArgumentError(f"{path} must hold one array, as numpy.save writes it; it has {len(shapes)}")
    ((name, shape),) = shapes.items()
    limits.check_shape(str(path), shape, most_values)
    (array,) = load_arrays(Path(path), [name])
    if array.dtype.kind not in "biuf":
        raise ArgumentError(f"{path} must hold real numbers, but its dtype is {array.dtype}")
    dtype = np.dtype(np.float64) if array.itemsize > 8 else array.dtype.newbyteorder("=")
    return torch.from_numpy(array.astype(dtype, order="C"))
