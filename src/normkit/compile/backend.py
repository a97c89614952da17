"""The function that torch finds under the name "normkit"."""

import logging
from collections.abc import Callable, Mapping, Sequence

from torch.fx import GraphModule

from normkit import fallback, internals
from normkit.analysis.graph import fusing
from normkit.analysis.graph.match import Match
from normkit.analysis.graph.nodes import example
from normkit.analysis.graph.soundness import is_on_kernels
from normkit.analysis.patterns import local_response
from normkit.compile import metatensor
from normkit.compile.checkpoints import checkpoints_in, run_as_checkpoints
from normkit.errors import ArgumentError
from normkit.memory.recorder import recording

OPTIONS = ("inductor", "save_memory")

_log = logging.getLogger("normkit.compile")
metatensor.make_traceable()  # torch imports this module before it traces


def fuse_norms(module: GraphModule) -> list[Match]:
    """Rewrites the graph in place, and gives what was replaced."""
    for node in module.graph.nodes:
        local_response.retarget(node)
    matches = fusing.fuse_norms(module.graph, pays=is_on_kernels)
    module.graph.lint()
    module.recompile()
    for match in matches:
        shape, neighbours = tuple(example(match.x).shape), ", ".join(match.fused) or "alone"
        _log.info("%s norm of %s %s: %s", match.method, match.x, shape, neighbours)
    return matches


def backend(
    module: GraphModule,
    example_inputs: Sequence[object],
    *,
    options: Mapping[str, bool] | None = None,
    mode: str | None = None,
) -> Callable[..., object]:
    """Fuse the norms in one of Dynamo's graphs with their neighbours.

    Args:
        module: The graph, which is changed in place.
        example_inputs: What it was traced with.
        options: With `{"inductor": True}`, Inductor compiles the rest. Otherwise that runs on torch's operators,
            and with `{"save_memory": True}` it rebuilds what `normkit.save_memory` does.
        mode: One of Inductor's.

    Example:
        >>> model = torch.compile(torch.nn.LayerNorm(8), backend="normkit")
    """
    metatensor.make_traceable()  # for the graphs to come, if MONAI was imported later
    options = options or {}
    if unknown := set(options) - set(OPTIONS):
        raise ArgumentError(f"the normkit backend has no option {min(unknown)!r}; it has {', '.join(OPTIONS)}")
    if mode is not None and not options.get("inductor"):
        raise ArgumentError(f"mode={mode!r} is Inductor's, and the normkit backend runs without it by default")
    if options.get("inductor") and options.get("save_memory"):
        raise ArgumentError("Inductor decides for itself what backward keeps; choose either inductor or save_memory")
    for graph in () if fallback.why_off("compile") else (module, *checkpoints_in(module).values()):
        fuse_norms(graph)
    if options.get("inductor"):
        return internals.compile_with_inductor(module, example_inputs, mode)
    run_as_checkpoints(module)
    return recording()(module.forward) if options.get("save_memory") else module.forward
