"""Everything that a checkpoint file or a model's folder holds, under dotted names."""

import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from normkit.errors import ArgumentError
from normkit.extras import require
from normkit.lab.files.unpickling import StandIn, unpickle

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_SHARD = re.compile(r"-\d{5}-of-\d{5}")
# What Hugging Face's libraries call a model's weights, and what their trainers save beside them.
_MODEL_FILES = ("model", "pytorch_model", "diffusion_pytorch_model")
_TRAINER_FILES = re.compile(r"optimizer|scheduler|scaler|rng_state|random_states|training_args")


class Entry(NamedTuple):
    table: str  # the dotted name of the dict or module that holds it
    value: Any


def names_a_checkpoint(text: str) -> bool:
    """As against a model, whose name may be that of a folder of other things."""
    path = Path(text).expanduser()
    if path.exists():
        return path.is_file() or os.sep in text or bool(_weights_files(path))
    return ":" not in text and (os.sep in text or path.suffix.lower() in _SUFFIXES)


def weights_file(path: Path) -> Path:
    """The file itself, or in a folder the model's one file or the index of its shards."""
    if not path.exists():
        raise ArgumentError(f"{path} does not exist")
    if not path.is_dir():
        return path
    files = _weights_files(path)
    usual = [file for file in files if file.name.split(".")[0] in _MODEL_FILES]
    if usual or len(files) == 1:
        return min(usual or files, key=_preference)
    choices = files or [part for part in sorted(path.iterdir()) if part.is_dir() and _weights_files(part)]
    if choices:
        raise ArgumentError(f"{path} is not one model's folder; give one of: {', '.join(c.name for c in choices)}")
    raise ArgumentError(f"{path} holds no weights, such as model.safetensors or the index of its shards")


def _weights_files(folder: Path) -> list[Path]:
    return [
        file
        for file in sorted(folder.iterdir())
        if (_is_index(file) or file.suffix.lower() in _SUFFIXES)
        and not (file.name.startswith(".") or _SHARD.search(file.name) or _TRAINER_FILES.match(file.name))
    ]


def _is_index(file: Path) -> bool:
    return file.suffix == ".json" and ".index" in file.suffixes


def _preference(file: Path) -> tuple[bool, int, bool]:
    """Diffusers keeps the live weights as the variant "non_ema". Other variants, such as "fp16", are copies."""
    variants = set(file.suffixes) - {*_SUFFIXES, ".index", ".json"}
    return ".non_ema" not in variants, len(variants), ".safetensors" not in file.suffixes


def read_checkpoint(file: Path) -> dict[str, Entry]:
    if _SHARD.search(file.name):
        raise ArgumentError(f"{file} is one shard of several; give their folder, with its index")
    parts = _shards(file) if _is_index(file) else [file]
    return {name: entry for part in parts for name, entry in _entries(_load(part), "", set())}


def _shards(index: Path) -> list[Path]:
    try:
        shards = [index.with_name(name) for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ArgumentError(f"{index} needs a weight_map that names files in its own folder: {error}") from error
    for shard in shards:
        if not shard.exists():
            raise ArgumentError(f"{index} lists the shard {shard.name}, which does not exist")
    return shards


def _load(file: Path) -> Any:
    with file.open("rb") as opened:
        start = opened.read(32)
    try:
        if file.suffix.lower() in (".safetensors", ".sft"):
            return require("safetensors.torch").load_file(file)
        return unpickle(file)
    except (ArgumentError, ImportError):
        raise
    except Exception as error:  # each way of being the wrong kind of file has its own type
        raise ArgumentError(f"{file} {_fault(file, start, error)}") from error


def _fault(file: Path, start: bytes, error: Exception) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "is only a Git LFS pointer; fetch the weights with: git lfs pull"
    if "torchscript" in str(error).lower():
        return "is TorchScript, which is code; save the model's state dict"
    if not start or (start.startswith(b"PK") and not zipfile.is_zipfile(file)) or "incomplete" in str(error):
        return "is cut short; copy or save it again"
    if "Unsupported operand" in str(error) and start.startswith((b"PK", b"\x80")):
        return "has a pickle protocol that torch cannot load safely; save it with torch.save's default"
    return "is not a state dict saved by torch.save or safetensors"


def _entries(value: Any, table: str, enclosing: set[int]) -> Iterator[tuple[str, Entry]]:
    if id(value) in enclosing:  # settings often point back to their parent
        return
    for key, item in _items(value):
        name = f"{table}.{key}" if table else str(key)
        yield name, Entry(table, item)
        yield from _entries(item, name, enclosing | {id(value)})


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    if _is_module(value):
        yield from _module_state(value, {id(value)})
    elif isinstance(value, StandIn) and value.arguments:  # a wrapper, such as torch.compile's
        yield from _items(value.arguments[0])
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, (list, tuple)):
        yield from ((index, item) for index, item in enumerate(value) if not isinstance(item, (int, float, str)))


def _is_module(value: Any) -> bool:
    return isinstance(value, StandIn) and isinstance(value.state, dict) and "_modules" in value.state


def _module_state(module: StandIn, enclosing: set[int]) -> Iterator[tuple[str, Any]]:
    """The state dict of a model that was pickled whole."""
    transient = module.state.get("_non_persistent_buffers_set", ())
    for name, tensor in (*module.state["_parameters"].items(), *module.state["_buffers"].items()):
        if tensor is not None and name not in transient:
            yield name, tensor
    for name, child in module.state["_modules"].items():
        if _is_module(child) and id(child) not in enclosing:
            yield from ((f"{name}.{key}", tensor) for key, tensor in _module_state(child, enclosing | {id(child)}))
