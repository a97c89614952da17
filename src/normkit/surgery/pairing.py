"""Proving that a norm and the layer before it go together on every path through a model's code."""

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from torch import nn

from normkit.surgery.paths.attributes import Place
from normkit.surgery.paths.functions import REACHING_IN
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


_Obstacles = dict[nn.Module, _Obstacle]


def check_other_paths(model: nn.Module, pairs: Pairs, can_do_without: Callable[[Members], bool]) -> Verdict:
    """`can_do_without` tells whether those methods may be closed."""
    search = _Search(model, pairs, can_do_without)
    obstacles = search.close_side_methods(search.attempt(pairs, []))
    settings: Members = []
    if obstacles:
        search.may_fix = True
        fewer = search.close_side_methods(search.attempt(obstacles, search.closed))
        if freed := [norm for norm in obstacles if norm not in fewer]:
            settings, obstacles = search.needed_settings(freed), fewer
    return Verdict({norm: str(obstacle) for norm, obstacle in obstacles.items()}, settings, search.closed)


class _Search:
    """For the fewest closed methods and fixed settings that keep pairs together. Each attempt reads the whole model."""

    def __init__(self, model: nn.Module, pairs: Pairs, can_do_without: Callable[[Members], bool]) -> None:
        self._model, self._pairs, self._can_do_without = model, pairs, can_do_without
        self.closed: Members = []
        self.may_fix = False
        self._stored: set[str] = set()  # the names of the attributes that some method sets
        self._loose: set[str] = set()  # and of those that no pair needs fixed
        self._relied_on: Members = []  # by the latest attempt without obstacles

    def _is_fixed(self, module: nn.Module, name: str) -> bool:
        return self.may_fix and name not in self._loose and is_structural(module, name, self._stored)

    def attempt(self, norms: Collection[nn.Module], closed: Members) -> _Obstacles:
        survey = Survey(self._model, [self._pairs[norm] for norm in norms], norms, self._is_fixed, closed)
        obstacles = {norm: found for norm in norms if (found := _obstacle(survey, self._pairs[norm], norm))}
        if not self.may_fix:
            self._stored |= survey.stored
        if not obstacles:
            self._relied_on = list(survey.relied_on)
        return obstacles

    def close_side_methods(self, obstacles: _Obstacles) -> _Obstacles:
        """Those that part the pairs which nothing else parts. Gives the obstacles that remain."""
        blamed: dict[nn.Module, Members] = {norm: [] for norm in obstacles}
        remaining, found, closed = {}, obstacles, self.closed
        while found:
            for norm, obstacle in found.items():
                if obstacle.place is None or obstacle.place.side_method is None:
                    remaining[norm] = obstacle
                    del blamed[norm]
                else:
                    blamed[norm].append((obstacle.place.entry, obstacle.place.side_method))
            closed = list(dict.fromkeys(itertools.chain(self.closed, *blamed.values())))
            found = self.attempt(blamed, closed) if any(blamed.values()) else {}
        if closed != self.closed and not self._can_do_without(closed):
            return obstacles
        self.closed = closed
        return remaining

    def needed_settings(self, norms: Collection[nn.Module]) -> Members:
        """Frees by halves those that the norms can do without."""
        needed: set[str] = set()

        def loosen(names: list[str]) -> None:
            self._loose.update(names)
            if self.attempt(norms, self.closed):
                self._loose.difference_update(names)
                if len(names) == 1:
                    needed.update(names)
                else:
                    loosen(names[: len(names) // 2])
                    loosen(names[len(names) // 2 :])

        self.attempt(norms, self.closed)
        while names := list(dict.fromkeys(name for _, name in self._relied_on if name not in needed)):
            loosen(names)
        return self._relied_on


def _obstacle(survey: Survey, layer: nn.Module, norm: nn.Module) -> _Obstacle | None:
    if reason := survey.unread.get(layer) or survey.unread.get(norm):
        return _Obstacle(f"{reason}, {_UNCHECKED}")
    if place := survey.displaced.get(layer) or survey.displaced.get(norm):
        return _Obstacle("other code changes which modules stand in its place, or beside it", place)
    for function, place in survey.renewed[layer].items():
        if function not in survey.renewed[norm]:
            return _Obstacle("other code replaces the layer before it", place)
    if place := survey.reset.get(norm):
        return _Obstacle("other code changes its mode or its eps", place)
    for place, kinds in survey.class_tests[norm]:
        if not issubclass(nn.Identity, kinds):
            return _Obstacle("other code asks for its class", place)
    for name in switches_of(norm):
        if not can_be_pinned(norm, name):
            return _Obstacle(f"its forward depends on its {name}, which may change; see trust_example=")
    if keywords := survey.keywords[norm] - {"input"}:
        return _Obstacle(f"on another path it is called with {min(keywords)}=")
    ways = set()
    for place, given in survey.feeds[norm]:
        if isinstance(given, Output) and given.layer is layer:
            ways.add(given.reshapes)
        elif survey.is_whole_path(place.entry, layer, norm):
            return _Obstacle("on another path it may get another input", place)
    elsewhere = [place for place in survey.other_uses[layer] if survey.is_whole_path(place.entry, layer, norm)]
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
        if name in REACHING_IN or not (name in vars(norm) or name in norm._modules or hasattr(nn.Module, name)):
            return _Obstacle(f"other code uses its {name}", place)
    return None
