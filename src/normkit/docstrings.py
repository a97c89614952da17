"""The descriptions of the arguments that many public layers and functions share, each written once."""

import inspect
import re
from collections.abc import Callable
from typing import TypeVar

Documented = TypeVar("Documented", bound=Callable[..., object])

_OF_BOTH = {
    "eps": "Added to the variance, inside the root.",
    "momentum": "The weight of each new batch in the running statistics. None averages over all batches.",
    "process_group": "The ranks that share their statistics. By default, all.",
}
_OF_LAYERS = _OF_BOTH | {
    "num_features": "C, the number of channels.",
    "num_channels": "C, the number of channels.",
    "normalized_shape": "The sizes of the trailing axes that are normalized, and the shape of the parameters.",
    "affine": "Whether to learn a weight and a bias for each channel.",
    "elementwise_affine": "Whether to learn parameters, with a value for each element of `normalized_shape`.",
    "track_running_stats": "Whether to keep running statistics for eval mode. Without, it uses the input's own.",
    "bias": "False leaves out the learned bias.",
    "device": "Where to create the layer's tensors.",
    "dtype": "The dtype of the parameters.",
    "use_batch": "False leaves the batch's statistics out of the mix.",
    "correction": "1 uses unbiased instance variances, as the authors' checkpoints expect.",
}
_OF_FUNCTIONS = _OF_BOTH | {
    "input": "Of shape (N, C, ...).",
    "normalized_shape": "The sizes of the trailing axes. By default the weight's shape, or else the last size.",
    "running_mean": "Of shape (C,). A training call updates it in place, and accepts None.",
    "running_var": "The variance that goes with `running_mean`.",
    "weight": "A factor for each channel, of shape (C,).",
    "bias": "An offset for each channel, of shape (C,).",
    "training": "Whether to use the batch's statistics, and not the running ones.",
    "num_batches_tracked": "An int64 scalar that counts the updates. `momentum=None` needs it.",
    "skipped_updates": "Two int64 counts of batches skipped as empty or not finite: in all, and since the last update.",
    "**keywords": "What to fuse: `scale`, `shift`, `skip`, `act` and `mask`. `normkit.functional` explains each.",
}


def with_common_arguments(owner: Documented) -> Documented:
    """Complete the `Args:` of a docstring, in the signature's order. What it says of an argument itself is kept."""
    if owner.__doc__ is None:  # python -OO
        return owner
    summary, own, rest = re.split(r"\n\n(?:Args:\n(.*?)\n\n)?(?=Example:)", inspect.cleandoc(owner.__doc__), flags=re.S)
    described = _OF_LAYERS if isinstance(owner, type) else _OF_FUNCTIONS
    described = described | dict(re.findall(r"^    ([\w*]+): (.*(?:\n {8}.*)*)", own or "", re.M))
    parameters = inspect.signature(owner).parameters.values()
    names = ["**" * (parameter.kind is parameter.VAR_KEYWORD) + parameter.name for parameter in parameters]
    entries = "".join(f"    {name}: {described[name]}\n" for name in names if name in described)
    owner.__doc__ = f"{summary}\n\nArgs:\n{entries}\n{rest}"
    return owner
