"""Raising where a folded model is used in a way that its source could not show, and that would change its result."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from normkit.errors import ArgumentError
from normkit.internals import never_compile

# Both hold the layer's name as a plain string, so that a pickle needs nothing for them.
NORM_MARK, LAYER_MARK = "folded_into", "holds_folded_norm"


class RankCheck(nn.Identity):
    """Part of a norm that was folded into a linear layer or a Conv1d. At another rank the two would differ in axis.

    Pickles name this class. Its forward can be scripted, and adds nothing to an exported graph.
    """

    __constants__ = ("ranks",)
    ranks: tuple[int, ...]

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Tensor) and input.dim() not in list(self.ranks):  # torch.fx passes no tensor
            raise ArgumentError(
                f"normkit.fold merged this norm into its layer for input of rank {self.ranks[0]}; at rank "
                f"{input.dim()} it may normalize another axis, so leave it out with only="
            )
        if torch.jit.is_tracing() and len(self.ranks) == 1:  # a trace keeps no branch, but this fails at another rank
            return input.permute(list(range(self.ranks[0])))
        return input


def hold_ranks(folded: nn.Module, ranks: set[int]) -> None:
    vars(folded)["_modules"] = {"rank_check": (check := RankCheck().train(folded.training)), **folded._modules}
    check.ranks = tuple(sorted(ranks))


def hold_places(model: nn.Module, layers: Mapping[nn.Module, nn.Module]) -> None:
    """Keep each folded norm, and whatever holds it without its layer in `layers`, from being replaced."""
    names = {module: name for name, module in model.named_modules()}
    for module in names:
        inside = dict.fromkeys(module.modules())
        for layer in (layers[each] for each in inside if each in layers and layers[each] not in inside):
            vars(layer)[LAYER_MARK] = names[layer] or "the model"
            vars(module).setdefault(NORM_MARK, vars(layer)[LAYER_MARK])
            _watch_replacements()


@functools.cache
def _watch_replacements() -> None:
    """One hook of torch's for all modules leaves the parents' classes as they are."""
    nn.modules.module.register_module_module_registration_hook(_refuse_replacement)


@never_compile  # Dynamo builds modules too
def _refuse_replacement(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """A copy, or a wrapper around it, may take a folded norm's place. So may anything, once its layer has gone."""
    old = parent._modules.get(name)
    layer = getattr(old, NORM_MARK, None)
    if isinstance(layer, str) and not _holds(new, NORM_MARK, layer):
        raise ArgumentError(
            f"{type(parent).__name__}.{name} cannot be replaced after normkit.fold, since its norm would go on working "
            f"inside {layer}; replace it before folding, or leave that norm out with only="
        )
    if isinstance(layer := getattr(old, LAYER_MARK, None), str) and not _holds(new, LAYER_MARK, layer):
        for module in parent.modules():
            if vars(module).get(NORM_MARK) == layer:
                del vars(module)[NORM_MARK]


def _holds(module: nn.Module | None, mark: str, layer: str) -> bool:
    return module is not None and any(getattr(each, mark, None) == layer for each in module.modules())
