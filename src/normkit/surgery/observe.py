"""Seeing the data that each norm with running statistics really normalizes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normkit.internals import InstanceNormBase, unbatched_rank
from normkit.ops.pooled import plane_moments
from normkit.reference.moments import Moments
from normkit.surgery.recognize import Found

Observer = Callable[
    [Found, Tensor, Tensor | None, bool], None
]  # the norm, its data, the mask, and if it is per instance


def batch_moments(x: Tensor, mask: Tensor | None, per_instance: bool) -> Moments:
    """The (N, C) moments of the planes, or their (1, C) pool, in float64 on the CPU."""
    if x.dim() == 2:  # one long plane for each channel is cheaper than many of one value
        x, mask = x.t().unsqueeze(0), None if mask is None else mask.unsqueeze(0)
    planes = Moments(*[moment.cpu().double() for moment in plane_moments(x.detach(), mask)])
    return planes if per_instance else planes.pool(0)


class _Calls(TorchFunctionMode):
    """A foreign norm may transpose or cast its input first, so it is watched where it calls torch's function."""

    def __init__(self, norms: dict[int, Found], observe: Observer) -> None:
        super().__init__()
        self.norms, self.observe = norms, observe

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.batch_norm or function is F.instance_norm:
            found = self.norms.get(id(args[1] if len(args) > 1 else kwargs["running_mean"]))
            if found is not None:
                self.observe(found, args[0], None, function is F.instance_norm)
        return function(*args, **(kwargs or {}))


def _from_hook(found: Found, observe: Observer, module: Any, args: Any, kwargs: Any) -> None:
    x, mask = args[0] if args else kwargs["input"], kwargs.get("mask")
    per_instance = isinstance(module, InstanceNormBase)
    if per_instance and x.dim() == unbatched_rank(module):
        x, mask = x.unsqueeze(0), None if mask is None else mask.unsqueeze(0)
    observe(found, x, mask, per_instance)


@contextlib.contextmanager
def watching_statistics(norms: list[Found], observe: Observer) -> Iterator[None]:
    """Calls `observe` whenever one of the norms runs. None of them may be accelerated."""
    foreign: dict[int, Found] = {}
    with contextlib.ExitStack() as stack:
        for found in norms:
            if (found.norm is not None and found.norm.is_ours) or isinstance(found.module, nn.SyncBatchNorm):
                hook = functools.partial(_from_hook, found, observe)
                stack.enter_context(found.module.register_forward_pre_hook(hook, with_kwargs=True))
            else:
                foreign |= {id(buffer): found for buffer in found.module.buffers()}
        with _Calls(foreign, observe):
            yield
