"""Whether code that is being compiled may be run a second time by activation checkpointing."""

from normkit import internals
from normkit.internals import current_backward_pass, saved_tensor_hooks

is_in_play: bool  # around the compiled call


def __getattr__(name: str) -> bool:
    """As an attribute of a module, Dynamo guards it: the question is asked again at each call of a compiled graph.

    A non-reentrant checkpoint needs the same graph both times, and shows the first time by its saved-tensor hooks.
    """
    if name != "is_in_play":
        raise AttributeError(name)
    return current_backward_pass() != -1 or saved_tensor_hooks() is not None


is_inside_graph = internals.constant_when_compiled(internals.is_tracing_a_region)
