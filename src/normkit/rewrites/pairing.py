"""Proving that a norm and the layer before it go together on every path through a model's code."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from torch import nn

from normkit.analysis.source.events import Event, Place
from normkit.analysis.source.functions import REACHING_IN
from normkit.analysis.source.settings import can_be_pinned, is_structural, switches_of
from normkit.analysis.source.survey import Survey
from normkit.analysis.source.values import Output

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

    def survey_of(norms: Collection[nn.Module], loose: Collection[str] = ()) -> Survey:
        """With the settings fixed, but for those that are named."""

        def is_fixed(module: nn.Module, name: str) -> bool:
            return name not in loose and is_structural(module, name, first.stored)

        return Survey(model, [pairs[norm] for norm in norms], norms, is_fixed, closed)

    first = Survey(model, pairs.values(), pairs)
    obstacles, closed = _close_side_methods(first, pairs, [], can_do_without)
    settings: Members = []
    if obstacles:
        apart = {norm: pairs[norm] for norm in obstacles}
        obstacles, closed = _close_side_methods(survey := survey_of(apart), apart, closed, can_do_without)
        if freed := {norm: layer for norm, layer in apart.items() if norm not in obstacles}:
            settings = _needed_settings(survey, freed, functools.partial(survey_of, freed))
    return Verdict({norm: str(obstacle) for norm, obstacle in obstacles.items()}, settings, closed)


def _close_side_methods(
    survey: Survey, pairs: Pairs, closed: Members, can_do_without: Callable[[Members], bool]
) -> tuple[_Obstacles, Members]:
    """Adds to `closed` the methods that part those pairs which nothing else parts. Also gives what parts the rest."""
    obstacles = found = _obstacles(survey, pairs)
    blamed: dict[nn.Module, Members] = {norm: [] for norm in obstacles}
    remaining, more = {}, closed
    while found:
        for norm, obstacle in found.items():
            if obstacle.place is None or obstacle.place.side_method is None:
                remaining[norm] = obstacle
                del blamed[norm]
            else:
                blamed[norm].append((obstacle.place.entry, obstacle.place.side_method))
        survey.leave_out(more := list(dict.fromkeys(itertools.chain(closed, *blamed.values()))))
        found = _obstacles(survey, {norm: pairs[norm] for norm in blamed})
    return (remaining, more) if more == closed or can_do_without(more) else (obstacles, closed)


def _needed_settings(survey: Survey, pairs: Pairs, survey_without: Callable[[set[str]], Survey]) -> Members:
    """Of those that `survey` relied on. The rest are found by halves, since each attempt reads the whole model."""
    loose: set[str] = set()
    needed: set[str] = set()

    def loosen(names: list[str]) -> None:
        nonlocal survey
        if not _obstacles(attempt := survey_without(loose.union(names)), pairs):
            survey = attempt
            loose.update(names)
        elif len(names) == 1:
            needed.update(names)
        else:
            loosen(names[: len(names) // 2])
            loosen(names[len(names) // 2 :])

    while names := list(dict.fromkeys(name for _, name in survey.relied_on if name not in needed)):
        loosen(names)
    return list(survey.relied_on)


def _obstacles(survey: Survey, pairs: Pairs) -> _Obstacles:
    """The first of each norm's."""
    return {norm: found for norm, layer in pairs.items() if (found := next(_obstacles_to(survey, layer, norm), None))}


def _obstacles_to(survey: Survey, layer: nn.Module, norm: nn.Module) -> Iterator[_Obstacle]:
    for reason, _ in survey.events(Event.UNREAD, layer, norm):
        yield _Obstacle(f"{reason}, {_UNCHECKED}")
    for name in switches_of(norm):
        if not can_be_pinned(norm, name):
            yield _Obstacle(f"its forward depends on its {name}, which may change; see trust_example=")
    yield from _in_the_flow(survey, layer, norm)
    for name, place in survey.events(Event.READ, layer):
        yield _Obstacle(f"other code uses the {name} of the layer before it", place)
    for name, place in survey.events(Event.READ, norm):
        if name in REACHING_IN or not (name in vars(norm) or name in norm._modules or hasattr(nn.Module, name)):
            yield _Obstacle(f"other code uses its {name}", place)
    for kinds, place in survey.events(Event.CLASS_TEST, norm):
        if not issubclass(nn.Identity, kinds):
            yield _Obstacle("other code asks for its class", place)
    for _, place in survey.events(Event.RESET, norm):
        yield _Obstacle("other code changes its mode or its eps", place)
    for _, place in survey.events(Event.DISPLACEMENT, layer, norm):
        yield _Obstacle("other code changes which modules stand in its place, or beside it", place)
    for function, place in survey.events(Event.RENEWAL, layer):
        if function not in dict(survey.events(Event.RENEWAL, norm)):
            yield _Obstacle("other code replaces the layer before it", place)


def _in_the_flow(survey: Survey, layer: nn.Module, norm: nn.Module) -> Iterator[_Obstacle]:
    for name, place in survey.events(Event.KEYWORD, norm):
        yield _Obstacle(f"on another path it is called with {name}=", place)
    ways = set()
    for given, place in survey.events(Event.FEED, norm):
        if isinstance(given, Output) and given.layer is layer:
            ways.add(given.reshapes)
        elif survey.is_whole_path(place.entry, layer, norm):
            yield _Obstacle("on another path it may get another input", place)
    for reader, place in survey.events(Event.USE, layer):
        if reader is not norm and (reader is not None or survey.is_whole_path(place.entry, layer, norm)):
            yield _Obstacle("on another path the output of the layer before it may be used without it", place)
    if len(ways) > 1:
        yield _Obstacle("on another path its input may be reshaped in another way")
    if not ways and not (survey.events(Event.STRAIGHT, layer) and survey.events(Event.STRAIGHT, norm)):
        yield _Obstacle(f"the code that calls it could not be followed, {_UNCHECKED}")
