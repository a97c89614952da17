"""Counting what a call would cost on a GPU: the operators that launch a kernel, and the bytes kept for backward."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import saved_by


class Launches(TorchDispatchMode):
    """Views and allocations are free. normkit's operators count as those that they run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if operator.namespace == "normkit":
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **(kwargs or {}))
        is_free = operator.is_view or "empty" in name or name in ("_unsafe_view", "promote_types")
        if operator.namespace != "prim" and not is_free:
            self.names.append(name)
        return operator(*args, **(kwargs or {}))


class Cost(NamedTuple):
    forward: list
    backward: list | None  # autograd cannot run on a GPU that is not there
    saved: int
    result: tuple


def cost_of(call):
    y, saved = saved_by(call)  # unwatched, since a dispatch mode changes what is attached
    storages = {tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in saved}
    with Launches() as forward:
        call()
    backward = None
    if y.requires_grad and not y.is_cuda:
        dy = torch.ones_like(y)
        with Launches() as backward:
            y.backward(dy)
    return Cost(forward.names, backward and backward.names, sum(storages.values()), (y.dtype, y.stride()))
