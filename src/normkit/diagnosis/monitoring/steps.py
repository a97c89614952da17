"""Counting the steps of a training loop that knows nothing of us."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from normkit.internals import never_compile, version_of

# Backward passes on new gradients, between two steps of an optimizer. A GAN's discriminator has two. If there are more,
# the loop updates its weights by hand, or a gradient scaler is skipping every step.
_MOST_PASSES = 2


class Steps:
    """A step ends with an optimizer's step, however many batches and optimizers it takes."""

    def __init__(self, model: nn.Module, first: int, on_end: Callable[[], None]) -> None:
        self.current, self._model, self._on_end = first, model, on_end
        self._first = self._after_optimizer = first
        self._passes = 0
        self._ends: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()  # None: another model's

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(register_optimizer_step_post_hook(self._see_optimizer))
            if trained:
                self._parameter, self._version = trained[-1], -1
                hooks.enter_context(trained[-1].register_hook(self._see_gradient))
            yield

    @never_compile
    def _see_gradient(self, gradient: Tensor) -> None:
        if self._parameter.grad is None or version_of(self._parameter) != self._version:
            self._passes, self._version = self._passes + 1, version_of(self._parameter)

    @never_compile
    def _see_optimizer(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer not in self._ends:
            held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            self._ends[optimizer] = None if held.isdisjoint(self._model.parameters()) else self._first
        if (last := self._ends[optimizer]) is not None:
            self._ends[optimizer] = max(last, self.current - 1) + 1
            self._go_to(max(last, self.current - 1) + 1)
            self._after_optimizer, self._passes = self.current, 0

    def catch_up(self) -> None:
        """Before a forward pass, count the steps that no optimizer has ended."""
        if self._passes > _MOST_PASSES:
            self._go_to(self._after_optimizer + self._passes)

    def _go_to(self, step: int) -> None:
        if step > self.current:
            self._on_end()
            self.current = step
