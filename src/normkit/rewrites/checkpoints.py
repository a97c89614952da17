"""Reading a state dict in the forms that users save, and loading all of it or none."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normkit.errors import ArgumentError


def read_state_dict(source: Mapping[str, Tensor] | str | os.PathLike[str]) -> dict[str, Tensor]:
    if isinstance(source, Mapping):
        return copy.copy(source) if isinstance(source, dict) else dict(source)  # the copy keeps the versions
    path = Path(source)
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise ArgumentError(f"{path} holds no .safetensors file")
    if files[0].suffix != ".safetensors":
        return read_state_dict(torch.load(path, map_location="cpu", weights_only=True))
    from safetensors.torch import load_file

    return {key: value for file in files for key, value in load_file(file).items()}


def load_whole(model: nn.Module, state: dict[str, Any]) -> None:
    """Of tensors that are tied, one is enough, since safetensors saves no more."""
    own, aliases = model.state_dict(), model.state_dict(keep_vars=True)
    given = {id(tensor): state[key] for key, tensor in aliases.items() if key in state}
    state.update(
        {key: given[id(tensor)] for key, tensor in aliases.items() if key not in state and id(tensor) in given}
    )
    missing = [key for key in own if key not in state and not key.endswith("num_batches_tracked")]
    unexpected = [key for key in state if key not in own and key not in aliases and not key.endswith(".swapped_to")]
    misfits = [
        key for key in own if isinstance(own[key], Tensor) and key in state and state[key].numel() != own[key].numel()
    ]
    for keys, fault in ((missing, "lacks"), (unexpected, "has no place for"), (misfits, "has another size of")):
        if keys:
            subject = "the model" if keys is unexpected else "the state dict"
            raise ArgumentError(f"{subject} {fault} {', '.join(keys[:3])}{' and more' * (len(keys) > 3)}")
    model.load_state_dict(state)
