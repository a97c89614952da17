"""Repeating a module's call without running its Python again.

Between two convolutions the caches are cold, and the twenty Python calls that lead to a kernel can take as long as the
kernel. Where a call came down to one launch on the module's own tensors, that launch is remembered together with the
guards that led to it. Compiled code checks those guards at each later call, and steps aside when one has changed.
"""

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from normkit import fallback, internals
from normkit.backends.backend import forced
from normkit.backends.cpu import CPU
from normkit.backends.triton import tuned
from normkit.ops.engine import Launch, listeners
from normkit.ops.library import ATTACH
from normkit.ops.replay import may_be_replayed
from normkit.spec.families import CHANNELWISE, RECORDED, ROWWISE

Take = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]

_NOTHING = object()  # in a guard: no argument, or any value
_is_channels_last = functools.partial(Tensor.is_contiguous, memory_format=torch.channels_last)

# Learning takes as long as several calls. Where guards keep failing, the wait for it doubles up to so many calls.
_LONGEST_WAIT = 32


class Guards:
    """What must stay the very same object: the items of some dicts, and the answers of some functions."""

    def __init__(self, operands: dict[str, Tensor]) -> None:
        self.operands = operands
        self.tables: dict[int, dict[Any, Any]] = {}
        self.questions: dict[tuple[int, ...], tuple[Any, ...]] = {}
        self.operand_questions: dict[tuple[Any, ...], Any] = {}

    def ask(self, function: Callable[..., object], *arguments: object) -> None:
        """`function(*arguments)` must keep giving what it gives now. It takes up to two arguments."""
        self.expect(function(*arguments), function, *arguments)

    def expect(self, answer: object, function: Callable[..., object], *arguments: object) -> None:
        question = function, *(*arguments, _NOTHING, _NOTHING)[:2]
        self.questions[tuple(map(id, question))] = *question, answer

    def ask_of_operand(self, function: Callable[..., object], name: str, *argument: object) -> None:
        question = function, name, argument[0] if argument else _NOTHING
        self.operand_questions[question] = function(self.operands[name], *argument)

    def repeat(self, action: Callable[[Tensor], None], tensor: Tensor) -> None:
        """What the call did before its launch. A later guard may still fail, so doing it twice must do no harm."""
        name = next(name for name, operand in self.operands.items() if operand is tensor)
        self.operand_questions[action, name, _NOTHING] = None

    def keep_attributes(self, owner: object, *names: str) -> None:
        for name in names:
            self.ask(getattr, owner, name)

    def keep_tables(self, tables: Iterable[dict[Any, Any]]) -> None:
        self.tables |= {id(table): table for table in tables}

    def keep_kinds(self) -> None:
        """The dtypes, and the input's layout. The kernels follow a change of those, but other code may not."""
        for name in self.operands:  # `.to` changes a parameter's dtype, and not its identity
            self.ask_of_operand(getattr, name, "dtype")
        self.ask_of_operand(Tensor.dim, "x")
        self.ask_of_operand(Tensor.is_contiguous, "x")
        if not self.operands["x"].is_contiguous():
            self.ask_of_operand(_is_channels_last, "x")

    def keep_shape(self) -> None:
        """The input's."""
        self.ask_of_operand(Tensor.dim, "x")
        for axis in range(self.operands["x"].dim()):
            self.ask_of_operand(Tensor.size, "x", axis)

    def keep_neighbour(self, module: nn.Module) -> None:
        """Another module, whose call the shortcut leaves out."""
        self.keep_attributes(module, "__class__")
        self.keep_attributes(type(module), "__call__", "forward")
        self.keep_tables([vars(module), *internals.hook_tables(module)])


class Shortcut:
    """`take(module, args, kwargs)` gives the module's result, or None with nothing changed.

    It keeps the two that it learnt last, as for training and evaluation, and changes over after a miss.
    """

    __slots__ = ("_misses", "_spare", "take")

    def __init__(self) -> None:
        self.take: Take | None = None  # read it once, since another thread may change it
        self._spare: Take | None = None
        self._misses = 0

    def __reduce__(self) -> Any:
        return Shortcut, ()

    def is_due(self) -> bool:
        """Counts a call that took the long way. The first is never due, since it may be the only one."""
        misses = self._misses = self._misses + 1
        is_due = misses > 1 and (misses & (misses - 1) == 0 or misses % _LONGEST_WAIT == 0)
        if misses % 2 == 0 and self._spare is not None and not is_due:
            self.take, self._spare = self._spare, self.take
        return is_due and internals.current_backward_pass() == -1

    def learn(
        self, module: nn.Module, x: Any, keywords: dict[str, Any], run: Callable[[], Any], explain: Callable[..., bool]
    ) -> Any:
        """Gives `run()`, which is the module's call on x and the keywords.

        `explain(guards)` adds those on which that call depended, beyond the module's attributes and torch's modes. It
        gives False if the call did anything that the launch does not repeat.
        """
        launches: list[Launch] = []
        listeners[id(launches)] = launches.append
        try:
            outputs = run()
        finally:
            del listeners[id(launches)]
        inputs = {"x": x} | {name: value for name, value in keywords.items() if isinstance(value, Tensor)}
        if len(launches) == 1 and _is_whole_call(launch := launches[0], module, inputs, outputs):
            guards = _guards_of(launch, module, inputs, keywords)
            if explain(guards):
                self.take, self._spare = _compiled(launch, module, inputs, keywords, guards), self.take
        return outputs


def _tables_of(module: nn.Module) -> list[Any]:
    return [module._parameters, module._buffers, *internals.hook_tables(module)]


