"""Python's statements and expressions on sets of possibilities. A branch that cannot be decided goes both ways."""

import ast
import dataclasses
import fnmatch
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.util import resolve_name
from typing import Any, NamedTuple

from torch import nn

from normkit.analysis.source.sources import Definition
from normkit.analysis.source.values import (
    CONSTANTS,
    CONTAINERS,
    UNKNOWN,
    Bag,
    Bound,
    Closure,
    Data,
    Items,
    Known,
    Output,
    Pattern,
    Value,
    as_sequence,
    chained,
    combinations,
    constant,
    is_exact,
    items,
    known,
    leaves,
    members,
    one,
    outputs_in,
    shape_of,
    truths,
    union,
)

Variables = dict[str, Value]

_MOST_COUNTED, _ROUNDS_IN_DETAIL = 16, 2

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Mod: operator.mod,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Arguments(NamedTuple):
    args: tuple[Value, ...] = ()
    keywords: tuple[tuple[str, Value], ...] = ()
    has_more: bool = False  # of which nothing is known

    @property
    def values(self) -> tuple[Value, ...]:
        return *self.args, *[value for _, value in self.keywords]

    @property
    def first(self) -> Value:
        return next(iter(self.values), UNKNOWN)


@dataclasses.dataclass(eq=False)
class Frame:
    """One call of a function."""

    name: str
    outer: "Frame | Callable[[str], Value]"  # where other names are found
    variables: Variables = dataclasses.field(default_factory=dict)
    instance: Value = UNKNOWN  # its first argument
    line: int = 0
    is_live: bool = True  # False after a return, a raise, a break or a continue
    result: Value = frozenset()
    shared: set[str] = dataclasses.field(default_factory=set)  # the names that are global or nonlocal
    jumps: dict[type, list[Variables]] = dataclasses.field(default_factory=dict)  # out of the innermost loop's body
    repeats: int = 1  # how often the open loops run the current statement

    def __call__(self, name: str) -> Value:
        return self.variables[name] if name in self.variables else self.outer(name)

    def state(self) -> list[Variables]:
        return [dict(self.variables)] if self.is_live else []

    def resume(self, states: list[Variables]) -> None:
        """Go on from any of these states."""
        self.is_live = bool(states)
        if len(states) == 1:
            self.variables = dict(states[0])
        elif states:
            names = {name for state in states for name in state}
            self.variables = {name: union(state[name] for state in states if name in state) for name in names}


