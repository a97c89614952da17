"""What the `doctor` command does between reading its options and showing the report."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from normkit.diagnosis.checkpoint import judge_checkpoint
from normkit.diagnosis.doctor import doctor
from normkit.diagnosis.report import Diagnosis
from normkit.errors import ArgumentError
from normkit.lab.factories import Named, build_model
from normkit.lab.files import load_state
from normkit.lab.files.checkpoints import read_checkpoint, weights_file
from normkit.lab.files.weights import Weights
from normkit.lab.inputs import Batch, Source, blame_inputs
from normkit.lab.names import listed


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: str
    key: str | None  # of the copy to take


def examine_file(checkpoint: Checkpoint) -> tuple[Diagnosis, dict[str, Weights]]:
    """The report, and the weights that it is about."""
    file, key = weights_file(Path(checkpoint.path).expanduser()), (checkpoint.key or "").strip(".")
    tensors = {name: entry.value for name, entry in read_checkpoint(file).items() if isinstance(entry.value, Tensor)}
    if not tensors:
        raise ArgumentError(f"{file} is not a state dict: it holds no tensor")
    chosen = {name: tensor for name, tensor in tensors.items() if not key or f".{key}." in f".{name}"}
    if not chosen:
        tops = list(dict.fromkeys(name.partition(".")[0] for name in tensors))
        raise ArgumentError(f"{file} has no tensors under {key!r}; choose from {listed(tops, 6)}")
    return judge_checkpoint(chosen), {"weights": Weights(chosen, file, key)}


def examine_model(
    name: str,
    sources: dict[str, Sequence[Source] | None],
    checkpoints: dict[str, Checkpoint],
    tokens: int | None,
    in_eval: bool,
) -> tuple[Diagnosis, dict[str, Weights]]:
    """`sources` has "--input" and "--other-input". `checkpoints` may have "weights" and "other_weights"."""
    inputs = {flag: Batch.of(flag, given, tokens) for flag, given in sources.items() if given}  # which may be refused
    named = build_model(name, pretrained="weights" not in checkpoints)
    if named.shape is None and "--input" not in inputs:
        raise ArgumentError(f"the shape of {name}'s input is not known; give --input")
    if "--input" not in inputs or (tokens is None and named.tokens is not None):
        sources = sources | {"--input": sources["--input"] or [named.shape or ()]}
        inputs = {flag: Batch.of(flag, given, tokens or named.tokens) for flag, given in sources.items() if given}

    model = named.model
    states = {
        role: load_state(each.path, model.state_dict(), each.key, model=model, option=f"--{role.replace('_', '-')}-key")
        for role, each in checkpoints.items()
    }
    if "weights" in states:
        model.load_state_dict(states["weights"])
    elif named.has_random_weights:
        print(f"{name} has random weights; --weights loads yours.", file=sys.stderr)
    if in_eval:
        model.eval()
    batches = {flag: batch.suited_to(model) for flag, batch in inputs.items()}
    keywords = _keywords(named, batches["--input"][0]) if len(batches["--input"]) == 1 else {}
    with blame_inputs(model, inputs.values(), keywords):
        report = doctor(
            model,
            batches["--input"],
            kwargs=keywords,
            other_inputs=batches.get("--other-input"),
            other_state=states.get("other_weights"),
            real_data=all(isinstance(source, Path) for source in inputs["--input"].sources),
        )
    return report, states


def _keywords(named: Named, x: Tensor) -> dict[str, Tensor]:
    """A model that turns speech or pictures into text is examined at its first token."""
    config = getattr(named.model, "config", None)
    start = getattr(config, "decoder_start_token_id", None)
    if start is None or not x.is_floating_point():
        return named.keywords(x)
    return {"decoder_input_ids": torch.full((len(x), 1), start)}