def _is_whole_call(launch: Launch, module: nn.Module, inputs: dict[str, Tensor], outputs: Any) -> bool:
    """Whether the launch got the inputs and the module's own tensors as they are, and its results were returned."""
    if launch.family not in (ROWWISE, CHANNELWISE, RECORDED) or fallback.why_off("shortcuts"):
        return False
    tables, x = [vars(module), *_tables_of(module)], inputs["x"]
    if any(type(table) not in (dict, OrderedDict) for table in tables) or internals.count_function_modes():
        return False
    own = {id(value): value for table in tables for value in table.values() if isinstance(value, Tensor)}
    others = [tensor for name, tensor in launch.operands.items() if name not in inputs and tensor is not None]
    return (
        all(launch.operands.get(name) is tensor for name, tensor in inputs.items())
        and all(id(tensor) in own for tensor in others)
        and (outputs[0] if "residual" in inputs else outputs) is launch.results["y"]
        and all(tensor.grad_fn is None for tensor in own.values())  # or the shortcut would keep a graph alive
        and not any(_may_be_read_as_number(tensor, launch, module) for tensor in own.values())
        and (x.is_contiguous() or _is_channels_last(x))
    )


def _may_be_read_as_number(tensor: Tensor, launch: Launch, module: nn.Module) -> bool:
    """As a momentum or a limit may be, which a schedule then changes in place."""
    known = *launch.operands.values(), module._buffers.get("num_batches_tracked")
    return tensor.numel() == 1 and all(tensor is not other for other in known)


def _guards_of(launch: Launch, module: nn.Module, inputs: dict[str, Tensor], keywords: dict[str, Any]) -> Guards:
    """What any call depends on: torch's modes, the choice of backend, the module's tables and the kinds of operands."""
    x, guards = inputs["x"], Guards({name: tensor for name, tensor in launch.operands.items() if tensor is not None})
    for question in internals.circumstances():
        guards.ask(*question)
    if internals.is_any_autocast_enabled() and torch.amp.is_autocast_available(x.device.type):
        guards.ask(torch.is_autocast_enabled, x.device.type)
        guards.ask(torch.get_autocast_dtype, x.device.type)
    guards.keep_attributes(forced, "name")
    guards.ask(fallback.causes.get, launch.backend.name)
    guards.keep_attributes(type(module), "forward")
    guards.keep_tables(_tables_of(module))
    if isinstance(act := keywords.get("act"), nn.Module):
        guards.keep_neighbour(act)
    for name in inputs:
        guards.ask_of_operand(type, name)
    for name in guards.operands if torch.is_grad_enabled() else ():
        guards.ask_of_operand(getattr, name, "requires_grad")
        if launch.family is not ROWWISE and (name == "weight" or launch.family.table[name].kept == "held"):
            guards.ask_of_operand(hasattr, name, "grad_sample")  # see `privacy.py`
    if launch.family is CHANNELWISE:
        guards.ask_of_operand(Tensor.dim, "x")
        if guards.operands.keys() <= inputs.keys():  # so no weight shows the kernels a wrong number of channels
            guards.ask_of_operand(Tensor.size, "x", 1)
    if "running_mean" in guards.operands:  # a forward pass that backward repeats updates nothing
        guards.ask(internals.current_backward_pass)
    if launch.family is RECORDED:
        guards.keep_shape()
        guards.ask(torch.is_anomaly_enabled)
        if len({*map(id, guards.operands.values())}) < len(guards.operands):  # the rule reads what the launch updates
            guards.expect(False, may_be_replayed)
    if launch.backend is not CPU:
        _keep_choice(guards, x)
    return guards


def _keep_choice(guards: Guards, x: Tensor) -> None:
    """What decides the backend, and autocast's casts. The CPU's launcher declines by itself what is not for it."""
    guards.keep_kinds()
    guards.ask_of_operand(getattr, "x", "is_cpu")
    guards.ask_of_operand(Tensor.get_device, "x")
    if tuned.has_any_faster(x.device):
        guards.keep_shape()
    guards.ask(tuned.known.get, x.device)


def _items_of(table: dict[Any, Any]) -> tuple[Any, ...]:
    """Whatever holds a shortcut is left out, since it would then hold itself."""
    pairs = ((key, _NOTHING if isinstance(value, Shortcut) else value) for key, value in dict.items(table))
    return *chain.from_iterable(pairs), _NOTHING


def _compiled(launch: Launch, module: nn.Module, inputs: dict[str, Tensor], keywords: Any, guards: Guards) -> Any:
    returned = [row.name for row in launch.family.results_for(inputs) if row.has_gradient]
    return _built(
        nothing=_NOTHING,
        module_type=type(module),
        tables=tuple(guards.tables.values()),
        items=tuple(chain.from_iterable(map(_items_of, (vars(module), *guards.tables.values())))),
        questions=tuple(chain.from_iterable(guards.questions.values())),
        keywords=tuple(chain.from_iterable((keywords | dict.fromkeys(inputs.keys() - {"x"}, _NOTHING)).items())),
        operand_questions=tuple(part for item, answer in guards.operand_questions.items() for part in (*item, answer)),
        launcher=launch.launcher,
        options=launch.options,
        operands={**launch.operands, **dict.fromkeys(inputs)},
        needs_grad=launch.needs_grad,
        saving=launch.saving,
        finish=ATTACH[launch.family] if launch.needs_grad else operator.itemgetter(*returned),
    )


def _built(**fields: object) -> Any:
    """None if it cannot be built."""
    try:
        from normkit.backends.cpu.call.builtin import make_shortcut

        return make_shortcut(**fields)
    except Exception as error:  # as in `KernelBackend.building`
        fallback.turn_off("shortcuts", error)
        return None
