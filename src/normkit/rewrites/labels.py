"""Keeping the state dict of a swapped norm out of the old layer, and that of the old layer out of the new one.

Its entries are labelled with the method. Its weight gets a leading axis of 1, since loaders that pass over an unknown
key, as `from_pretrained` does, still raise for a wrong shape. Pickles name these functions.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from normkit.errors import ArgumentError

LABEL = "swapped_to"
_STEP = "build the model as it was, and call normkit.load_swapped(model, state_dict)"


def encoded(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def decoded(label: Tensor) -> str:
    """Tools that cast or average a whole checkpoint leave it as floats."""
    return bytes(label.float().round().int().tolist()).decode(errors="replace")


def label(module: nn.Module, text: str, source: str, changes_weight: bool, old_version: int) -> None:
    """`source` describes the old layer as `text` does the new one."""
    first, has_changed_weight, version = vars(module).get("swapped_from", (source, False, old_version))
    if "swapped_from" not in vars(module):
        module.register_state_dict_post_hook(_on_save)
        module.register_load_state_dict_pre_hook(_on_load)
    vars(module).update({LABEL: encoded(text), "swapped_from": (first, has_changed_weight or changes_weight, version)})


def _is_as_built(module: Any) -> bool:
    first, has_changed_weight, _ = module.swapped_from
    return decoded(getattr(module, LABEL)) == first and not has_changed_weight


def _on_save(module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    weight = state.get(f"{prefix}weight")
    if not _is_as_built(module) and not isinstance(weight, nn.Parameter):  # tracers ask for the parameters themselves
        state[prefix + LABEL] = getattr(module, LABEL).clone()
        if weight is not None:
            state[f"{prefix}weight"] = weight[None]


def _on_load(
    module: Any, state: dict[str, Any], prefix: str, metadata: Any, _: Any, __: Any, unexpected: Any, errors: list[str]
) -> None:
    own, name = decoded(getattr(module, LABEL)), prefix.rstrip(".") or "the model"
    given, weight = state.pop(prefix + LABEL, None), state.get(f"{prefix}weight")
    first, has_changed_weight, old_version = module.swapped_from
    if given is not None and decoded(given) != own:
        errors.append(f"{name} was swapped to {own!r}, and the state dict's to {decoded(given)!r}; {_STEP}")
    elif weight is None or getattr(module, "weight", None) is None:
        return
    elif weight.dim() > module.weight.dim() and weight.shape[1:] == module.weight.shape:
        state[f"{prefix}weight"] = weight[0]
    elif given is None and not _is_as_built(module):
        # Older releases saved no label, but their layer's version may differ from the original's.
        is_original = metadata.get("version") == old_version != module._version and f"{prefix}bias" in state
        if is_original or has_changed_weight:
            state[f"{prefix}weight"] = module.weight.detach()  # it stays as it is
            errors.append(
                f"{name} was swapped from {first!r} to {own!r}, and the state dict does not say so. If it is the "
                "original model's, load it before the swap. If an older normkit saved it after this swap, call "
                "normkit.load_swapped(model, state_dict)"
            )


def refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    """For a model whose swapped norms have no weight that from_pretrained could find amiss."""
    raise ArgumentError(
        "from_pretrained would build the norms as they were before normkit.swap, and not notice. Save the state dict "
        f"with torch.save; to load it, {_STEP}"
    )
