"""Finding the copies of a model's weights in a checkpoint, and what each lacks."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from normkit.lab.files.checkpoints import Entry
from normkit.lab.files.unpickling import StandIn
from normkit.lab.names import listed, words

# What torch.compile, FSDP and activation checkpointing add to a name, at any depth.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# The two halves of a weight-normed weight, which torch loads under either spelling.
_WEIGHT_NORM = re.compile(r"parametrizations\.(\w+)\.original([01])$")

_DERIVED = re.compile(
    r"(model|net)?ema(model|net)?|avg|averaged?|averaging|swa|polyak|shadow|teacher|momentum|target|ref|reference"
)


def is_named_as_derived(name: str) -> bool:
    """Whether a name says that these weights follow others: a moving average, a teacher, or MoCo's key encoder."""
    said = " ".join(words(name))
    said = re.sub(r"\b(non|no|without) ema\b", "", said).replace("encoder k", "momentum")
    return any(_DERIVED.fullmatch(word) for word in said.split())


@dataclasses.dataclass
class Copy:
    """The entries under one prefix, held against the model's state dict."""

    prefix: str
    state: dict[str, Any]  # under the model's own keys
    matches: int  # of name and shape
    mismatch: str | None  # None if it fits


def copies_in(entries: Mapping[str, Entry], expected: Mapping[str, Any]) -> list[Copy]:
    """One for each prefix under which some key of the model stands. The best match comes first."""
    # DistributedDataParallel and DataParallel add "module", unless that is the name of a part of the model.
    own = {key: _plain(key, _WRAPPERS) for key in expected}
    if all(name.startswith("module.") for name in own.values()):
        own = {key: name.removeprefix("module.") for key, name in own.items()}
    wrappers = _WRAPPERS | ({"module"} - {part for name in own.values() for part in name.split(".")})
    keys = {name: key for key, name in own.items()}

    found: dict[str, dict[str, str]] = defaultdict(dict)  # for each prefix, the entry that serves each key
    for name, entry in entries.items():
        parts = name.split(".")
        for start, first in enumerate(parts):
            key = None if first in wrappers else keys.get(_plain(".".join(parts[start:]), wrappers))
            if key is not None and (isinstance(entry.value, Tensor) or not isinstance(expected[key], Tensor)):
                found[".".join(parts[:start])][key] = name
    copies = [_copy(prefix, names, entries, expected) for prefix, names in found.items()]
    return sorted(copies, key=lambda copy: -copy.matches)


def _plain(name: str, wrappers: set[str]) -> str:
    name = ".".join(part for part in name.split(".") if part not in wrappers)
    return _WEIGHT_NORM.sub(lambda match: f"{match[1]}_{'gv'[int(match[2])]}", name)


def _copy(prefix: str, names: dict[str, str], entries: Mapping[str, Entry], expected: Mapping[str, Any]) -> Copy:
    given = {key: entries[name].value for key, name in names.items()}
    state = _completed(given, expected)
    misshapen = [key for key, value in given.items() if not _has_shape_of(value, expected[key])]
    if missing := [key for key in expected if key not in state]:
        mismatch = f"it lacks {listed(missing)}"
    elif misshapen:
        mismatch = shape_mismatch(misshapen[0], given[misshapen[0]].shape, expected[misshapen[0]].shape)
    elif unreadable := [key for key, value in given.items() if _holds_stand_in(value)]:
        mismatch = f"Python objects, which are unsafe to load, make up {listed(unreadable)}"
    elif surplus := _surplus(prefix, set(names.values()), entries):
        mismatch = f"the model lacks {listed(surplus)}"
    else:
        mismatch = None
    return Copy(prefix, state, len(given) - len(misshapen), mismatch)


def _completed(state: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """With what a file may leave out: batch counts, and the other names of a tied weight."""
    places = {key: (t.data_ptr(), t.shape) for key, t in expected.items() if _is_sized(t) and not t.is_meta}
    tied = {place: state[key] for key, place in places.items() if key in state}
    counts = {key: value for key, value in expected.items() if key.endswith("num_batches_tracked")}
    return counts | {key: tied[place] for key, place in places.items() if place in tied} | state


def _is_sized(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _has_shape_of(value: Any, own: Any) -> bool:
    return not _is_sized(own) or value.shape == own.shape


def _holds_stand_in(value: Any) -> bool:
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, (list, tuple)) else ()
    return isinstance(value, StandIn) or any(map(_holds_stand_in, inner))


def _surplus(prefix: str, used: set[str], entries: Mapping[str, Entry]) -> list[str]:
    """The tensors beside the model's own, as a deeper model leaves them. A moving average among them is no fault."""
    start, tables = f"{prefix}." if prefix else "", {entries[name].table for name in used}
    beside = [
        name.removeprefix(start)
        for name, entry in entries.items()
        if name.startswith(start) and name not in used and entry.table in tables and isinstance(entry.value, Tensor)
    ]
    return [name for name in beside if not is_named_as_derived(name.split(".")[0])]


def shape_mismatch(key: str, theirs: tuple[int, ...], ours: tuple[int, ...]) -> str:
    return f"{key!r} has shape {tuple(theirs)} there, and {tuple(ours)} in the model"
