"""The functions and methods of Python that pass modules on, and those of torch that keep a tensor's shape."""

import builtins
import functools
import itertools
from typing import Any

from torch import nn

from normkit.analysis.source.interpreter import Arguments, Interpreter, joined, lookup, sliced
from normkit.analysis.source.values import (
    UNKNOWN,
    Bag,
    Bound,
    Data,
    Items,
    Known,
    Super,
    Value,
    chained,
    combinations,
    constant,
    items,
    known,
    leaves,
    members,
    one,
    things_in,
    union,
)

METADATA = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "stride", "dtype", "device", "is_cuda"}
METADATA |= {"is_contiguous", "is_floating_point", "requires_grad", "__len__"}
# What a module has from torch to reach its tensors or its calls.
REACHING_IN = {"named_parameters", "buffers", "named_buffers", "get_parameter", "get_buffer", "_parameters", "_buffers"}
REACHING_IN |= {"state_dict", "load_state_dict", "register_forward_hook", "register_forward_pre_hook"}
# They move values, and change none.
RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"}
RESHAPES |= {"permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T", "mT"}
# They read only the shape or the dtype of their second argument.
LIKE_ANOTHER = {"view_as", "reshape_as", "expand_as", "type_as"}
CONCATENATIONS = {"cat", "concat", "concatenate"}
LINEAR_MAPS = {"linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
# They keep the number of axes. So do the layers of torch's that are defined in these files.
SAME_RANK = {"relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish", "tanh", "sigmoid", "dropout"}
SAME_RANK |= {"pad", "interpolate", "max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d", "clone", "to", "float"}
SAME_RANK_FILES = {"activation", "dropout", "padding", "pooling", "upsampling", "normalization", "batchnorm", "conv"}

_INSPECTING = len, type, id, repr, print, callable, issubclass, hash, dir, vars
_MOST_ROUNDS = 2048  # of the loops that are open in one function


def is_plain_layer(module: nn.Module) -> bool:
    """Whether it is a linear layer or a convolution that runs only torch's code."""
    kinds = [kind for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d) if isinstance(module, kind)]
    names = "forward", "_conv_forward"
    return any(all(getattr(type(module), name, None) is getattr(kind, name, None) for name in names) for kind in kinds)


