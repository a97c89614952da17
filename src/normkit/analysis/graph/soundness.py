"""Whether one call can take the place of a match's nodes, with nothing else in the program able to tell."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.fx import Node

from normkit.analysis.graph.call import Call, call_for, examples_of, variables_of
from normkit.analysis.graph.effects import Effects, is_barrier, is_opaque
from normkit.analysis.graph.layouts import has_kernels_layout
from normkit.analysis.graph.match import Match
from normkit.analysis.graph.nodes import (
    CASTS,
    PERMUTATIONS,
    RESHAPES,
    asks_for_sizes,
    example,
    has_shape_of,
    is_in_place,
    is_tensor,
    name_of,
)
from normkit.backends.backend import forced
from normkit.backends.cpu import CPU
from normkit.backends.tensors import limit_of_kernels
from normkit.errors import ArgumentError
from normkit.internals import storage_key
from normkit.ops import saving
from normkit.ops.modulation import fitted
from normkit.ops.select import forcing, select
from normkit.spec import checks
from normkit.spec.layout import is_dense
from normkit.spec.operands import Extent

_KEEP_THEIR_INPUT = {"linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
_MAY_RETURN_THEIR_INPUT = {*CASTS, "contiguous", "flatten", "cpu", "cuda", "requires_grad", "resolve_conj", "dropout"}
# For their own derivative, if their input needs one.
_SAVE_THEIR_INPUT = {"pow", "square", "var", "var_mean", "norm", "normalize", "silu", "gelu", "hardswish"}


def is_sound(match: Match, effects: Effects) -> bool:
    if not (_is_self_contained(match) and _is_well_known(match, effects) and _keeps_visible_rounding(match)):
        return False
    call = call_for(match)
    return (
        _suits_the_kernels(match, call)
        and _can_be_gathered(match, effects)
        and _hides_its_writes(match, effects)
        and _sum_is_as_before(match)
        and _backward_finds_its_tensors(match, call, effects)
        and _keeps_no_more(match, call)
    )


def _outside_users(match: Match, node: Node) -> list[Node]:
    """Those that ask for its sizes do not count if x can answer."""
    users = [user for user in node.users if user not in match.members]
    return [user for user in users if not (asks_for_sizes(user) and user > match.x and has_shape_of(node, match.x))]


def position_of(match: Match) -> Node:
    """The node before which the call goes: as late as possible, but before anything uses its results."""
    return min(
        [max(match.members), *[user for node in (match.y, match.h) if node for user in _outside_users(match, node)]]
    )


def _is_self_contained(match: Match) -> bool:
    inner = match.members - {match.y, match.h}
    is_closed = match.members.isdisjoint(match.operands.values())
    return is_closed and all(map(is_tensor, (match.y, match.x))) and not any(_outside_users(match, n) for n in inner)


def _is_well_known(match: Match, effects: Effects) -> bool:
    tensors = [*match.operands.values(), match.y]
    is_known = all(map(is_tensor, tensors)) and all(map(effects.has_true_example, [*tensors, *match.members]))
    return is_known and has_shape_of(match.y, match.x) and is_dense(example(match.y))


def _keeps_visible_rounding(match: Match) -> bool:
    """The call computes in float32 and rounds once. It may drop a rounding only if the result has no more digits."""
    return {*match.unrounded, match.unrounded_input_of_act} <= {torch.float32, example(match.y).dtype}


def is_on_kernels(match: Match) -> bool:
    """Off the CPU, that depends on the tuning result for this very kind and size."""
    options, operands = call_for(match).arranged(examples_of(match))
    # The graph outlives a block of `normkit.backend`, and each call selects again.
    with forcing("triton" if forced.name == "triton" else "auto"):
        return select(match.family, options, operands).backend.implementation == "kernel"


def _suits_the_kernels(match: Match, call: Call) -> bool:
    """Whether they could serve it. A match that is not faster may still grow into one that is."""
    options, operands = call.arranged(examples_of(match))
    try:
        checks.call(match.family, options, operands)
    except ArgumentError:
        return False
    if limit_of_kernels(match.family, options, operands) is not None:
        return False
    fused = fitted(match.family, options, operands)
    # A modulation that the kernels must expand over rows could take as much memory as x.
    return fused is not None and (fused[1] is operands or not match.family.by_rows)


def _between(first: Node, last: Node) -> Iterator[Node]:
    while first is not last:
        yield first
        first = first.next


def _can_be_gathered(match: Match, effects: Effects) -> bool:
    """Whether every member would compute the same at the call's position."""
    position, members = position_of(match), match.members
    if any(node >= position for node in (*match.operands.values(), *variables_of(match).values())):
        return False
    last = max([*members, match.far_activation or match.y])
    others = [node for node in _between(min(members), last) if node not in members]
    if any(map(is_barrier, others)):
        return False
    for member in members:
        start, end = sorted((member, position))
        for source in member.all_input_nodes:
            if any(start <= writer < end and writer not in members for writer in effects.writers(source)):
                return False
    updated = [node for name, node in match.operands.items() if match.family.table[name].is_updated]
    return not any(user in others for node in updated for alias in effects.aliases(node) for user in alias.users)