class Interpreter:
    """A subclass says what calls and attributes do."""

    frame: Frame

    def call(self, function: Value, arguments: Arguments, site: ast.AST | None = None) -> Value:
        raise NotImplementedError

    def attribute(self, owner: Value, name: str) -> Value:
        raise NotImplementedError

    def store_attribute(self, owner: Value, name: str, value: Value) -> None:
        raise NotImplementedError

    def store_item(self, owner: Value, keys: Value, value: Value) -> None:
        raise NotImplementedError

    def rearrange(self, owner: Value) -> None:
        """It gains or loses members."""
        raise NotImplementedError

    def use(self, *values: Value) -> Value:
        """They go into code that is not followed. Gives what may come out."""
        raise NotImplementedError

    def run(self, definition: Definition, frame: Frame, arguments: Arguments) -> Value:
        caller, self.frame = self.frame, frame
        frame.line, frame.instance = definition.lineno, arguments.first
        self._bind(definition.args, arguments)
        if isinstance(definition, ast.Lambda):
            frame.result = self.value_of(definition.body)
        else:
            self._block(definition.body)
            frame.result |= known(None) if frame.is_live else frozenset()
        self.frame = caller
        return frame.result

    def _bind(self, parameters: ast.arguments, arguments: Arguments) -> None:
        positional, keywords = [*parameters.posonlyargs, *parameters.args], dict(arguments.keywords)
        for index, (name, default) in enumerate(_defaults(parameters)):
            is_default = isinstance(default, ast.Constant) and not arguments.has_more
            value = keywords.pop(name, self.value_of(default) if is_default else UNKNOWN)
            is_given = index < min(len(positional), len(arguments.args))
            self.frame.variables[name] = arguments.args[index] if is_given else value
        rest = arguments.args[len(positional) :]
        if parameters.vararg is not None:
            unknown_rest = one(Bag(union([*rest, UNKNOWN])))
            self.frame.variables[parameters.vararg.arg] = unknown_rest if arguments.has_more else items(rest)
        if parameters.kwarg is not None:
            self.frame.variables[parameters.kwarg.arg] = self.use(*keywords.values())

    # Statements

    def _block(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            if self.frame.is_live:
                self.frame.line = statement.lineno
                self._execute(statement)

    def _execute(self, statement: ast.stmt) -> None:
        frame = self.frame
        match statement:
            case ast.Assign(targets, source):
                value = self.value_of(source)
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target, _, ast.expr() as source):
                self._assign(target, self.value_of(source))
            case ast.AugAssign(target, sign, source):
                self._assign(target, self._operate(sign, self.value_of(target), self.value_of(source)))
            case ast.Expr(source):
                self.value_of(source)
            case ast.Return(source):
                frame.result |= self.value_of(source)
                frame.is_live = False
            case ast.Raise():
                frame.is_live = False
            case ast.Break() | ast.Continue():
                frame.jumps[type(statement)] += frame.state()
                frame.is_live = False
            case ast.If(test, body, orelse):
                self._either(body if way else orelse for way in self._ways(test))
            case ast.Match(subject, cases):
                captured = self.use(self.value_of(subject))
                names = [getattr(node, "name", None) for case in cases for node in ast.walk(case.pattern)]
                frame.variables |= dict.fromkeys(filter(None, names), captured)
                self._either([[], *[case.body for case in cases]])
            case ast.For(target, source, body, orelse):
                ends, start = [], frame.state()
                for each in self.value_of(source):
                    frame.resume(start)
                    self._loop(target, self.sequence_of(one(each)), lambda: self._block(body), orelse)
                    ends += frame.state()
                frame.resume(ends)
            case ast.While(test, body, orelse):
                self._loop(None, Bag(UNKNOWN), lambda: self._block(body), orelse, test)
            case ast.With(contexts, body):
                for context in contexts:
                    self._assign(context.optional_vars, self.use(self.value_of(context.context_expr)))
                if any("suppress(" in ast.unparse(context.context_expr) for context in contexts):
                    self._try(ast.Try(body, [ast.ExceptHandler(None, None, [])], [], []))
                else:
                    self._block(body)
            case ast.Try() | ast.TryStar():
                self._try(statement)
            case ast.FunctionDef(name):
                frame.variables[name] = self._closure(statement)
            case ast.Delete(targets):
                for target in targets:
                    self._assign(target, known(None))
            case ast.Global(names) | ast.Nonlocal(names):
                frame.shared.update(names)
            case ast.ImportFrom(source, aliases, level):
                home = _imported(resolve_name("." * level + (source or ""), constant(frame("__package__"))))
                frame.variables |= {alias.asname or alias.name: self.attribute(home, alias.name) for alias in aliases}
            case ast.Import(aliases):
                for alias in aliases:
                    name = alias.name if alias.asname else alias.name.partition(".")[0]
                    frame.variables[alias.asname or name] = _imported(name)

    def _ways(self, test: ast.expr) -> set[bool]:
        value = self.value_of(test)
        self.use(outputs_in(value))
        return truths(value)

    def _either(self, blocks: Iterable[list[ast.stmt]]) -> None:
        ends, start = [], self.frame.state()
        for block in blocks:
            self.frame.resume(start)
            self._block(block)
            ends += self.frame.state()
        self.frame.resume(ends)

    def _try(self, statement: ast.Try | ast.TryStar) -> None:
        failures = self.frame.state()
        for step in statement.body:
            self._block([step])
            failures += self.frame.state()
        self._block(statement.orelse)
        ends = self.frame.state()
        self.frame.resume(failures)
        self._either(handler.body for handler in statement.handlers)
        ends += self.frame.state()
        self.frame.resume(ends or failures)
        self._block(statement.finalbody)
        self.frame.is_live &= bool(ends)

    def _iterate(self, source: ast.expr) -> Items | Bag:
        return self.sequence_of(self.value_of(source))

    def sequence_of(self, value: Value) -> Items | Bag:
        self.use(outputs_in(value))
        return as_sequence(value)

    def _loop(
        self, target: Any, sequence: Items | Bag, body: Callable[[], None], orelse: Any = (), test: Any = None
    ) -> None:
        """Rounds that can be counted are read one by one, and the rest until they bring nothing new."""
        frame, jumps, repeats = self.frame, self.frame.jumps, self.frame.repeats
        ends: list[Variables] = []
        breaks: list[Variables] = []

        def read_round(value: Value) -> None:
            frame.jumps = {ast.Break: [], ast.Continue: []}
            if frame.is_live and (test is None or True in self._ways(test)):
                self._assign(target, value)
                body()
                breaks.extend(frame.jumps[ast.Break])
                frame.resume(frame.state() + frame.jumps[ast.Continue])

        counted = [*sequence.values] if isinstance(sequence, Items) else []
        is_endless = isinstance(sequence, Bag) or Data.LARGE in leaves(*counted[-1:])
        rest = sequence.member if isinstance(sequence, Bag) else counted.pop() if is_endless else None
        frame.repeats *= max(2, len(counted))
        for value in counted:
            ends += [] if is_exact(sequence) else frame.state()
            read_round(value)
        for _ in range(_MOST_COUNTED if test is not None else 0):
            if frame.is_live and self._ways(test) == {True}:
                read_round(UNKNOWN)
        if rest is not None:
            self._until_unchanged(functools.partial(read_round, rest))
        frame.jumps, frame.repeats = jumps, repeats
        frame.resume(ends + frame.state())
        self._block(orelse)
        frame.resume(frame.state() + breaks)

    def _until_unchanged(self, read_round: Callable[[], None]) -> None:
        for rounds in itertools.count(1):
            before = self.frame.state()
            read_round()
            self.frame.resume(before + self.frame.state())
            if self.frame.state() == before:
                return
            for name, value in self.frame.variables.items() if rounds >= _ROUNDS_IN_DETAIL else ():
                old = before[0].get(name, frozenset())  # what still changes is given up, so that the reading ends
                self.frame.variables[name] = value if value == old else old | self.use(value - old)
            if rounds >= _ROUNDS_IN_DETAIL and self.frame.state() == before:
                return

    def _assign(self, target: ast.expr | None, value: Value) -> None:
        match target:
            case ast.Name(name):
                self.frame.variables[name] = value
                if name in self.frame.shared:
                    self.use(value)
                    if isinstance(self.frame.outer, Frame):
                        self.frame.outer.variables[name] = self.frame.outer(name) | value
            case ast.Tuple(parts) | ast.List(parts):
                sequence = self.sequence_of(value)
                is_plain = not any(isinstance(part, ast.Starred) for part in parts)
                is_matched = is_plain and isinstance(sequence, Items) and len(sequence.values) == len(parts)
                for index, part in enumerate(parts):
                    self._assign(part, sequence.values[index] if is_matched else members(sequence))  # type: ignore[union-attr]
            case ast.Starred(inner):
                self._assign(inner, one(Bag(value)))
            case ast.Attribute(owner, name):
                self.store_attribute(self.value_of(owner), name, value)
            case ast.Subscript(owner, index):
                self.store_item(self.value_of(owner), self.value_of(index), value)
                self._change(owner, value)

    def _change(self, collection: ast.expr, added: Value) -> Value:
        """A collection that changes may have other names, so what it holds is no longer followed."""
        before = self.value_of(collection)
        self.rearrange(before)
        after = self.use(frozenset(each for each in before if not isinstance(each, Known)), added)
        if isinstance(collection, ast.Name) and not any(isinstance(each, Known) for each in before):
            self.frame.variables[collection.id] = after
        return after

    # Expressions

    def value_of(self, node: ast.expr | None) -> Value:
        match node:
            case None:
                return known(None)
            case ast.Name(name):
                return self.frame(name)
            case ast.Attribute(owner, name):
                return self.attribute(self.value_of(owner), name)
            case ast.Call(ast.Attribute(owner, "append" | "extend" | "insert" | "pop" | "remove" | "reverse")):
                return self._change(owner, union(self._arguments(node).values))
            case ast.Call(function):
                return self.call(self.value_of(function), self._arguments(node), node)
            case ast.Constant(thing):
                return known(thing) if type(thing) in CONSTANTS else UNKNOWN
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return self._operate(sign, self.value_of(left), self.value_of(right))
            case ast.UnaryOp(ast.Not(), operand):
                return union(known(not way) for way in self._ways(operand))
            case ast.UnaryOp(sign, operand):
                return self._operate(sign, self.value_of(operand))
            case ast.BoolOp(sign, operands):
                return self._first_that_is(isinstance(sign, ast.Or), operands)
            case ast.IfExp(test, body, orelse):
                return union(self.value_of(body if way else orelse) for way in self._ways(test))
            case ast.NamedExpr(target, source):
                self._assign(target, value := self.value_of(source))
                return value
            case ast.Subscript(owner, index):
                return self._subscript(self.value_of(owner), index)
            case ast.Tuple(parts) | ast.List(parts) if parts:  # an empty list is there to be filled
                values, has_more = self._spread(parts)
                return one(Bag(union(values))) if has_more else items(values)
            case ast.ListComp(element, loops) | ast.GeneratorExp(element, loops):
                return self._comprehension([element], loops)
            case ast.SetComp(element, loops):
                return self.use(self._comprehension([element], loops))
            case ast.DictComp(key, element, loops):
                return self.use(self._comprehension([key, element], loops))
            case ast.JoinedStr(parts):
                return joined([self.value_of(getattr(p, "value") if _is_plain_field(p) else p) for p in parts])  # noqa: B009
            case ast.Lambda():
                return self._closure(node)
        return self.use(*[self.value_of(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)])

    def _closure(self, definition: Definition) -> Value:
        """Its defaults are computed now, as in `lambda x, layer=layer: layer(x)`."""
        computed = [
            (name, node) for name, node in _defaults(definition.args) if not isinstance(node, ast.Constant | None)
        ]
        closure = one(Closure(definition, self.frame))
        return one(Bound(closure, (), tuple((n, self.value_of(node)) for n, node in computed))) if computed else closure

    def _spread(self, nodes: list[ast.expr]) -> tuple[list[Value], bool]:
        return chained(
            [self._iterate(n.value) if isinstance(n, ast.Starred) else Items((self.value_of(n),)) for n in nodes]
        )

    def _arguments(self, call: ast.Call) -> Arguments:
        args, has_more = self._spread(call.args)
        keywords = [(keyword.arg, self.value_of(keyword.value)) for keyword in call.keywords]
        named = tuple((name, value) for name, value in keywords if name is not None)
        return Arguments(tuple(args), named, has_more or len(named) < len(keywords))

    def _first_that_is(self, wanted: bool, operands: list[ast.expr]) -> Value:
        results = []
        for operand in operands[:-1]:
            value = self.value_of(operand)
            results += [frozenset(each for each in value if wanted in truths(one(each)))]
            if truths(value) == {wanted}:
                return union(results)
        last = self.value_of(operands[-1])
        # `unknown and False` is false, whatever the unknown is. But `unknown or default` need not be the default.
        is_decided = last == known(True) if wanted else truths(last) == {False}
        return last if is_decided and union(results) <= UNKNOWN else union([*results, last])

    def _operate(self, sign: ast.AST, *operands: Value) -> Value:
        constants = [constant(operand) for operand in operands]
        if type(sign) in _OPERATORS and (ways := combinations(operands)):
            try:
                return union(known(_OPERATORS[type(sign)](*way)) for way in ways)
            except (TypeError, ValueError, ArithmeticError):
                return UNKNOWN
        if isinstance(sign, (ast.Add, ast.Sub)) and operands[0] == one(Data.LARGE) and type(constants[-1]) is int:
            return operands[0]
        if isinstance(sign, (ast.Is, ast.IsNot)):
            is_something = all(isinstance(each, Output | Items) or _is_object(each) for each in operands[0])
            return known(isinstance(sign, ast.IsNot)) if is_something and constants[1] is None else UNKNOWN
        if isinstance(sign, (ast.In, ast.NotIn)):
            sequence = as_sequence(operands[1])
            options = [*map(constant, sequence.values)] if is_exact(sequence) else [...]
            is_certain = ... not in (constants[0], *options)
            return known((constants[0] in options) == isinstance(sign, ast.In)) if is_certain else UNKNOWN
        if isinstance(sign, ast.Add) and any(isinstance(each, str) for each in constants):
            return joined(operands)
        result = self.use(*operands)
        # Broadcasting loses no axis.
        is_spatial = not isinstance(sign, ast.MatMult) and one(Data.SPATIAL) in map(shape_of, operands)
        return one(Data.SPATIAL) if is_spatial else result

    def _subscript(self, owner: Value, index: ast.expr) -> Value:
        if isinstance(index, ast.Slice):
            bounds = [self.value_of(part) for part in (index.lower, index.upper, index.step)]
            ways = combinations(bounds) or [tuple(map(constant, bounds))]
            is_sequence = all(map(_is_collection, owner))
            return union(sliced(as_sequence(owner), *way) for way in ways) if is_sequence else self.use(owner)
        keys = self.value_of(index)
        self.use(keys)
        return union(_item(each, keys) if _is_collection(each) else self.use(one(each)) for each in owner)

    def _comprehension(self, elements: list[ast.expr], loops: list[ast.comprehension]) -> Value:
        results: list[Value] = []
        is_whole, before = True, self.frame.state()

        def run(loop: ast.comprehension, *inner: ast.comprehension) -> None:
            nonlocal is_whole
            sequence = self._iterate(loop.iter)
            is_whole &= is_exact(sequence)

            def body() -> None:
                nonlocal is_whole
                ways = [self._ways(test) for test in loop.ifs]
                if {False} not in ways:
                    is_whole &= {False, True} not in ways
                    run(*inner) if inner else results.extend(map(self.value_of, elements))

            self._loop(loop.target, sequence, body)

        run(*loops)
        own = {node.id for loop in loops for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
        self.frame.variables |= {name: state[name] for state in before for name in own & state.keys()}
        return items(results) if is_whole else one(Bag(union(results)))


def _imported(name: str) -> Value:
    """Reading a model imports nothing."""
    return known(sys.modules[name]) if name in sys.modules else UNKNOWN


def _defaults(parameters: ast.arguments) -> list[tuple[str, ast.expr | None]]:
    """Of each named parameter."""
    names = [each.arg for each in (*parameters.posonlyargs, *parameters.args, *parameters.kwonlyargs)]
    given = [*parameters.defaults, *parameters.kw_defaults]
    return list(zip(names, [None] * (len(names) - len(given)) + given, strict=True))


def joined(parts: Iterable[Value]) -> Value:
    """The string that they make, written one after the other."""
    texts = []
    for part in parts:
        only = next(iter(part)) if len(part) == 1 else None
        texts.append(
            only.glob if isinstance(only, Pattern) else str(constant(part, sys.maxsize if only is Data.LARGE else "*"))
        )
    text = "".join(texts)
    return one(Pattern(text)) if "*" in text else known(text)


def _is_plain_field(part: ast.expr) -> bool:
    return isinstance(part, ast.FormattedValue) and part.format_spec is None and part.conversion == -1


def _is_object(each: Any) -> bool:
    return isinstance(each, Known) and each.thing is not None


def _is_collection(each: Any) -> bool:
    return isinstance(each, (Items, Bag)) or (isinstance(each, Known) and isinstance(each.thing, (*CONTAINERS, dict)))


def sliced(sequence: Items | Bag, start: Any, stop: Any, step: Any) -> Value:
    bounds = start, stop, step
    if isinstance(sequence, Items):
        if not sequence.may_end_early and all(bound is None or type(bound) is int for bound in bounds) and step != 0:
            return items(sequence.values[start:stop:step])
        if step is None and (start is None or (type(start) is int and start >= 0)):
            return items(sequence.values[start:], may_end_early=True)
    return one(Bag(members(sequence)))


def _item(collection: Any, keys: Value) -> Value:
    if isinstance(collection, Known) and isinstance(collection.thing, (nn.ModuleDict, dict)):
        return lookup(dict(collection.thing.items()), keys)
    sequence = as_sequence(one(collection))
    index = sys.maxsize if keys == one(Data.LARGE) and isinstance(collection, Known) else constant(keys)
    if isinstance(sequence, Bag) or type(index) is not int or (index < 0 and sequence.may_end_early):
        return members(sequence)
    return sequence.values[index] if -len(sequence.values) <= index < len(sequence.values) else frozenset()


def lookup(table: Mapping[Any, Any], keys: Value) -> Value:
    return union(known(table[key]) for key in matching(table, keys))


def matching(names: Iterable[Any], keys: Value) -> list[Any]:
    """Those of the names that the key may be."""

    def may_be(name: Any, key: Any) -> bool:
        if isinstance(key, Pattern):
            return fnmatch.fnmatchcase(str(name), key.glob)
        return not isinstance(key, Known) or key.thing == name

    return [name for name in names if any(may_be(name, key) for key in keys)]
