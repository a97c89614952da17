"""Finding each norm, growing it over its neighbours, and replacing them all with one call."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.fx import Graph, Node

from normkit import internals
from normkit.analysis import patterns
from normkit.analysis.graph.call import call_for, variables_of
from normkit.analysis.graph.cleanup import remove_clutter
from normkit.analysis.graph.effects import Effects
from normkit.analysis.graph.match import Match
from normkit.analysis.graph.nodes import example
from normkit.analysis.graph.soundness import is_sound, position_of, to_copy
from normkit.analysis.patterns import casts

Test = Callable[[Match], bool]


def _always(match: Match) -> bool:
    return True


def fuse_norms(
    graph: Graph, admits: Test = _always, pays: Test = _always, serves_other_sizes: bool = False
) -> list[Match]:
    """Rewrites the graph in place, and gives what was replaced, in the graph's order.

    A match grows for as long as it is sound and `admits` agrees. Of its stages, the largest that `pays` is taken.
    """
    matches, effects = [], Effects(graph)  # first, since the clutter shows which tensors are the same
    for stages in _norms_in(graph, effects, admits):
        if largest := next(filter(pays, reversed(stages)), None):
            matches.append(largest)
            _replace(graph, largest, effects, serves_other_sizes)
    return matches[::-1]


def last_norm_in(graph: Graph, admits: Test = _always) -> Match | None:
    """As large as it grows. It stays in the graph."""
    return next((stages[-1] for stages in _norms_in(graph, Effects(graph), admits)), None)


def _norms_in(graph: Graph, effects: Effects, admits: Test) -> Iterator[list[Match]]:
    def first_sound(proposals: Iterable[Match]) -> Match | None:
        return next((match for match in proposals if admits(match) and is_sound(match, effects)), None)

    remove_clutter(graph)
    # From the end, so that of two norms beside one sum the later takes it, and neither has to move.
    for node in reversed(list(graph.nodes)):
        if not internals.is_erased(node):
            proposals = (match for pattern in patterns.NORMS for match in pattern(node))
            if (match := first_sound(proposals)) is not None:
                yield _growth(match, first_sound)


def _with_cast(match: Match) -> Iterable[Match]:
    return casts.after(match) if match.far_activation is None else ()


def _growth(match: Match, first_sound: Callable[[Iterable[Match]], Match | None]) -> list[Match]:
    """The match, and each larger one that it grows into."""
    stages = [match]

    def by_one_step(side: Iterable[Any]) -> Match | None:
        proposals = (proposal for pattern in side for proposal in pattern(stages[-1]))
        # A step that widens the result may be sound only together with the cast that narrows it again.
        return first_sound(each for one in proposals for each in (one, *_with_cast(one)))

    while stages[-1].far_activation is None and (larger := by_one_step(patterns.AFTER)):
        stages.append(larger)
    while larger := by_one_step(patterns.BEFORE):
        stages.append(larger)
    return stages


def _replace(graph: Graph, match: Match, effects: Effects, serves_other_sizes: bool) -> None:
    planned, variables = call_for(match, serves_other_sizes), variables_of(match)
    function = dataclasses.replace(planned, copied=to_copy(match, planned, effects)).as_function()
    with graph.inserting_before(position_of(match)):
        call = graph.call_function(function, (variables,) if variables else (), dict(match.operands))
        results: dict[Node, Node] = {match.y: call}
        if match.h is not None:
            call.meta["example_value"] = example(match.y), example(match.h)
            results = {
                old: graph.call_function(operator.getitem, (call, i)) for i, old in enumerate((match.y, match.h))
            }
    effects.note_writes(call, [node for name, node in match.operands.items() if match.family.table[name].is_updated])

    if match.counting is not None:
        match.counting.replace_all_uses_with(match.counting.all_input_nodes[0])
        graph.erase_node(match.counting)
    if match.far_activation is not None:
        match.far_activation.replace_all_uses_with(match.far_activation.all_input_nodes[0])
        effects.note_replacement(match.far_activation, match.y)
        graph.erase_node(match.far_activation)
    for old, new in results.items():
        new.meta.update(old.meta)
        effects.note_replacement(old, new)
        for user in [user for user in old.users if user > new]:
            user.replace_input_with(old, new)
    for member in sorted(match.members, reverse=True):
        member.replace_all_uses_with(match.x)  # those that are left ask only for its sizes
        graph.erase_node(member)