def _hides_its_writes(match: Match, effects: Effects) -> bool:
    """The call changes nothing in place, so nothing may look at what a member would have overwritten."""
    for writer in filter(is_in_place, match.members):
        for alias in effects.aliases(writer):
            if alias.op in ("placeholder", "get_attr") or (alias < writer and any(u > writer for u in alias.users)):
                return False
    return True


def _under_other_names(node: Node) -> Iterator[Node]:
    """Itself, and the steps that may return that very tensor."""
    yield node
    for user in node.users:
        if name_of(user) in _MAY_RETURN_THEIR_INPUT and user.args[:1] == (node,):
            is_alike = is_tensor(user) and example(user).dtype == example(node).dtype
            yield from _under_other_names(user) if is_alike else ()


def _sum_is_as_before(match: Match) -> bool:
    if match.h is None:
        return True
    h, y = example(match.h), example(match.y)
    if h.requires_grad != y.requires_grad or not has_kernels_layout(match, h):
        return False
    # The norm's share of h's gradient no longer passes through h. A hook on h, or a derivative by h, would miss it.
    is_watched = any(
        user.op == "output" or is_opaque(user) or is_barrier(user) or name_of(user) in ("register_hook", "retain_grad")
        for same in _under_other_names(match.h)
        for user in _outside_users(match, same)
    )
    return not (h.requires_grad and is_watched and name_of(match.h) == "add")


def _kept(match: Match, options: object) -> dict[str, Node]:
    """What the call would keep for backward."""
    if not example(match.y).requires_grad:
        return {}
    present = (*match.operands, *(["weight"] if match.factor != 1 else []))
    needs_grad = tuple(name for name, node in match.operands.items() if example(node).requires_grad)
    nodes = {**match.operands, "y": match.far_activation or match.y, "h": match.h}
    kept = saving.decide(match.family, CPU, options, present, needs_grad).kept
    return {name: node for name in kept if (node := nodes.get(name)) is not None}


def _backward_finds_its_tensors(match: Match, call: Call, effects: Effects) -> bool:
    """The call may keep a tensor that the original did not, and that the program goes on to overwrite."""
    position, own = position_of(match), match.members | {match.far_activation}
    kept = _kept(match, call.options).values()
    return not any(writer >= position and writer not in own for node in kept for writer in effects.writers(node))


def _was_saved(node: Node) -> bool:
    """Whether the original surely saves this tensor for backward too, so that nobody can overwrite it."""
    saves_its_result = name_of(node) == "relu" or (name_of(node) == "leaky_relu" and is_in_place(node))
    return (
        saves_its_result or _is_kept_anyway(node) or any(_saves(user, node) for user in node.users if is_tensor(user))
    )


def _saves(user: Node, node: Node) -> bool:
    name, value = name_of(user), example(node)
    if name in ("mul", "div"):
        others = [other for other in user.args if other is not node] or [node]
        return is_tensor(others[0]) and example(others[0]).requires_grad
    if name in PERMUTATIONS | RESHAPES:
        return storage_key(example(user)) == storage_key(value) and _was_saved(user)
    if example(user).dtype != value.dtype:  # autocast has made a copy
        return False
    if name in ("batch_norm", "layer_norm") or (name in ("group_norm", "instance_norm") and value.is_contiguous()):
        return example(user).requires_grad
    return value.requires_grad and (name in _SAVE_THEIR_INPUT or (name == "rms_norm" and value.itemsize > 2))


def to_copy(match: Match, call: Call, effects: Effects) -> tuple[str, ...]:
    """What the call keeps for backward and the original did not, if code outside the graph can overwrite it."""

    def is_exposed(node: Node) -> bool:
        aliases = effects.aliases(node)
        return any(alias.op == "placeholder" or any(user.op == "output" for user in alias.users) for alias in aliases)

    kept = _kept(match, call.options).items()
    is_data = {name: match.family.table[name].extent in (Extent.INPUT, Extent.BROADCAST) for name, _ in kept}
    return tuple(
        name
        for name, node in kept
        if is_data[name] and not isinstance(example(node), nn.Parameter) and is_exposed(node) and not _was_saved(node)
    )


def _is_kept_anyway(node: Node) -> bool:
    return any(
        name_of(user) in _KEEP_THEIR_INPUT
        and len(user.args) > 1
        and user.args[0] is node
        and example(user.args[1]).requires_grad
        and example(user).dtype == example(node).dtype  # under autocast it keeps a copy
        for user in node.users
    )


def _keeps_no_more(match: Match, call: Call) -> bool:
    """A fused activation is differentiated from x and the skip, where torch's keeps one tensor or none."""
    if getattr(match.options, "gate_first", False) and example(match.y).requires_grad:
        # To train the weight alone, the original keeps one tensor, and the call would keep x and the gate.
        return any(example(match.operands[name]).requires_grad for name in ("x", "gate"))
    if "skip" not in match.operands or match.options.act == "identity" or name_of(match.y) == "getitem":
        return True
    without = _kept(match, call.options._replace(act="identity"))
    added = [node for name, node in _kept(match, call.options).items() if name not in without and name != "y"]
    # These are differentiated from their result, which the next layer keeps as well.
    is_free = match.options.act == "relu" or any(name_of(n) == "leaky_relu" and is_in_place(n) for n in match.members)
    return sum(not _is_kept_anyway(node) for node in added) <= (0 if is_free else 1)
