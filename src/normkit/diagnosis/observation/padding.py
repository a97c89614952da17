"""Finding the padding in a model's input: from a mask, from lengths, or from the values themselves."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normkit.state import tensors_in

_NAMES_A_MASK = re.compile(r"mask|pad|valid", re.IGNORECASE)
_NAMES_OTHER_DATA = re.compile(r"ids$|type|segment|label|target|token", re.IGNORECASE)
_NAMES_THE_ANSWER = re.compile(r"label|target", re.IGNORECASE)
_NAMES_LENGTHS = re.compile(r"length|(^|_)[a-z]?lens?($|_)|seqlen", re.IGNORECASE)


def padded_inputs(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[Tensor, float]]:
    """Each of the arguments that is data, and not a mask, with the share of it that is padding."""
    names = list(inspect.signature(model.forward).parameters)
    arguments = {names[index] if index < len(names) else str(index): value for index, value in enumerate(args)}
    tensors = [(name, x) for name, x in _named_tensors("", arguments | kwargs) if x.layout is torch.strided]
    masks = {x: valid for name, x in tensors if (valid := _as_mask(name, x)) is not None}
    data = [x for _, x in tensors if x not in masks]
    lengths = [x for name, x in tensors if _are_lengths(name, x, data)]
    told = [{x: _share_masked(valid, x) for x in data} for valid in masks.values()]
    told += [{x: _share_beyond(counts, x) for x in data} for counts in lengths]
    for x in data:
        # A text's mask may fit the side of a picture by chance.
        own = [each for each in told if x.dim() < 4 or all(each[other] is None for other in data if other.dim() < 4)]
        shares = [share for each in own if (share := each[x]) is not None]
        yield x, min(shares) if shares else _share_filled(x)


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    fields = vars(value) if hasattr(value, "__dataclass_fields__") else value
    if isinstance(fields, Mapping):
        for key, item in fields.items():
            yield from _named_tensors(str(key), item)
    elif _NAMES_LENGTHS.search(name) and isinstance(value, (list, tuple)) and all(type(n) is int for n in value):
        yield name, torch.tensor(value)
    else:
        yield from ((name, x) for x in tensors_in(value) if not x.is_nested and not x.is_meta)


def _as_mask(name: str, x: Tensor) -> Tensor | None:
    """True where valid, if the valid positions of each sample are one run, or one rectangle, at an end."""
    is_named_so = _NAMES_A_MASK.search(name)
    if x.dim() < 2 or not x.numel() or x.is_complex() or (_NAMES_OTHER_DATA.search(name) and not is_named_so):
        return None
    x = x.squeeze(tuple(range(1, x.dim())))
    marked = x != 0
    if x.dim() not in (2, 3) or len(x[marked].unique()) > 1 or not (is_named_so or (x[marked] == 1).all()):
        return None
    if x.shape[-1] == x.shape[-2] and any(torch.equal(marked, causal) for causal in _triangles(marked)):
        return None
    readings = [valid for valid in (marked, ~marked) if _is_one_block(valid)]
    # torch marks the padding, and others what is valid. The longest sample usually fills its row.
    return max(readings, key=lambda valid: (bool(valid.any(0).all()), int(valid.flatten(1)[:, 0].sum())), default=None)


def _triangles(like: Tensor) -> tuple[Tensor, Tensor]:
    lower = torch.ones_like(like).tril()
    return lower, ~lower


def _is_one_block(valid: Tensor) -> bool:
    runs = [valid] if valid.dim() == 2 else [valid.any(2), valid.any(1)]
    is_rectangle = valid.dim() == 2 or torch.equal(valid, runs[0][:, :, None] & runs[1][:, None])
    return is_rectangle and all(run.any() and (run.diff().sum(1) <= 1).all() for run in runs)


def _share_masked(valid: Tensor, x: Tensor) -> float | None:
    """None if the mask does not fit. A square one may be for attention, with a row for each query."""
    sizes = iter(x.shape[1:])
    is_batch_first = x.shape[:1] == valid.shape[:1] and all(size in sizes for size in valid.shape[1:])
    if is_batch_first or x.shape[:2] == valid.shape[::-1]:
        return 1 - float(valid.float().mean())
    return _share_masked(valid.any(1), x) if valid.dim() == 3 and valid.shape[1] == valid.shape[2] else None


def _are_lengths(name: str, x: Tensor, tensors: list[Tensor]) -> bool:
    """By their name or, since a wrapper hides that, by the longest being the length of a batch of sequences."""
    if x.dim() != 1 or not x.numel() or _NAMES_THE_ANSWER.search(name):
        return False
    if x.dtype not in (torch.int32, torch.int64) or _NAMES_LENGTHS.search(name) or _NAMES_OTHER_DATA.search(name):
        return bool(_NAMES_LENGTHS.search(name))
    return bool(x.min() > 0) and any(int(x.max()) == max(other.shape[1:]) for other in tensors if other.dim() in (2, 3))


def _share_beyond(lengths: Tensor, x: Tensor) -> float | None:
    if x.dim() < 2 or len(lengths) not in x.shape[:2]:
        return None
    longest = float(lengths.max())
    if lengths.is_floating_point() and longest <= 1:  # relative, as SpeechBrain's are
        return 1 - float(lengths.mean())
    axes = x.shape[1:] if len(x) == len(lengths) else x.shape[:1]
    size = min((size for size in axes if size >= longest), default=0)
    return 1 - float(lengths.float().mean()) / size if size else None


def _share_filled(x: Tensor) -> float:
    """The share that lies in runs of one value at one end of an axis. A blank margin at both ends is no padding."""
    shares = [0.0]
    for axis in range(1, x.dim()) if x.numel() and not x.is_complex() else ():
        steps = x.movedim(axis, 1).reshape(len(x), x.shape[axis], -1)
        for from_an_end in (steps, steps.flip(1)):
            is_fill = (from_an_end == from_an_end[:, 0].flatten().cpu().mode().values.item()).all(2)
            runs = is_fill.cumprod(1).sum(1)
            is_empty = runs == x.shape[axis]
            # Runs of one length on a short axis may be channels that are blank.
            is_ragged_or_long = len(runs[~is_empty].unique()) > 1 or x.shape[axis] == max(x.shape[1:])
            if is_ragged_or_long and runs[~is_empty].any() and not is_fill[~is_empty, -1].any():
                shares.append(float(runs[runs > 1].sum()) / is_fill.numel())
    return max(shares)
