"""The function that torch finds under the name "normkit"."""

from collections.abc import Callable, Mapping, Sequence

from torch.fx import GraphModule

from normkit import fallback, internals
from normkit.compile.checkpoints import checkpoints_in, run_as_checkpoints
from normkit.compile.rewrite import fuse_norms
from normkit.errors import ArgumentError
from normkit.memory.recorder import recording

OPTIONS = ("inductor", "save_memory")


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
