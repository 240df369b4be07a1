"""Translates Python's statements."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

from gpudsl.graph import scalar_ir as s
from gpudsl.kernels import advice, arrays
from gpudsl.kernels.annotations import ANY, Declared, annotation, evaluated
from gpudsl.kernels.arithmetic import negated
from gpudsl.kernels.conforming import conformed, declared_type, family
from gpudsl.kernels.expressions import Expressions, Outside
from gpudsl.kernels.flow import Target, Unreachable
from gpudsl.kernels.ranges import Counter
from gpudsl.kernels.values import (
    NOTHING,
    Array,
    Conflict,
    Number,
    Scalar,
    Static,
    Type,
    Value,
    described,
    joined,
    leaves,
    scalars,
    type_of,
)
from gpudsl.kernels.writer import Attempt, Draft

_MOST_TRIPS = 4096  # Of loops over tuples in one function, since they are written out.
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Return(NamedTuple):
    """A `return`, which is written into `code` once the type of the result is known."""

    value: Value
    code: Draft
    node: ast.expr | ast.stmt | None


class Statements(Expressions):
    """One function, for one choice of argument types."""

    def __init__(
        self, attempt: Attempt, outside: Outside, function: FunctionType, key: Hashable
    ) -> None:
        super().__init__(attempt, outside, function, key)
        self.result: Declared = self.read(annotation, "return")
        self._declared: dict[str, Declared] = {}
        self._returns: list[_Return] = []
        self._loops: list[tuple[Target, Target]] = []  # For `break`, and for `continue`.
        self._trips = 0

    def write(self, parameters: dict[str, Value]) -> Type | None:
        """Writes all but the returns. Gives the type of the result, unless none is reached."""
        assert self.source is not None
        tree = self.source.tree
        if self.function.__code__.co_flags & _SUSPENDS:
            raise self.refusal("a generator or a coroutine cannot be a kernel", "use `return`")
        self.names = dict(parameters)
        self._declared = {name: self.read(annotation, name) for name in parameters}

        def body() -> None:
            if isinstance(tree, ast.Lambda):
                self._return(tree.body)
            self._run(tree.body)
            with self.blaming(tree.body[-1]):
                self._give(NOTHING)

        self.path(body, self.code)
        kind = declared_type(self, self.result)
        for value, _, node in self._returns:
            kind = type_of(value) if kind is None else joined(kind, type_of(value))
            if isinstance(kind, Conflict):
                with self.blaming(node):
                    raise self.refusal(f"the result is {kind.what}", kind.advice)
        return kind

    def finish(self, kind: Type) -> None:
        """Writes the returns, for a result of this type."""
        dtypes = [each.dtype for each in leaves(kind) if isinstance(each, Number)]
        for value, code, node in self._returns:
            with self.writing(code), self.blaming(node):
                code.append(s.Return(tuple(map(self.operand, scalars(value), dtypes))))

    def bind(self, name: str, value: Value) -> None:
        """An annotated name keeps its width, for as long as it is given the same family."""
        kind = declared_type(self, self._declared.get(name, ANY))
        match kind, value:
            case Number(dtype), Scalar() as x if family(dtype) == family(x.dtype):
                value = Scalar(Number(dtype), self.operand(x, dtype))
        self.names[name] = value

    def _run(self, body: Sequence[ast.stmt]) -> None:
        for each in body:
            with self.blaming(each):
                self._statement(each)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign(targets, value):
                found = self.value(value)
                for target in targets:
                    self._assign(target, found)
            case ast.AnnAssign(ast.Name(name), hint, given):
                declared = self._declared[name] = self.read(evaluated, ast.unparse(hint))
                if given is not None:
                    self.names[name] = conformed(self, self.value(given), declared, f"`{name}`")
            case ast.AnnAssign(target, _, given):
                if given is not None:
                    self._assign(target, self.value(given))
            case ast.AugAssign(ast.Subscript() as target, op, value):
                array, position = self._element(target)
                old = arrays.element(self, array, position)
                arrays.store(self, array, position, self.operate(op, old, self.value(value)))
            case ast.AugAssign(target, op, value):
                self._assign(target, self.operate(op, self.value(target), self.value(value)))
            case ast.If(test, then, otherwise):
                arms = (functools.partial(self._run, each) for each in (then, otherwise))
                self.branch(self.condition(test), *arms)
            case ast.While():
                self._with_else(node, functools.partial(self._while, node))
            case ast.For():
                self._with_else(node, functools.partial(self._for, node))
            case ast.Break() | ast.Continue():
                self.leave(self._loops[-1][isinstance(node, ast.Continue)])
            case ast.Return(None):
                self._give(NOTHING)
            case ast.Return(ast.expr() as value):
                self._return(value)
            case ast.Assert(test, message):
                text = ast.unparse(test) if message is None else self._text(message)
                fail = functools.partial(self._fail, f"assertion failed: {text}")
                self.branch(negated(self, self.condition(test)), fail, lambda: None)
            case _:
                raise self.refusal(*advice.for_syntax(node))

    def _text(self, node: ast.expr) -> str:
        value = self.value(node)
        if isinstance(value, Static) and isinstance(value.value, str):
            return value.value
        with self.blaming(node):
            what = "the message of an assert must be a constant string"
            raise self.refusal(what, "show values with `gd.debug_print(...)`")

    def _fail(self, message: str) -> NoReturn:
        self.code.append(s.Fail(self.reason(message)))
        raise Unreachable

    def _assign(self, target: ast.expr, value: Value) -> None:
        with self.blaming(target):
            match target:
                case ast.Name(name):
                    self.bind(name, value)
                case ast.Tuple(targets) | ast.List(targets):
                    items = arrays.items(self, value)
                    if any(isinstance(each, ast.Starred) for each in targets):
                        raise self.refusal(
                            "`*` cannot gather items here", "slice the tuple: `t[1:]`"
                        )
                    if len(items) != len(targets):
                        what = f"{len(items)} items are unpacked into {len(targets)} targets"
                        raise self.refusal(what, "give each item one target")
                    for pair in zip(targets, items, strict=True):
                        self._assign(*pair)
                case ast.Subscript():
                    arrays.store(self, *self._element(target), value)
                case _:
                    raise self.refusal(*advice.for_syntax(target))

    def _element(self, target: ast.Subscript) -> tuple[Array, s.Operand]:
        array = self.value(target.value)
        if not isinstance(array, Array):
            raise self.refusal(
                "only a list that the kernel has made can be written to",
                "return the value, or update a tensor outside the kernel with `x.at[i].set(v)`",
            )
        return array, arrays.place(self, array, self.value(target.slice))

    def _return(self, node: ast.expr) -> NoReturn:
        """Each arm that may end in a call gets its own return, so that the call is a tail call."""
        has_call = any(isinstance(each, ast.Call) for each in ast.walk(node))
        with self.blaming(node):
            if has_call and isinstance(node, ast.IfExp):
                arms: list[Any] = [
                    functools.partial(self._return, x) for x in (node.body, node.orelse)
                ]
                self.branch(self.condition(node.test), *arms)
            elif has_call and isinstance(node, ast.BoolOp):
                for each in node.values[:-1]:
                    holds = self.truth(value := self.value(each))
                    ends = holds if isinstance(node.op, ast.Or) else negated(self, holds)
                    self.branch(ends, functools.partial(self._give, value), lambda: None)
                self._return(node.values[-1])
            self._give(self.value(node))

    def _give(self, value: Value) -> NoReturn:
        if value == NOTHING and self.result.kind != "none":
            raise self.refusal(
                "a path through here returns nothing",
                "end every path with `return value`, or annotate a helper with `-> None`",
            )
        if any(isinstance(each, Array) for each in leaves(value)):
            raise self.refusal("a list cannot be returned", "return a tuple, as in `tuple(a)`")
        self._returns.append(
            _Return(conformed(self, value, self.result, "the result"), [], self.at)
        )
        self.code.append(self._returns[-1].code)
        raise Unreachable

    def _with_else(self, node: ast.For | ast.While, loop: Callable[[Target, Target], None]) -> None:
        """`loop` is told where `break` goes, and where to go when it has run out."""

        def both(broken: Target) -> None:
            self.block(functools.partial(loop, broken))
            self._run(node.orelse)

        self.block(both if node.orelse else lambda end: loop(end, end))

    def _trip(self, node: ast.For | ast.While, broken: Target) -> None:
        def body(continued: Target) -> None:
            self._loops.append((broken, continued))
            try:
                self._run(node.body)
            finally:
                self._loops.pop()

        self.block(body)

    def _while(self, node: ast.While, broken: Target, done: Target) -> None:
        def trip() -> None:
            self.leave_if(negated(self, self.condition(node.test)), done)
            self._trip(node, broken)

        self.loop((self.context, node), _assigned([node.test, *node.body]), trip)

    def _for(self, node: ast.For, broken: Target, done: Target) -> None:
        over: Value | None = None
        with self.blaming(node.iter):
            if isinstance(call := node.iter, ast.Call) and self.value(call.func) == Static(range):
                if call.keywords or not 1 <= len(bounds := self.values(call.args)) <= 3:
                    raise self.refusal("`range` takes one to three integers", "mend the arguments")
            elif isinstance(over := self.value(node.iter), tuple):
                self._unrolled(node, over, broken)
                return
            elif isinstance(over, Static):
                what = f"a kernel cannot loop over {described(over)}"
                raise self.refusal(what, "loop over `range(...)`, a tuple or a list of numbers")
            else:
                bounds = (arrays.length(self, over),)
            counter = Counter(self, bounds)
        name = f"<counter {self.next_number()}>"
        self.names[name] = counter.start

        def trip() -> None:
            at = self.number(self.names[name])
            self.leave_if(counter.is_past(at), done)
            self._assign(node.target, at if over is None else arrays.load(self, over, at))
            self._trip(node, broken)
            self.leave_if(counter.is_last(at), done)
            self.names[name] = counter.after(at)

        self.loop((self.context, node), [*_assigned([node.target, *node.body]), name], trip)

    def _unrolled(self, node: ast.For, items: tuple[Value, ...], broken: Target) -> None:
        self._trips += len(items)
        if self._trips > _MOST_TRIPS:
            what = f"loops over tuples are written out, and these make over {_MOST_TRIPS} trips"
            raise self.refusal(what, "capture a NumPy array in place of a long tuple")
        outer = self.context
        try:
            for k, item in enumerate(items):
                self.context = (*outer, k)
                self._assign(node.target, item)
                self._trip(node, broken)
        finally:
            self.context = outer


def _assigned(nodes: Sequence[ast.AST]) -> list[str]:
    names = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return list(dict.fromkeys(each.id for each in names if isinstance(each.ctx, ast.Store)))
