"""Finding each norm, growing it over its neighbours, and replacing them all with one call."""

import logging
import operator
from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, GraphModule, Node

from normkit import internals
from normkit.compile import patterns
from normkit.compile.call import call_for
from normkit.compile.cleanup import remove_clutter
from normkit.compile.effects import Effects
from normkit.compile.match import Match
from normkit.compile.nodes import example
from normkit.compile.patterns import casts, local_response
from normkit.compile.soundness import is_on_kernels, is_sound, position_of

_log = logging.getLogger("normkit.compile")


def fuse_norms(module: GraphModule) -> list[Match]:
    """Rewrites the graph in place, and gives what was replaced, in the graph's order."""
    graph, matches = module.graph, []
    effects = Effects(graph)  # first, since the clutter shows which tensors are the same
    remove_clutter(graph)
    # From the end, so that of two norms beside one sum the later takes it, and neither has to move.
    for node in reversed(list(graph.nodes)):
        if internals.is_erased(node):
            continue
        local_response.retarget(node)
        match = _first_sound((match for pattern in patterns.NORMS for match in pattern(node)), effects)
        stages = [] if match is None else _growth(match, effects)
        if largest := next(filter(is_on_kernels, reversed(stages)), None):
            matches.append(largest)
            _replace(graph, largest, effects)
    graph.lint()
    module.recompile()
    for match in reversed(matches):
        method = getattr(match.options, "divisor", "")
        shape = tuple(example(match.x).shape)
        _log.info("%s norm of %s %s: %s", method or "channelwise", match.x, shape, ", ".join(match.fused) or "alone")
    return matches[::-1]


def _first_sound(proposals: Iterable[Match], effects: Effects) -> Match | None:
    return next((match for match in proposals if is_sound(match, effects)), None)


def _with_cast(match: Match) -> Iterable[Match]:
    return casts.after(match) if match.far_activation is None else ()


def _growth(match: Match, effects: Effects) -> list[Match]:
    """The match, and each larger one that it grows into."""
    stages = [match]

    def by_one_step(side: Iterable[Any]) -> Match | None:
        proposals = (proposal for pattern in side for proposal in pattern(stages[-1]))
        # A step that widens the result may be sound only together with the cast that narrows it again.
        return _first_sound((each for one in proposals for each in (one, *_with_cast(one))), effects)

    while stages[-1].far_activation is None and (larger := by_one_step(patterns.AFTER)):
        stages.append(larger)
    while larger := by_one_step(patterns.BEFORE):
        stages.append(larger)
    return stages


def _replace(graph: Graph, match: Match, effects: Effects) -> None:
    function = call_for(match).as_function()
    keywords: Any = {**match.operands, **({} if match.momentum is None else {"momentum": match.momentum})}
    with graph.inserting_before(position_of(match)):
        call = graph.call_function(function, (), keywords)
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
