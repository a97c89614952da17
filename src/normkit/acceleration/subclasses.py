"""Running the kernels on a subclass of Tensor that only carries something along, as MONAI's MetaTensor does.

Such input must take the path that a plain tensor takes: a checkpoint may repeat the forward with plain tensors.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.analysis.recording import undisturbed
from normkit.internals import has_say_in_functions

_FUNCTIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: F.batch_norm(x, None, None, training=True),
    lambda x: F.instance_norm(x),
    lambda x: F.group_norm(x, 1),
    lambda x: F.layer_norm(x, (4,)),
    lambda x: F.rms_norm(x, (4,)),
    lambda x: F.relu(x) + F.leaky_relu(x) + F.silu(x) + F.gelu(x),
    lambda x: (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1) / 2,
)
_is_transparent: "weakref.WeakKeyDictionary[type, bool]" = weakref.WeakKeyDictionary()


def _keeps_values(example: Tensor) -> bool:
    """Whether its class leaves the values of torch's functions as they are, by trial."""
    kind = type(example)
    if kind not in _is_transparent:
        with undisturbed(), torch.no_grad():
            plain = torch.linspace(-3, 3, 24).view(2, 3, 4)
            try:
                sample = plain.as_subclass(kind)
                vars(sample).update(vars(example))
                _is_transparent[kind] = all(torch.equal(f(sample).as_subclass(Tensor), f(plain)) for f in _FUNCTIONS)
            except Exception:  # whatever the subclass makes of a tensor that it did not build
                _is_transparent[kind] = False
    return _is_transparent[kind]


class _Declined(Exception):
    """Carries the lack of a result past the subclass."""


def call_on_plain(function: Callable[..., Tensor | None], args: tuple[Any, ...]) -> Tensor | None:
    """`function` of plain tensors, as one torch function that the class of the first argument may wrap.

    None if the function gives None, or if the class would have changed what torch computes.
    """
    kind = type(args[0])

    def norm(*given: Any) -> Tensor:
        y = function(*[value.as_subclass(Tensor) if type(value) is kind else value for value in given])
        if y is None:
            raise _Declined
        return y

    try:
        if not has_say_in_functions(kind):
            return norm(*args)
        return kind.__torch_function__(norm, (kind,), args, {}) if _keeps_values(args[0]) else None
    except _Declined:
        return None
