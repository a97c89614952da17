"""Timing whole models as they are, after `accelerate`, and under `torch.compile`."""

import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import normkit
from normkit.compile.backend import backend
from normkit.errors import ArgumentError
from normkit.lab.bench.peaks import Peaks, measure_peaks
from normkit.lab.bench.timing import hardware, median_times
from normkit.lab.factories import build_model
from normkit.lab.memory import activation_bytes
from normkit.state import tensors_in
from normkit.table import Table, Tabular, progress

# The arguments of `torch.compile` for each contestant that uses it.
_WITHOUT_INDUCTOR: dict[str, Any] = {"backend": {"backend": backend}}
_WITH_INDUCTOR: dict[str, Any] = {
    "backend+inductor": {"backend": backend, "options": {"inductor": True}},
    "inductor": {},
}


@dataclasses.dataclass(frozen=True)
class ModelTiming:
    model: str
    norms: int  # that were accelerated
    accelerate_seconds: float
    seconds: dict[str, dict[str, float]]  # for each task, "before" and "after" `accelerate`, and each compiled one
    activation_bytes: dict[str, int]
    peaks: Peaks


@dataclasses.dataclass(frozen=True, repr=False)
class ModelTimings(Tabular):
    hardware: str
    timings: list[ModelTiming]

    def table(self) -> Table:
        rows, others = [], [name for name in self.timings[0].activation_bytes if name != "before"]
        for timing in self.timings:
            for task, times in timing.seconds.items():
                speedups = [f"{times['before'] / times[name]:.2f}×" for name in others]
                rows.append([timing.model, task, f"{times['before'] * 1e3:.1f} ms", *speedups])
            memory = timing.activation_bytes
            changes = [f"{memory[name] / memory['before'] - 1:+.0%}" for name in others]
            rows.append([timing.model, "activation memory", f"{memory['before'] / 2**20:.0f} MiB", *changes])
            rows += timing.peaks.rows(timing.model, width=len(rows[-1]))
        slowest = max(timing.accelerate_seconds for timing in self.timings)
        footer = f"Speed-ups from medians on {self.hardware}. accelerate itself took at most {slowest:.2f} s."
        headings = ["accelerate" if name == "after" else name for name in others]
        return Table(["model", "task", "eager", *headings], rows, footer)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def _load(name: str, shape: tuple[int, ...] | None) -> tuple[nn.Module, Tensor]:
    """The model with random weights, and an input."""
    model, usual, tokens, _ = build_model(name)
    if (shape := shape or usual) is None:
        raise ArgumentError(f"the shape of {name}'s input is not known; give --shape")
    if tokens is not None:
        return model, torch.randint(tokens, shape)
    x = torch.randn(shape)
    layout = torch.channels_last if x.dim() == 4 else torch.contiguous_format
    return model.to(memory_format=layout), x.contiguous(memory_format=layout)


def _tasks(model: Any, x: Tensor) -> dict[str, Callable[[], Any]]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    forward = functools.partial(model, x, **({"decoder_input_ids": x} if is_seq2seq else {}))

    def training() -> None:
        optimizer.zero_grad()
        tensors_in(forward())[0].square().mean().backward()
        optimizer.step()

    @torch.no_grad()
    def decoding() -> None:
        for token in x[0, :8]:  # no cache, which leaves the norms their largest share of the time
            model(token.view(1, 1), **({"decoder_input_ids": token.view(1, 1)} if is_seq2seq else {}))

    tasks: dict[str, Any] = {"forward": forward, "training": training, "inference": torch.no_grad()(forward)}
    return tasks if x.is_floating_point() else tasks | {"8 single tokens": decoding}


def bench_models(
    names: Sequence[str],
    shape: tuple[int, ...] | None = None,
    device: str = "cpu",
    seconds: float = 10.0,
    inductor: bool = True,
    so_far: Callable[[ModelTimings], object] = lambda _: None,
) -> ModelTimings:
    """A training step and inference, for `seconds` each. Images are channels-last.

    Without `inductor`, the two contestants that generate code are left out. They take most of the time.
    """
    compilers = _WITHOUT_INDUCTOR | (_WITH_INDUCTOR if inductor else {})
    timings, where = [], torch.device(device)
    with progress("bench", len(names)) as begin:
        for name in names:
            begin(name)
            model, x = _load(name, shape)
            models: dict[str, Any] = {"before": model.to(where).train(), "after": copy.deepcopy(model)}
            models |= {when: torch.compile(copy.deepcopy(model), **settings) for when, settings in compilers.items()}
            start = time.perf_counter()
            norms = len(normkit.accelerate(models["after"]).changed)
            took = time.perf_counter() - start
            tasks = {when: _tasks(model, x.to(where)) for when, model in models.items()}
            memory = {when: activation_bytes(model, tasks[when].pop("forward")) for when, model in models.items()}
            measured = {}
            for task in tasks["before"]:
                for model in models.values():
                    model.train(task == "training")
                measured[task] = median_times({when: tasks[when][task] for when in models}, where, seconds)
                torch.compiler.reset()  # or Dynamo reaches its limit of graphs for one function, and stops compiling
            peaks = measure_peaks(models["before"], functools.partial(_tasks, x=x.to(where)), where, seconds)
            timings.append(ModelTiming(name, norms, took, measured, memory, peaks))
            so_far(ModelTimings(hardware(where), timings))
    return ModelTimings(hardware(where), timings)
