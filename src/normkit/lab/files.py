"""Reading the arrays and checkpoints that users point the commands at, and writing results safely."""

import argparse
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


def _plain_values() -> list[Any]:
    """What training scripts save beside the weights: their arguments, and scores that NumPy computed."""
    import numpy as np

    numbers = [type(np.dtype(code)) for code in ("f4", "f8", "i4", "i8")]
    return [argparse.Namespace, type(Path()), np.float64().__reduce__()[0], np.dtype, *numbers]


def load_state(path: str | Path, expected: Mapping[str, Any]) -> dict[str, Tensor]:
    """A state dict with the `expected` keys, also from inside a training checkpoint or saved from a wrapper."""
    try:
        if Path(path).suffix.lower() == ".safetensors":
            loaded = require("safetensors.torch").load_file(path)
        else:
            with torch.serialization.safe_globals(_plain_values()):
                loaded = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, ImportError):
        raise
    except Exception as error:  # each way of being the wrong kind of file has its own type
        if "Unsupported global" in str(error):
            raise ArgumentError(
                f"{path} holds Python objects, which are unsafe to load; save the state dict alone"
            ) from error
        raise ArgumentError(f"{path} is not a state dict saved by torch.save or safetensors") from error

    # The model's own weights come before others of the same shape, such as a moving average.
    usual = "model", "state_dict", "model_state_dict", "model_state", "net"
    tables = [loaded, *map(loaded.get, usual), *loaded.values()] if isinstance(loaded, Mapping) else []
    states = [_unwrapped(table, expected) for table in tables if isinstance(table, Mapping)]
    best = max(states, key=lambda state: len(state.keys() & expected.keys()), default={})
    best = {key: value for key, value in expected.items() if key.endswith("num_batches_tracked")} | best
    # safetensors keeps tied weights under one of their names.
    places = {key: (t.data_ptr(), t.shape) for key, t in expected.items() if isinstance(t, Tensor)}
    found = {place: best[key] for key, place in places.items() if key in best}
    best = {key: found[place] for key, place in places.items() if place in found} | best
    for key in [*expected, *best]:
        if key not in best or key not in expected:
            raise ArgumentError(f"{path} does not fit the model: {key!r} is in only one of them")
        if getattr(best[key], "shape", None) != getattr(expected[key], "shape", None):
            raise ArgumentError(f"{path} does not fit the model: {key!r} has another shape there")
    return best


def _unwrapped(state: Mapping[Any, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """Without the prefix that DistributedDataParallel, torch.compile or a training framework gave the model's keys."""
    if not any("_orig_mod." in key for key in expected):  # which marks each compiled part
        state = {str(key).replace("_orig_mod.", ""): value for key, value in state.items()}
    longest = max(expected, key=len, default="")
    prefixes = [key.removesuffix(longest) for key in state if isinstance(key, str) and key.endswith(longest)]
    prefix = min(prefixes, key=len, default="")
    keys = [key for key in state if isinstance(key, str) and key.startswith(prefix)]
    return {key.removeprefix(prefix): state[key] for key in keys}


def json_text(data: Any) -> str:
    return json.dumps(data, indent=1, allow_nan=False) + "\n"


def write_json(path: str | Path, data: Any) -> None:
    """All or nothing, so that an interruption never leaves half a file."""
    partial = Path(f"{path}.{os.getpid()}.partial")
    partial.write_text(json_text(data), encoding="utf-8")
    partial.replace(path)
