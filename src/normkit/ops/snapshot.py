"""Running statistics as a pooling rule must see them: as they were before its own update, even in a repeated call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from normkit.backends.library import RELEASE, define
from normkit.backends.tensors import has_own_dispatch
from normkit.internals import is_exported, is_transformed, is_watched, tree_map_only
from normkit.ops.replay import identity_of, recall, record
from normkit.recomputation import is_recomputing
from normkit.reference.running import Running


def as_at_first_run(buffers: list[Tensor], _release: str = RELEASE) -> list[Tensor]:
    """Copies of the buffers. A call that a checkpoint repeats gets those of its first run."""
    caller = identity_of(buffers[0])
    # A compiled graph that repeats part of itself passes its own copies, which nobody has recorded or updated.
    earlier = recall(caller, "a norm that reads its running statistics") if is_recomputing() else None
    copies = [buffer.clone() for buffer in earlier or buffers]
    record(caller, copies)
    return copies


define(
    "snapshot",
    "(Tensor[] buffers, str release) -> Tensor[]",
    lambda *arguments: [
        copy.clone() for copy in as_at_first_run(*arguments)
    ],  # a compiler may reuse the results' memory
    lambda buffers, _: [torch.empty_like(buffer) for buffer in buffers],
)


class Snapshot(TorchFunctionMode):
    """As a mode, it also serves a rule that reaches the buffers through a closure."""

    def __init__(self, running: Running) -> None:
        super().__init__()
        self.buffers = [buffer for buffer in (running.mean, running.variance, running.batches) if buffer is not None]
        if is_exported() or is_transformed() or has_own_dispatch(running.mean):
            self.copies = [buffer.clone() for buffer in self.buffers]
        else:
            self.copies = (torch.ops.normkit.snapshot if is_watched() else as_at_first_run)(self.buffers, RELEASE)

    def of(self, tensor: Tensor | None) -> Tensor | None:
        for buffer, copy in zip(self.buffers, self.copies, strict=True):
            if tensor is buffer:
                return copy
        return tensor

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs or any(isinstance(argument, (list, tuple)) for argument in args):
            args, kwargs = tree_map_only(Tensor, self.of, (args, kwargs or {}))
            return function(*args, **kwargs)
        return function(*map(self.of, args))
