"""Choosing the weights that a user means, among all that a checkpoint holds."""

import copy
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normkit.errors import ArgumentError
from normkit.lab.files.checkpoints import Entry, read_checkpoint, weights_file
from normkit.lab.files.copies import Copy, copies_in, is_named_as_derived, shape_mismatch
from normkit.lab.names import listed, words

# A prefix made of these words alone names the model in training, where "best_model" or "netG_A" may not.
_USUAL_WORDS = {"model", "module", "net", "network", "state", "dict", "params", "weights", "orig", "mod"}
_USUAL_WORDS |= {"student", "online", "current", "last", "backbone"}


class Weights(dict[str, Any]):
    """A state dict that knows where it came from."""

    def __init__(self, state: Mapping[str, Any], file: Path, key: str = "", remark: str = "") -> None:
        super().__init__(state)
        self.file, self.key, self.remark = file, key, remark

    @property
    def source(self) -> str:
        return _place(self.file, self.key) + self.remark


def load_state(
    path: str | Path,
    expected: Mapping[str, Any],
    key: str | None = None,
    *,
    model: nn.Module | None = None,
    option: str = "--weights-key",
) -> Weights:
    """A state dict with the `expected` keys, from a file or a Hugging Face folder.

    Of several copies it takes the live one, or the one whose prefix has `key` in it; messages call that `option`.
    Given the `model`, weights that transformers renames as it loads them are found too.
    """
    file = weights_file(Path(path).expanduser())
    entries = read_checkpoint(file)
    tensors = {name: entry.value for name, entry in entries.items() if isinstance(entry.value, Tensor)}
    if not tensors:
        raise ArgumentError(f"{file} is not a state dict: it holds no tensor")
    found = copies_in(entries, expected)
    candidates = found if key is None else _named(found, key, file)
    if fitting := [candidate for candidate in candidates if candidate.mismatch is None]:
        taken = _live(fitting, entries, file, option)
        others = [other for other in found if other.mismatch is None and other is not taken]
        remark = f"; {option} can choose {_prefixes(others)} instead" if others else ""
        if key is None and _is_derived(taken, entries):
            for live in found:
                if not _is_derived(live, entries) and 2 * live.matches >= taken.matches:
                    raise _misfit(file, f"{live.mismatch}; {option} {taken.prefix} takes a copy that fits", live.prefix)
            remark += "; it seems to be a moving average or a teacher, but the file has no live weights for this model"
        return Weights(taken.state, file, taken.prefix, remark)
    if key is None and _is_transformer(model) and not any(entry.table for entry in entries.values()):
        return _through_transformers(tensors, model, file)
    if not candidates:
        raise _misfit(file, f"it lacks {listed(list(expected) or [''])}, and has {listed(list(tensors))} instead")
    closest = min(candidates, key=lambda candidate: (-candidate.matches, _is_derived(candidate, entries)))
    raise _misfit(file, closest.mismatch, closest.prefix)


def _place(file: Path, prefix: str) -> str:
    return f"{prefix!r} in {file}" if prefix else str(file)


def _misfit(file: Path, mismatch: str | None, prefix: str = "") -> ArgumentError:
    return ArgumentError(f"{_place(file, prefix)} does not fit the model: {mismatch}")


def _prefixes(copies: list[Copy]) -> str:
    return listed([each.prefix for each in copies], 6)


def _named(found: list[Copy], key: str, file: Path) -> list[Copy]:
    key = key.strip(".")
    exact = [each for each in found if each.prefix == key]
    named = exact or [each for each in found if f".{key}." in f".{each.prefix}."]
    if found and not named:
        closest = [each for each in found if each.matches == found[0].matches]
        raise ArgumentError(f"{file} has no weights of this model under {key!r}; choose from {_prefixes(closest)}")
    return named


def _is_derived(candidate: Copy, entries: Mapping[str, Entry]) -> bool:
    # Lightning's WeightAveraging and MMEngine's EMAHook put the average where loaders look, and move the live weights.
    table = candidate.prefix.split(".")[0]
    if "ema_state_dict.steps" in entries and "meta" in entries and table in ("state_dict", "ema_state_dict"):
        return table == "state_dict"
    if "current_model_state" in entries and table == "state_dict":
        return True
    return is_named_as_derived(candidate.prefix)


def _live(fitting: list[Copy], entries: Mapping[str, Entry], file: Path, option: str) -> Copy:
    live = [each for each in fitting if not _is_derived(each, entries)] or fitting
    first, *rest = [each for each in live if _USUAL_WORDS.issuperset(words(each.prefix))] or live
    if all(_are_equal(first.state, other.state) for other in rest):
        return first
    raise ArgumentError(f"{file} holds several sets of weights that fit; with {option}, choose from {_prefixes(live)}")


def _are_equal(state: dict[str, Any], other: dict[str, Any]) -> bool:
    return all(
        torch.allclose(value, other[key].to(value), rtol=0, atol=0, equal_nan=True)
        for key, value in state.items()
        if isinstance(value, Tensor)
    )


def _is_transformer(model: nn.Module | None) -> bool:
    return "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel)


def _through_transformers(tensors: dict[str, Tensor], model: Any, file: Path) -> Weights:
    """Published files keep the names and layouts of older releases. transformers gets the tensors, never the folder."""
    logging = sys.modules["transformers"].logging
    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        options = {"dtype": model.dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
        loaded, report = type(model).from_pretrained(
            None, config=copy.deepcopy(model.config), state_dict=tensors, **options
        )
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()

    def unnumbered(key: str) -> str:
        return re.sub(r"\d+", "", key.removeprefix(f"{model.base_model_prefix}."))

    state, unused = loaded.state_dict(), sorted(report["unexpected_keys"])
    if missing := [key for key in model.state_dict() if key in report["missing_keys"] or key not in state]:
        raise _misfit(file, f"it lacks {listed(missing)}")
    if report["mismatched_keys"]:
        raise _misfit(file, shape_mismatch(*min(report["mismatched_keys"])))
    kinds = set(map(unnumbered, state))
    if deeper := [key for key in unused if unnumbered(key) in kinds]:  # another task's head may stay, but no layer
        raise _misfit(file, f"the model lacks {listed(deeper)}")
    return Weights(state, file, remark=f"; the model has no use for {listed(unused)}" if unused else "")
