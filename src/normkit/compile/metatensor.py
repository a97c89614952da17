"""Letting Dynamo trace MONAI's MetaTensor, so that the backend gets whole graphs and not one function at a time.

After each function MONAI hands its metadata on through `__dict__`, where Dynamo breaks the graph. While it traces,
it is given the same step attribute by attribute.
"""

import functools
import sys
from typing import Any

import torch


def make_traceable() -> None:
    """It does nothing unless the program has imported MONAI."""
    if (module := sys.modules.get("monai.data.meta_tensor")) is not None:
        _substitute(module)


@functools.cache
def _substitute(monai: Any) -> None:
    kind, names = monai.MetaTensor, tuple(vars(monai.MetaTensor(torch.zeros(1, device="cpu"))))

    def update_meta(rets: Any, func: Any, args: Any, kwargs: Any) -> Any:
        sources = list(monai.MetaObj.flatten_meta_objs(args, kwargs.values()))
        is_batch = any(source.is_batch for source in sources)
        picks_samples = is_batch and getattr(func, "__name__", "") in ("__getitem__", "unbind")
        if picks_samples or not monai.get_track_meta() or not sources or type(sources[0]) is not kind:
            return untraced(rets, func, args, kwargs)
        for result in rets:
            for name in names if isinstance(result, kind) else ():
                value = getattr(sources[0], name)
                setattr(result, name, value if is_batch else monai.MetaObj.copy_items(value))
        return rets

    untraced = torch.compiler.disable(lambda *arguments: kind.update_meta(*arguments))
    torch.compiler.substitute_in_graph(kind.update_meta, skip_signature_check=True)(update_meta)
