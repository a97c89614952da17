"""Timing whole models with and without `accelerate`."""

import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import normkit
from normkit.errors import ArgumentError
from normkit.extras import require
from normkit.lab.bench.timing import hardware, median_times
from normkit.lab.factories import build_model
from normkit.lab.memory import activation_bytes
from normkit.state import tensors_in
from normkit.table import Table, Tabular, progress

_IMAGES, _TOKENS = (8, 3, 224, 224), (4, 128)


@dataclasses.dataclass(frozen=True)
class ModelTiming:
    model: str
    norms: int  # that were accelerated
    accelerate_seconds: float
    seconds: dict[str, dict[str, float]]  # for each task, "before" and "after"
    activation_bytes: dict[str, int]


@dataclasses.dataclass(frozen=True, repr=False)
class ModelTimings(Tabular):
    hardware: str
    timings: list[ModelTiming]

    def table(self) -> Table:
        rows = []
        for timing in self.timings:
            memory = timing.activation_bytes
            for task, times in timing.seconds.items():
                saved = (
                    f"{memory['before'] / 2**20:.0f} MiB, {memory['after'] / memory['before'] - 1:+.0%}"
                    if task == "training"
                    else ""
                )
                durations = [f"{times[when] * 1e3:.1f} ms" for when in ("before", "after")]
                rows.append([timing.model, task, *durations, f"{times['before'] / times['after']:.2f}×", saved])
        slowest = max(timing.accelerate_seconds for timing in self.timings)
        footer = f"Medians on {self.hardware}. accelerate itself took at most {slowest:.2f} s."
        return Table(["model", "task", "before", "after", "speed-up", "activation memory"], rows, footer)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def _load(name: str, shape: tuple[int, ...] | None) -> tuple[nn.Module, Tensor]:
    """The model with random weights, and an input."""
    if name.startswith("hf:"):
        transformers = require("transformers", "dev")
        model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(name[3:]))
        return model.float(), torch.randint(model.config.vocab_size, shape or _TOKENS)
    if ":" in name:
        model = build_model(name)
    elif require("timm", "dev").is_model(name):
        model = require("timm").create_model(name)
    else:
        raise ArgumentError(f"unknown model {name!r}; give a timm name, hf:NAME or package.module:factory")
    x = torch.randn(shape or _IMAGES)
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
    names: Sequence[str], shape: tuple[int, ...] | None = None, device: str = "cpu", seconds: float = 10.0
) -> ModelTimings:
    """A training step and inference, for `seconds` each. Images are channels-last."""
    timings, where = [], torch.device(device)
    with progress("bench", len(names)) as begin:
        for name in names:
            begin(name)
            model, x = _load(name, shape)
            models = {"before": model.to(where).train(), "after": copy.deepcopy(model)}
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
            timings.append(ModelTiming(name, norms, took, measured, memory))
    return ModelTimings(hardware(where), timings)
