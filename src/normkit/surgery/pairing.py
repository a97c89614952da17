"""Proving that a norm and the layer before it go together on every path through a model's code."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import nn

from normkit.surgery.paths.attributes import Place
from normkit.surgery.paths.settings import can_be_pinned, is_structural, switches_of
from normkit.surgery.paths.survey import Survey
from normkit.surgery.paths.values import Output

Pairs = Mapping[nn.Module, nn.Module]  # each norm's layer
Members = list[tuple[nn.Module, str]]

_UNCHECKED = "so its other paths cannot be checked; see trust_example="


class Verdict(NamedTuple):
    obstacles: dict[nn.Module, str]  # why norms may part from their layers
    settings: Members  # the attributes that must stay as they are, for the rest not to
    closed: Members  # and the methods that must not be called


class _Obstacle(NamedTuple):
    reason: str
    place: Place | None = None

    def __str__(self) -> str:
        return self.reason if self.place is None else f"{self.reason} ({self.place})"


def check_other_paths(model: nn.Module, pairs: Pairs, can_do_without: Callable[[Members], bool]) -> Verdict:
    """`can_do_without` tells whether those methods may be closed."""

    def attempt(pairs: Pairs, closed: Members) -> tuple[dict[nn.Module, _Obstacle], Survey]:
        survey = Survey(model, pairs.values(), pairs, is_fixed, closed)
        obstacles = {norm: _obstacle(survey, layer, norm) for norm, layer in pairs.items()}
        return {norm: obstacle for norm, obstacle in obstacles.items() if obstacle is not None}, survey

    def is_fixed(module: nn.Module, name: str) -> bool:
        return first is not None and name not in loose and is_structural(module, name, first.stored)

    first: Survey | None = None
    loose: set[str] = set()
    needed: set[str] = set()
    obstacles, first = attempt(pairs, [])
    if not obstacles:
        return Verdict({}, [], [])
    pairs = {norm: pairs[norm] for norm in obstacles}
    fewer, survey = attempt(pairs, [])
    closed = _side_methods_behind(fewer, lambda norms, closed: attempt({n: pairs[n] for n in norms}, closed)[0])
    if closed and can_do_without(closed):
        fewer, survey = attempt(pairs, closed)
    else:
        closed = []
    if len(fewer) >= len(obstacles):
        return Verdict(_as_text(obstacles), [], [])

    def loosen(names: list[str]) -> Survey | None:
        """Frees those that no pair needs fixed. By halves, since each attempt reads the whole model."""
        loose.update(names)
        without, other = attempt(pairs, closed)
        if without.keys() == fewer.keys():
            return other
        loose.difference_update(names)
        if len(names) == 1:
            needed.update(names)
            return None
        earlier, later = loosen(names[: len(names) // 2]), loosen(names[len(names) // 2 :])
        return later or earlier

    while names := list(dict.fromkeys(name for _, name in survey.relied_on if name not in needed)):
        survey = loosen(names) or survey
    return Verdict(_as_text(fewer), list(survey.relied_on), closed)


def _as_text(obstacles: dict[nn.Module, _Obstacle]) -> dict[nn.Module, str]:
    return {norm: str(obstacle) for norm, obstacle in obstacles.items()}


def _side_methods_behind(
    obstacles: dict[nn.Module, _Obstacle], attempt: Callable[[list[nn.Module], Members], dict[nn.Module, _Obstacle]]
) -> Members:
    """The methods that part those of the pairs which nothing else parts."""
    blamed: dict[nn.Module, Members] = {norm: [] for norm in obstacles}

    def closed() -> Members:
        return list(dict.fromkeys(method for methods in blamed.values() for method in methods))

    while obstacles:
        for norm, (_, place) in obstacles.items():
            if place is None or place.side_method is None:
                del blamed[norm]
            else:
                blamed[norm].append((place.entry, place.side_method))
        obstacles = attempt(list(blamed), closed()) if blamed else {}
    return closed()


def _obstacle(survey: Survey, layer: nn.Module, norm: nn.Module) -> _Obstacle | None:
    def holds_both(entry: nn.Module) -> bool:
        """A module that holds only one of them is always used together with the other."""
        return {layer, norm} <= set(entry.modules())

    if reason := survey.unread.get(layer) or survey.unread.get(norm):
        return _Obstacle(f"{reason}, {_UNCHECKED}")
    if place := survey.displaced.get(layer) or survey.displaced.get(norm):
        return _Obstacle("other code puts another module in its place, or in that of the layer before it", place)
    for name in switches_of(norm):
        if not can_be_pinned(norm, name):
            return _Obstacle(f"its forward depends on its {name}, which may change; see trust_example=")
    if keywords := survey.keywords[norm] - {"input"}:
        return _Obstacle(f"on another path it is called with {min(keywords)}=")
    ways = set()
    for place, given in survey.feeds[norm]:
        if isinstance(given, Output) and given.layer is layer:
            ways.add(given.reshapes)
        elif holds_both(place.entry):
            return _Obstacle("on another path it may get another input", place)
    elsewhere = [place for place in survey.other_uses[layer] if holds_both(place.entry)]
    for other, feeds in survey.feeds.items():
        elsewhere += [place for place, given in feeds if other is not norm and getattr(given, "layer", None) is layer]
    if elsewhere:
        return _Obstacle("on another path the output of the layer before it may be used without it", elsewhere[0])
    if len(ways) > 1:
        return _Obstacle("on another path its input may be reshaped in another way")
    if not ways and not {layer, norm} <= survey.straight:
        return _Obstacle(f"the code that calls it could not be followed, {_UNCHECKED}")
    for name, place in survey.reads[layer].items():
        return _Obstacle(f"other code uses the {name} of the layer before it", place)
    for name, place in survey.reads[norm].items():
        if name not in vars(norm) and name not in norm._modules and not hasattr(nn.Module, name):
            return _Obstacle(f"other code uses its {name}", place)
    return None
