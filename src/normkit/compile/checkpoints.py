"""Regions under activation checkpointing, which Dynamo records as graphs of their own."""

import functools
from typing import Any

from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from normkit import internals
from normkit.analysis.graph.buffers import is_buffer


def checkpoints_in(module: GraphModule) -> dict[Node, GraphModule]:
    """Each call with its region, at any depth."""
    found: dict[Node, GraphModule] = {}
    for node in module.graph.nodes:
        if internals.is_checkpoint(node):
            region: Any = module.get_submodule(node.args[0].target)
            found |= {node: region, **checkpoints_in(region)}
    return found


def run_as_checkpoints(module: GraphModule) -> None:
    """Dynamo's operator is meant for a compiler. Run as it is, it would draw new random numbers when it repeats."""
    for node, region in checkpoints_in(module).items():
        buffers = [index for index, argument in enumerate(node.args[1:]) if is_buffer(argument)]
        node.target = _checkpoint_with(internals.checkpoint_contexts(region), buffers)
        node.graph.owning_module.recompile()  # type: ignore[union-attr]


def _checkpoint_with(contexts: Any, buffers: list[int]) -> Any:
    """A checkpoint saves its arguments, and raises if one then changes, as running statistics do."""
    run = checkpoint if contexts is None else functools.partial(checkpoint, context_fn=contexts)

    def checkpointed(region: GraphModule, *args: Any, **settings: Any) -> Any:
        unsaved = {index: args[index] for index in buffers}

        def with_buffers(*saved: Any) -> Any:
            return region(*[unsaved.get(index, argument) for index, argument in enumerate(saved)])

        saved = [None if index in unsaved else argument for index, argument in enumerate(args)]
        return run(with_buffers, *saved, **{**settings, "use_reentrant": False})

    return checkpointed
