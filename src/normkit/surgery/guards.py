"""Raising where a folded model is used in a way that its source could not show, and that would change its result."""

import functools
from collections.abc import Mapping

from torch import Tensor, nn

from normkit.errors import ArgumentError

_MARK = "folded_into"  # it holds a plain string, so that a pickle needs nothing for it


class RankCheck(nn.Identity):
    """Stands for a norm that was folded into a linear layer. At another rank the two would not share their axis.

    Pickles name this class. Its forward can be scripted, and adds nothing to a traced or exported graph.
    """

    __constants__ = ("ranks",)
    ranks: tuple[int, ...]

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Tensor) and input.dim() not in list(self.ranks):  # torch.fx passes no tensor
            raise ArgumentError(
                f"normkit.fold merged this norm into a linear layer for input of rank {self.ranks[0]}; at rank "
                f"{input.dim()} it may normalize another axis, so leave it out with only="
            )
        return input


def hold_ranks(removed: nn.Module, ranks: set[int]) -> None:
    """`removed` is what is left of a norm: an `nn.Identity`, or an `nn.Sequential` of its activations."""
    if isinstance(removed, nn.Sequential):
        vars(removed)["_modules"] = {"rank_check": (check := RankCheck().train(removed.training)), **removed._modules}
    else:
        removed.__class__, check = RankCheck, removed  # type: ignore[assignment]
    check.ranks = tuple(sorted(ranks))


def hold_places(model: nn.Module, layers: Mapping[nn.Module, nn.Module]) -> None:
    """Keep each folded norm, and whatever holds it without its layer in `layers`, from being replaced."""
    names = {module: name for name, module in model.named_modules()}
    for module in names:
        inside = dict.fromkeys(module.modules())
        for layer in (layers[each] for each in inside if each in layers and layers[each] not in inside):
            vars(module).setdefault(_MARK, names[layer] or "the model")
            _watch_replacements()


@functools.cache
def _watch_replacements() -> None:
    """One hook of torch's for all modules leaves the parents' classes as they are."""
    nn.modules.module.register_module_module_registration_hook(_refuse_replacement)


def _refuse_replacement(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """A copy, or a wrapper around it, may take a folded norm's place."""
    layer = getattr(parent._modules[name], _MARK, None) if name in parent._modules else None
    if isinstance(layer, str) and (new is None or all(getattr(each, _MARK, None) != layer for each in new.modules())):
        raise ArgumentError(
            f"{type(parent).__name__}.{name} cannot be replaced after normkit.fold, since its norm would go on working "
            f"inside {layer}; replace it before folding, or leave that norm out with only="
        )
