"""Reading the arrays and checkpoints that users point the commands at, and writing results safely."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normkit.errors import ArgumentError
from normkit.extras import require


def load_arrays(path: str | Path) -> Any:
    """The array in an .npy file, or a dict of those in an .npz. Nothing is unpickled."""
    import zipfile

    import numpy as np

    try:
        loaded = np.load(path)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ArgumentError(
            f"{path} is not an .npy or .npz file of plain arrays: {str(error).split('. ')[0]}"
        ) from error


def load_tensor(path: str | Path) -> Tensor:
    array = load_arrays(path)
    if isinstance(array, dict) or array.dtype.kind not in "biuf":
        raise ArgumentError(f"{path} must hold one array of real numbers, as numpy.save writes it")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def load_state(path: str | Path, expected: Mapping[str, Any]) -> dict[str, Tensor]:
    """A state dict with the `expected` keys, also from inside a training checkpoint or saved from a wrapper."""
    try:
        if Path(path).suffix.lower() == ".safetensors":
            loaded = require("safetensors.torch").load_file(path)
        else:
            loaded = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, ImportError):
        raise
    except Exception as error:  # each way of being the wrong kind of file has its own type
        raise ArgumentError(f"{path} is not a state dict saved by torch.save or safetensors") from error

    tables = [loaded, *loaded.values()] if isinstance(loaded, Mapping) else []
    states = [
        _unwrapped(t, expected) for t in tables if isinstance(t, Mapping) and all(isinstance(key, str) for key in t)
    ]
    best = max(states, key=lambda state: len(state.keys() & expected.keys()), default={})
    best = {key: value for key, value in expected.items() if key.endswith("num_batches_tracked")} | best
    for key in [*expected, *best]:
        if key not in best or key not in expected:
            raise ArgumentError(f"{path} does not fit the model: {key!r} is in only one of them")
        if getattr(best[key], "shape", None) != getattr(expected[key], "shape", None):
            raise ArgumentError(f"{path} does not fit the model: {key!r} has another shape there")
    return best


def _unwrapped(state: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """Without the prefixes that DistributedDataParallel, torch.compile and training frameworks add."""
    for prefix in ("model.", "module.", "_orig_mod.", "module."):
        if state and all(key.startswith(prefix) for key in state) and not state.keys() & expected.keys():
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return dict(state)


def write_json(path: str | Path, data: Any) -> None:
    """All or nothing, so that an interruption never leaves half a file."""
    partial = Path(f"{path}.{os.getpid()}.partial")
    partial.write_text(json.dumps(data, indent=1, allow_nan=False) + "\n", encoding="utf-8")
    partial.replace(path)
