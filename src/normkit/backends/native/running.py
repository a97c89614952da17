"""Storing running statistics with torch's operators, exactly once, whoever records or repeats the forward pass."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normkit import recomputation
from normkit.backends.library import define
from normkit.backends.tensors import has_own_dispatch
from normkit.internals import is_exported, is_transformed, is_watched
from normkit.reference import running as reference
from normkit.reference.running import Running

BUFFERS_IN_SCHEMA = "Tensor(a!) mean, Tensor(b!) variance, Tensor(c!)? batches, Tensor(d!)? skipped"


def needs_standard_operators(running: Running) -> bool:
    return is_exported() or is_transformed() or has_own_dispatch(running.mean)


def accept(running: Running, moved: Tensor) -> None:
    """`moved` is the (2, C) statistics after the update."""
    if needs_standard_operators(running):
        # The count of skipped updates is no buffer, so it cannot be part of such a graph.
        reference.accept(running._replace(skipped=None), moved.detach())
    elif is_dynamo_compiling() and not (recomputation.is_in_play or recomputation.is_inside_graph()):
        reference.accept(running, moved)  # which a compiler can fuse
    else:
        (torch.ops.normkit.accept_running if is_watched() else _accept_now)(moved, *running[:-1])


# Whether a call is a repeat can only be asked while it runs, so what may be recorded and repeated is an operator.
def _accept_now(moved: Tensor, mean: Tensor, variance: Tensor, batches: Tensor | None, skipped: Tensor | None) -> None:
    if not recomputation.is_recomputing():
        reference.accept(Running(mean, variance, batches, skipped, None), moved)


define("accept_running", f"(Tensor moved, {BUFFERS_IN_SCHEMA}) -> ()", _accept_now, lambda *_: None)