class Builtins(Interpreter):
    def call_builtin(self, function: Any, arguments: Arguments) -> Value | None:
        """None for a function that has no rule here."""
        args, first = arguments.args, arguments.first
        if function is functools.partial:
            return one(Bound(first, args[1:], arguments.keywords))
        if function is super:
            kinds = things_in(first if args else self.frame("__class__"), type)
            return union(one(Super(kind, args[1] if args[1:] else self.frame.instance)) for kind in kinds) or UNKNOWN
        if function is itertools.chain or function is nn.Sequential:
            parts = [self.sequence_of(arg) for arg in args] if function is itertools.chain else [Items(args)]
            values, has_more = chained(parts)
            return one(Bag(union(values))) if has_more or arguments.has_more else items(values)
        name = str(getattr(function, "__name__", ""))
        if vars(builtins).get(name, ...) is not function or not args:
            return None
        match name, args:
            case "list" | "tuple" | "iter", [_]:
                return one(self.sequence_of(first))
            case "next", _:
                return union([members(self.sequence_of(first)), *args[1:]])
            case "reversed", [_]:
                return sliced(self.sequence_of(first), None, None, -1)
            case "len", [_] if isinstance(sequence := self.sequence_of(_collections(first)), Items):
                return UNKNOWN if sequence.may_end_early else known(len(sequence.values))
            case "range", _:
                return self._range([constant(arg) for arg in args])
            case "min" | "max", [_, _] if ways := combinations(args):
                return union(known(function(way)) for way in ways)
            case "enumerate", [_, *more] if len(first) > 1:
                return union(
                    self.call_builtin(function, arguments._replace(args=(one(each), *more))) or UNKNOWN
                    for each in first
                )
            case "enumerate", _:
                start, sequence = constant(next(iter(arguments.values[1:]), known(0))), self.sequence_of(first)
                stop = start + len(sequence.values) if isinstance(sequence, Items) and type(start) is int else ...
                return self._zip([self.sequence_of(self._range([start, stop])), sequence])
            case "zip", _ if not arguments.has_more:
                return self._zip([*map(self.sequence_of, args)])
            case "str", [_]:
                return joined(args)
            case "isinstance", [_, classes]:
                return union(_is_instance(each, classes) for each in first)
        return UNKNOWN if function in _INSPECTING else None

    def call_method(self, thing: Any, name: str, arguments: Arguments) -> Value | None:
        """For a string, a dict, or the methods that torch gives a module. None if there is no rule."""
        if isinstance(thing, str) and name == "format" and not arguments.keywords:
            texts = [known(text) for text in thing.split("{}")]
            pairs = itertools.zip_longest(texts, arguments.args, fillvalue=known(""))
            return joined(itertools.chain(*pairs)) if len(texts) == len(arguments.args) + 1 else None
        if isinstance(thing, (dict, nn.ModuleDict)) and name in ("keys", "values", "items", "get"):
            table = dict(thing.items())
        elif isinstance(thing, nn.Module) and name.endswith(("children", "modules", "get_submodule")):
            table = dict(thing.named_children() if name.endswith("children") else thing.named_modules())
        else:
            return None
        if name.startswith("get"):
            return lookup(table, arguments.first) | (UNKNOWN if name == "get" else frozenset())
        if name == "items" or name.startswith("named"):
            return items(items(map(known, pair)) for pair in table.items())
        return items(map(known, table if name == "keys" else table.values()))

    def _range(self, bounds: list[Any]) -> Value:
        """Without an end, it counts as far as the module has children to index, so that `convs[i]` fits `norms[i]`."""
        start, stop, step = [*[0] * (len(bounds) == 1), *bounds, 1][:3]
        is_open = stop is ...
        if is_open:
            tables = [each._modules for m in things_in(self.frame.instance, nn.Module) for each in (m, *m.children())]
            stop = 1 + max(map(len, tables), default=0)
        if not all(type(bound) is int for bound in (start, stop, step)) or step == 0 or (is_open and step < 0):
            return UNKNOWN
        numbers = range(start, max(stop, start + 2) if is_open else stop, step)
        # A loop with more rounds than there are modules goes over something else, such as channels.
        modules = sum(1 for module in things_in(self.frame.instance, nn.Module) for _ in module.modules())
        if len(numbers) > 2 * modules + 16 or len(numbers) * self.frame.repeats > _MOST_ROUNDS:
            return UNKNOWN
        return items([*map(known, numbers), *[one(Data.LARGE)] * is_open], is_open)

    def _zip(self, sequences: list[Items | Bag]) -> Value:
        listed = [sequence for sequence in sequences if isinstance(sequence, Items)]
        if not listed:
            return one(Bag(items(map(members, sequences))))
        length = min(len(sequence.values) for sequence in listed)
        columns = [each.values if isinstance(each, Items) else (each.member,) * length for each in sequences]
        may_end_early = len(listed) < len(sequences) or any(sequence.may_end_early for sequence in listed)
        return items(map(items, zip(*columns, strict=False)), may_end_early)


def _collections(value: Value) -> Value:
    """A tensor's length is no use of its values."""
    return value if all(isinstance(each, (Items, Known)) for each in value) else UNKNOWN


def _is_instance(each: Any, kinds: Value) -> Value:
    classes = [kind.thing if isinstance(kind, Known) else None for kind in leaves(kinds)]
    is_certain = isinstance(each, Known) and len(kinds) == 1 and all(isinstance(kind, type) for kind in classes)
    return known(isinstance(each.thing, tuple(classes))) if is_certain else UNKNOWN  # type: ignore[arg-type]
