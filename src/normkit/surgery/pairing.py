"""Proving that a norm and the layer before it go together on every path through a model's code."""

from collections.abc import Callable, Mapping

from torch import nn

from normkit.surgery.paths.settings import is_structural
from normkit.surgery.paths.survey import Survey
from normkit.surgery.paths.values import Output

Pairs = Mapping[nn.Module, nn.Module]  # each norm's layer
Settings = list[tuple[nn.Module, str]]


def obstacles_on_other_paths(model: nn.Module, pairs: Pairs) -> tuple[dict[nn.Module, str], Settings]:
    """Why norms may part from their layers, and the attributes that must stay as they are for the rest not to."""

    def attempt(is_fixed: Callable[[nn.Module, str], bool]) -> tuple[dict[nn.Module, str], Survey]:
        survey = Survey(model, pairs.values(), pairs, is_fixed)
        obstacles = {norm: _obstacle(survey, layer, norm) for norm, layer in pairs.items()}
        return {norm: obstacle for norm, obstacle in obstacles.items() if obstacle is not None}, survey

    obstacles, first = attempt(lambda module, name: False)
    if not obstacles:
        return {}, []
    pairs = {norm: pairs[norm] for norm in obstacles}
    loose: set[str] = set()
    needed: set[str] = set()

    def is_fixed(module: nn.Module, name: str) -> bool:
        return name not in loose and is_structural(module, name, first.stored)

    fewer, survey = attempt(is_fixed)
    if len(fewer) >= len(obstacles):
        return obstacles, []
    while name := next((name for _, name in survey.relied_on if name not in needed), None):
        loose.add(name)
        without, other = attempt(is_fixed)
        if without.keys() == fewer.keys():
            survey = other
        else:
            loose.remove(name)
            needed.add(name)
    return fewer, list(survey.relied_on)


def _obstacle(survey: Survey, layer: nn.Module, norm: nn.Module) -> str | None:
    def holds_both(entry: nn.Module) -> bool:
        """A module that holds only one of them is always used together with the other."""
        return {layer, norm} <= set(entry.modules())

    if reason := survey.unread.get(layer) or survey.unread.get(norm):
        return f"{reason}, so its other paths cannot be checked; see trust_example="
    ways = set()
    for place, given in survey.feeds[norm]:
        if isinstance(given, Output) and given.layer is layer:
            ways.add(given.reshapes)
        elif holds_both(place.entry):
            return f"on another path it may get another input ({place})"
    elsewhere = [place for place in survey.other_uses[layer] if holds_both(place.entry)]
    for other, feeds in survey.feeds.items():
        elsewhere += [place for place, given in feeds if other is not norm and getattr(given, "layer", None) is layer]
    if elsewhere:
        return f"on another path the output of the layer before it may be used without it ({elsewhere[0]})"
    if len(ways) > 1:
        return "on another path its input may be reshaped in another way"
    if not ways and not {layer, norm} <= survey.straight:
        return "the code that calls it could not be followed, so its other paths cannot be checked; see trust_example="
    for name, place in survey.reads[layer].items():
        return f"other code uses the {name} of the layer before it ({place})"
    for name, place in survey.reads[norm].items():
        if name not in vars(norm) and name not in norm._modules and not hasattr(nn.Module, name):
            return f"other code uses its {name} ({place})"
    return None
