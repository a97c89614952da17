"""Changing a model all or not at all, and checking on an example that its results have stayed."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normkit.analysis.watcher import watching_modules
from normkit.errors import ArgumentError, RewriteError
from normkit.state import (
    Example,
    Snapshot,
    has_meta_tensors,
    offloaded_modules,
    require_module,
    tensors_in,
    untouched,
    with_gradients_if_needed,
)


@contextlib.contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[Callable[[Tensor, Tensor], None]]:
    """On any error the model is put back. Gives `assign(tensor, values)`, for changes that must be undone too."""
    require_module(model)
    snapshot, undo = Snapshot(model), []

    def assign(tensor: Tensor, values: Tensor) -> None:
        # New memory, because a state dict or another model may share the old.
        undo.append((tensor, tensor.data))
        tensor.data = torch.empty_like(tensor.data).copy_(values)

    try:
        with torch.inference_mode(False), torch.no_grad():
            yield assign
    except BaseException:
        snapshot.restore()
        for tensor, values in reversed(undo):
            tensor.data = values
        raise


def require_values(model: nn.Module) -> None:
    """For a rewrite that runs the model."""
    offloaded = offloaded_modules(model)
    for name, module in model.named_modules():
        if has_meta_tensors(module) and module not in offloaded:
            raise ArgumentError(f"{name or 'the model'} is on the meta device, and has no values; load them first")


def outputs_of(model: nn.Module, example: Example) -> list[Tensor]:
    def outputs() -> list[Tensor]:
        with untouched(model):
            return [tensor.detach() for tensor in tensors_in(example.run(model)) if tensor.is_floating_point()]

    return with_gradients_if_needed(outputs)


def difference_between(first: list[Tensor], second: list[Tensor]) -> float:
    """The largest relative root-mean-square difference. Entries that are not finite must match."""
    if [(t.shape, t.dtype) for t in first] != [(t.shape, t.dtype) for t in second]:
        return torch.inf
    worst = 0.0
    for old, new in zip(first, second, strict=True):
        if not torch.equal(old.isfinite(), new.isfinite()):
            return torch.inf
        old, new = (tensor.cpu().double().nan_to_num(0, 0, 0) for tensor in (old, new))
        worst = max(worst, float((old - new).norm() / old.norm().clamp_min(1e-30)))
    return worst


def _sensitivity(measure: Callable[[], list[Tensor]], modules: Iterable[nn.Module]) -> float:
    """How much what is measured moves if each module's output is off by one rounding. Depth magnifies that."""
    generator, is_jittering = torch.Generator().manual_seed(0), False

    def jitter(module: nn.Module, args: Any, output: Any) -> Any:
        if not is_jittering or not isinstance(output, Tensor):
            return output
        noise = torch.randn(output.shape, generator=generator).to(output.device)
        return output.clone().mul_(1 + noise * max(1e-6, torch.finfo(output.dtype).eps))

    with watching_modules(modules, after=jitter):  # in both runs, since hooks switch fusion off
        steady, is_jittering = measure(), True
        return difference_between(steady, measure())


def require_explained(
    what: str, difference: float, floor: float, measure: Callable[[], list[Tensor]], touched: Iterable[nn.Module]
) -> None:
    """Raise unless the difference is below the floor, or rounding in the `touched` modules explains it."""
    if difference > floor and (difference == torch.inf or difference > 10 * _sensitivity(measure, touched)):
        raise RewriteError(
            f"the rewrite changed the {what} by {difference:.1e} of its size, which rounding does not explain, "
            "so the model was left as it was"
        )


def verify(model: nn.Module, example: Example, before: list[Tensor], touched: Iterable[nn.Module]) -> str:
    """Raise unless the outputs are as `before`, up to rounding."""
    return compare_outputs(model, example, before, outputs_of(model, example), touched)


def compare_outputs(
    model: nn.Module, example: Example, before: list[Tensor], after: list[Tensor], touched: Iterable[nn.Module]
) -> str:
    if not before or any(tensor.is_meta for tensor in before):
        return "The model returned no floating-point values, so its output was not compared."
    difference = difference_between(before, after)
    require_explained("output", difference, 1e-5, lambda: outputs_of(model, example), touched)
    return f"The output on the example differs by {difference:.1e} of its size."
