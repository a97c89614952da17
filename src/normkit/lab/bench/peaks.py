"""The peak of memory in a training step, with `save_memory` and with activation checkpointing."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit
from normkit.internals import tree_map
from normkit.lab.bench.timing import median_times
from normkit.memory.peak import peak_bytes
from normkit.state import tensors_in

Tasks = Callable[[nn.Module], dict[str, Callable[[], Any]]]  # among them "forward", the call on the input


@dataclasses.dataclass(frozen=True)
class Peaks:
    """For each contestant."""

    bytes: dict[str, int]  # beyond the weights and their gradients
    seconds: dict[str, float]

    def rows(self, model: str, width: int) -> Iterator[list[str]]:
        """For a table whose columns are the model, the task, eager, `accelerate`, and then others up to `width`."""
        peaks = {name: f"{peak / 2**20:.0f} MiB, {peak / self.bytes['torch']:.2f}" for name, peak in self.bytes.items()}
        speedups = {name: f"{self.seconds['torch'] / seconds:.2f}×" for name, seconds in self.seconds.items()}
        rows = [[model, "peak memory", peaks["torch"], peaks["accelerate"]]]
        for name in ("save_memory", "checkpointing"):
            for task, cells in (("peak memory", peaks), ("training", speedups)):
                rows.append([model, f"{task} with {name}", cells[name], cells.get(f"accelerate + {name}", "")])
        return (row + [""] * (width - len(row)) for row in rows)


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The innermost items of containers that have several layers and a forward of their own."""
    found = []
    for child in module.children():
        is_item = isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict))
        is_block = type(child).forward not in (nn.Module.forward, nn.Sequential.forward) and (
            sum(next(layer.parameters(recurse=False), None) is not None for layer in child.modules()) > 1
        )
        found += _blocks(child) or [child] * (is_item and is_block)
    return found


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map(lambda leaf: leaf, (args, kwargs))  # a caller may go on adding to a list that it passed
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def _checkpoint_blocks(model: Any) -> None:
    if hasattr(model, "gradient_checkpointing_enable") and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})  # transformers then stops filling its cache
        return
    for block in _blocks(model):
        block.forward = functools.partial(_checkpointed, block.forward)


_CONTESTANTS: dict[str, tuple[Callable[[nn.Module], Any], ...]] = {
    "torch": (),
    "accelerate": (normkit.accelerate,),
    "save_memory": (normkit.save_memory,),
    "accelerate + save_memory": (normkit.accelerate, normkit.save_memory),
    "checkpointing": (_checkpoint_blocks,),
}


def training_step(model: nn.Module, forward: Callable[[], Any]) -> Callable[[], None]:
    """The gradients stay allocated, so that their size does not hide that of the activations."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step() -> None:
        optimizer.zero_grad(set_to_none=False)
        tensors_in(forward())[0].square().mean().backward()
        optimizer.step()

    return step


def measure_peaks(model: nn.Module, tasks: Tasks, device: torch.device, seconds: float) -> Peaks:
    steps = {}
    for name, changes in _CONTESTANTS.items():
        twin = copy.deepcopy(model).train()
        for change in changes:
            change(twin)
        steps[name] = training_step(twin, tasks(twin)["forward"])
    times = median_times(steps, device, seconds)  # first, which compiles the kernels and allocates the gradients
    return Peaks({name: peak_bytes(step, device) for name, step in steps.items()}, times)
