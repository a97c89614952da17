"""Proving that a norm and the layers next to it go together on every path through a model's code."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from torch import nn

from normkit.analysis.source.events import Event, Place
from normkit.analysis.source.functions import REACHING_IN
from normkit.analysis.source.survey import Survey
from normkit.analysis.source.values import Output
from normkit.rewrites.requirements import fusing_methods
from normkit.rewrites.settings import can_be_pinned, is_structural, switches_of

Members = list[tuple[nn.Module, str]]


class Link(NamedTuple):
    """The layers that feed a norm, or the one that it feeds."""

    layers: tuple[nn.Module, ...]
    norm_is_first: bool = False


Pairs = Mapping[nn.Module, Link]  # by the norm

_UNCHECKED = "so its other paths cannot be checked; see trust_example="


class Conditions(NamedTuple):
    skip_reasons: dict[nn.Module, str]  # why norms may part from their layers
    settings: Members  # the attributes that must stay as they are, for the rest not to
    closed: Members  # the methods that must not be called
    fusing: Members  # those among them that merge norms themselves


class _SkipReason(NamedTuple):
    reason: str
    place: Place | None = None

    def __str__(self) -> str:
        return self.reason if self.place is None else f"{self.reason} ({self.place})"


_SkipReasons = dict[nn.Module, _SkipReason]


def check_other_paths(model: nn.Module, pairs: Pairs, can_do_without: Callable[[Members], bool]) -> Conditions:
    """`can_do_without` tells whether those methods may be closed."""

    def survey_of(norms: Collection[nn.Module], loose: Collection[str] = ()) -> Survey:
        """With the settings fixed, but for those that are named."""

        def is_fixed(module: nn.Module, name: str) -> bool:
            return name not in loose and is_structural(module, name, first.stored)

        return Survey(model, layers_of(norms), norms, is_fixed, closed, feeding)

    def layers_of(norms: Collection[nn.Module]) -> list[nn.Module]:
        return [layer for norm in norms for layer in pairs[norm].layers]

    feeding = [norm for norm, link in pairs.items() if link.norm_is_first]
    first = Survey(model, layers_of(pairs), pairs, feeding_norms=feeding)
    fusing = [method for norm in pairs for method in fusing_methods(first, norm)]
    reasons, closed = _close_side_methods(first, pairs, [], can_do_without)
    settings: Members = []
    if reasons:
        apart = {norm: pairs[norm] for norm in reasons}
        reasons, closed = _close_side_methods(survey := survey_of(apart), apart, closed, can_do_without)
        if freed := {norm: link for norm, link in apart.items() if norm not in reasons}:
            settings = _needed_settings(survey, freed, functools.partial(survey_of, freed))
    return Conditions({norm: str(reason) for norm, reason in reasons.items()}, settings, closed, fusing)


def _close_side_methods(
    survey: Survey, pairs: Pairs, closed: Members, can_do_without: Callable[[Members], bool]
) -> tuple[_SkipReasons, Members]:
    """Adds to `closed` the methods that part those pairs which nothing else parts. Also gives what parts the rest."""
    reasons = found = _skip_reasons(survey, pairs)
    blamed: dict[nn.Module, Members] = {norm: [] for norm in reasons}
    remaining, more = {}, closed
    while found:
        for norm, reason in found.items():
            if reason.place is None or reason.place.side_method is None:
                remaining[norm] = reason
                del blamed[norm]
            else:
                blamed[norm].append((reason.place.entry, reason.place.side_method))
        survey.leave_out(more := list(dict.fromkeys(itertools.chain(closed, *blamed.values()))))
        found = _skip_reasons(survey, {norm: pairs[norm] for norm in blamed})
    return (remaining, more) if more == closed or can_do_without(more) else (reasons, closed)


def _needed_settings(survey: Survey, pairs: Pairs, survey_without: Callable[[set[str]], Survey]) -> Members:
    """Of those that `survey` relied on. The rest are found by halves, since each attempt reads the whole model."""
    loose: set[str] = set()
    needed: set[str] = set()

    def loosen(names: list[str]) -> None:
        nonlocal survey
        if not _skip_reasons(attempt := survey_without(loose.union(names)), pairs):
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


def _skip_reasons(survey: Survey, pairs: Pairs) -> _SkipReasons:
    """The first of each norm's."""
    return {norm: found for norm, link in pairs.items() if (found := next(_reasons_against(survey, link, norm), None))}


def _reasons_against(survey: Survey, link: Link, norm: nn.Module) -> Iterator[_SkipReason]:
    layers, side = link.layers, "after" if link.norm_is_first else "before"
    for reason, _ in survey.events(Event.UNREAD, *layers, norm):
        yield _SkipReason(f"{reason}, {_UNCHECKED}")
    for name in switches_of(norm):
        if not can_be_pinned(norm, name):
            yield _SkipReason(f"its forward depends on its {name}, which may change; see trust_example=")
    for name, place in survey.events(Event.KEYWORD, norm):
        yield _SkipReason(f"on another path it is called with {name}=", place)
    yield from _in_the_flow(survey, (norm,), layers[0]) if link.norm_is_first else _in_the_flow(survey, layers, norm)
    for name, place in survey.events(Event.READ, *layers):
        yield _SkipReason(f"other code uses the {name} of the layer {side} it", place)
    for name, place in survey.events(Event.READ, norm):
        if name in REACHING_IN or not (name in vars(norm) or name in norm._modules or hasattr(nn.Module, name)):
            yield _SkipReason(f"other code uses its {name}", place)
    for kinds, place in survey.events(Event.CLASS_TEST, norm):
        if not issubclass(nn.Sequential, kinds):
            yield _SkipReason("other code asks for its class", place)
    for _, place in survey.events(Event.RESET, norm):
        yield _SkipReason("other code changes its mode or its eps", place)
    for _, place in survey.events(Event.DISPLACEMENT, *layers, norm):
        yield _SkipReason("other code changes which modules stand in its place, or beside it", place)
    for function, place in survey.events(Event.RENEWAL, *layers):
        if function not in dict(survey.events(Event.RENEWAL, norm)):
            yield _SkipReason(f"other code replaces the layer {side} it", place)


def _in_the_flow(survey: Survey, sources: tuple[nn.Module, ...], reader: nn.Module) -> Iterator[_SkipReason]:
    """Can the reader get anything else, or the output of a source reach anything but the reader?"""
    ways = set()
    for given, place in survey.events(Event.FEED, reader):
        if isinstance(given, Output) and given.layer in sources:
            ways.add((given.layer, given.reshapes))
        elif survey.is_whole_path(place.entry, sources[0], reader):
            yield _SkipReason("on another path the second of the two may get another input", place)
    for source in sources:
        for other, place in survey.events(Event.USE, source):
            if other is not reader and (other is not None or survey.is_whole_path(place.entry, source, reader)):
                yield _SkipReason("on another path the output of the first of the two may be used alone", place)
    if len(ways) > len(sources):
        yield _SkipReason("on another path its input may be reshaped in another way")
    if len(ways) < len(sources) and not all(survey.events(Event.STRAIGHT, each) for each in (*sources, reader)):
        yield _SkipReason(f"the code that calls it could not be followed, {_UNCHECKED}")
