"""Translates Python statements to the scalar IR."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import NamedTuple, NoReturn

from gpudsl.base.accumulators import is_narrow
from gpudsl.base.dtypes import I64
from gpudsl.graph import scalar_ir as s
from gpudsl.kernels import advice, arrays
from gpudsl.kernels import values as v
from gpudsl.kernels.annotations import ANY, Declared, annotation, parse_hint
from gpudsl.kernels.arithmetic import negated
from gpudsl.kernels.coercion import as_number, coerce, declared_type, family
from gpudsl.kernels.control_flow import JumpTarget, Unreachable
from gpudsl.kernels.expressions import ExpressionTranslator, ProgramContext
from gpudsl.kernels.ranges import RangeLoop
from gpudsl.kernels.values import Conflict, LocalArray, Scalar, ScalarType, Static, Type, Value
from gpudsl.kernels.writer import PendingBody

_MAX_UNROLLED = 4096  # Iterations of loops over tuples, in one function.
_GROWING = (ast.Add, ast.Sub, ast.Mult, ast.Pow, ast.LShift)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Return(NamedTuple):
    """A `return`, which is written into `code` once the type of the result is known."""

    value: Value
    code: PendingBody
    node: ast.expr | ast.stmt | None


class FunctionTranslator(ExpressionTranslator):
    """Translates one specialisation of a function."""

    def __init__(self, program: ProgramContext, function: FunctionType, key: Hashable) -> None:
        super().__init__(program, function, key)
        self.result: Declared = self.read(annotation, "return")
        self._declared: dict[str, Declared] = {}
        self._returns: list[_Return] = []
        self._loops: list[tuple[JumpTarget, JumpTarget]] = []  # For `break`, and for `continue`.
        self._unrolled_iterations = 0

    def write(self, parameters: dict[str, Value]) -> Type | None:
        """Emits all but the returns. Returns the result type, or None if no path returns."""
        assert self.source is not None
        tree = self.source.tree
        if self.function.__code__.co_flags & _SUSPENDS:
            raise self.error("a generator or a coroutine cannot be a kernel", "use `return`")
        self.names = dict(parameters)
        self._declared = {name: self.read(annotation, name) for name in parameters}

        def body() -> None:
            if isinstance(tree, ast.Lambda):
                self._return(tree.body)
            self._run(tree.body)
            with self.located_at(tree.body[-1]):
                self._return_value(v.NONE)

        self.path(body, self.code)
        type_ = declared_type(self, self.result)
        for value, _, node in self._returns:
            type_ = v.type_of(value) if type_ is None else v.join_types(type_, v.type_of(value))
            if isinstance(type_, Conflict):
                with self.located_at(node):
                    raise self.error(f"the result is {type_.what}", type_.advice)
        return type_

    def finish(self, type_: Type) -> None:
        """Emits the returns, converted to the result type."""
        for value, code, node in self._returns:
            with self.inserting_into(code), self.located_at(node):
                operands = map(self.operand, v.scalars(value), v.dtypes_in(type_))
                code.append(s.Return(tuple(operands)))

    def bind(self, name: str, value: Value) -> None:
        """Assigns to a name. An annotation converts the value if both are bools, ints or floats."""
        declared = self._declared.get(name, ANY)
        match declared_type(self, declared), value:
            case ScalarType(dtype), Scalar() as x if family(dtype) == family(x.dtype):
                value = as_number(self, x, declared.dtype)
        self.names[name] = value

    def _run(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            with self.located_at(statement):
                self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign(targets, value):
                assigned = self.value(value)
                for target in targets:
                    self._watch_assignment(target, value, assigned)
                    self._assign(target, assigned)
            case ast.AnnAssign(ast.Name(name), hint, given):
                declared = self._declared[name] = self.read(parse_hint, ast.unparse(hint))
                if given is not None:
                    self.names[name] = coerce(self, self.value(given), declared, f"`{name}`")
            case ast.AnnAssign(target, _, given):
                if given is not None:
                    self._assign(target, self.value(given))
            case ast.AugAssign(ast.Subscript() as target, op, value):
                array, position = self._element(target)
                old = arrays.element(self, array, position)
                new = self.operate(op, old, self.value(value))
                if (
                    isinstance(op, _GROWING)
                    and (array.site, "declared") not in self.inference.assumed
                ):
                    self._watch(target, old, new)
                arrays.store(self, array, position, new)
            case ast.AugAssign(target, op, value):
                before = self.value(target)
                after = self.operate(op, before, self.value(value))
                if isinstance(op, _GROWING):
                    self._watch(target, before, after)
                self._assign(target, after)
            case ast.If(test, then, otherwise):
                arms = (functools.partial(self._run, arm) for arm in (then, otherwise))
                self.branch(self.condition(test), *arms)
            case ast.While():
                self._with_else(node, functools.partial(self._while, node))
            case ast.For():
                self._with_else(node, functools.partial(self._for, node))
            case ast.Break() | ast.Continue():
                self.jump(self._loops[-1][isinstance(node, ast.Continue)])
            case ast.Return(None):
                self._return_value(v.NONE)
            case ast.Return(ast.expr() as value):
                self._return(value)
            case ast.Assert(test, message):
                text = ast.unparse(test) if message is None else self._text(message)
                fail = functools.partial(self._fail, f"assertion failed: {text}")
                self.branch(negated(self, self.condition(test)), fail, lambda: None)
            case _:
                raise self.error(*advice.for_syntax(node))

    def _watch_assignment(self, target: ast.expr, value: ast.expr, new: Value) -> None:
        """Watches each target that is an operand of a growing operator in its own new value."""
        match target, value, new:
            case ast.Tuple(targets), ast.Tuple(items), tuple() if len(targets) == len(items):
                for triple in zip(targets, items, new, strict=False):
                    self._watch_assignment(*triple)
            case ast.Name(name) | ast.Subscript(ast.Name(name)), _, _ if self._loops:
                sums = (x for x in ast.walk(value) if isinstance(getattr(x, "op", None), _GROWING))
                operands = (x for node in sums for x in ast.iter_child_nodes(node))
                old = self.names.get(name, v.NONE)
                if isinstance(old, LocalArray):
                    old = Scalar(arrays.element_type(self, old), 0)
                if ast.unparse(target) in map(ast.unparse, operands):
                    self._watch(target, old, new)

    def _watch(self, target: ast.expr, old: Value, new: Value) -> None:
        """Notes an accumulator that was a Python int, in any pass so far, and is narrow now."""
        if self._loops and isinstance(old, Scalar) and isinstance(new, Scalar):
            key = self.context, target, "accumulator"
            if old.type.weak and old.dtype == I64:
                self.inference.assumed[key] = old.type
            if key in self.inference.assumed and is_narrow(new.dtype):
                found = f"`{ast.unparse(target)}`", new.dtype
                self.inference.narrow_accumulators[self.reason().where] = found

    def _text(self, node: ast.expr) -> str:
        value = self.value(node)
        if isinstance(value, Static) and isinstance(value.value, str):
            return value.value
        with self.located_at(node):
            what = "the message of an assert must be a constant string"
            raise self.error(what, "show values with `gd.debug_print(...)`")

    def _fail(self, message: str) -> NoReturn:
        self.code.append(s.Fail(self.reason(message)))
        raise Unreachable

    def _assign(self, target: ast.expr, value: Value) -> None:
        with self.located_at(target):
            match target:
                case ast.Name(name):
                    self.bind(name, value)
                case ast.Tuple(targets) | ast.List(targets):
                    items = arrays.items(self, value)
                    if any(isinstance(item, ast.Starred) for item in targets):
                        raise self.error("`*` cannot gather items here", "slice the tuple: `t[1:]`")
                    if len(items) != len(targets):
                        what = f"{len(items)} items are unpacked into {len(targets)} targets"
                        raise self.error(what, "give each item one target")
                    for pair in zip(targets, items, strict=True):
                        self._assign(*pair)
                case ast.Subscript():
                    arrays.store(self, *self._element(target), value)
                case _:
                    raise self.error(*advice.for_syntax(target))

    def _element(self, target: ast.Subscript) -> tuple[LocalArray, s.Operand]:
        array = self.value(target.value)
        if not isinstance(array, LocalArray):
            raise self.error(
                "only a list that the kernel has made can be written to",
                "return the value, or update a tensor outside the kernel with `x.at[i].set(v)`",
            )
        return array, arrays.checked_position(self, array, self.value(target.slice))

    def _return(self, node: ast.expr) -> NoReturn:
        """Each arm that may end in a call gets its own return, so that the call is a tail call."""
        has_call = any(isinstance(inner, ast.Call) for inner in ast.walk(node))
        with self.located_at(node):
            if has_call and isinstance(node, ast.IfExp):
                arms = (functools.partial(self._return, x) for x in (node.body, node.orelse))
                self.branch(self.condition(node.test), *arms)
            elif has_call and isinstance(node, ast.BoolOp):
                for inner in node.values[:-1]:
                    holds = self.truth(value := self.value(inner))
                    ends = holds if isinstance(node.op, ast.Or) else negated(self, holds)
                    self.branch(ends, functools.partial(self._return_value, value), lambda: None)
                self._return(node.values[-1])
            self._return_value(self.value(node))

    def _return_value(self, value: Value) -> NoReturn:
        if value == v.NONE and self.result.kind != "none":
            raise self.error(
                "a path through here returns nothing",
                "end every path with `return value`, or annotate a helper with `-> None`",
            )
        if any(isinstance(leaf, LocalArray) for leaf in v.leaves(value)):
            raise self.error("a list cannot be returned", "return a tuple, as in `tuple(a)`")
        value = coerce(self, value, self.result, "the result")
        self._returns.append(_Return(value, [], self.location))
        self.code.append(self._returns[-1].code)
        raise Unreachable

    def _with_else(
        self, node: ast.For | ast.While, loop: Callable[[JumpTarget, JumpTarget], None]
    ) -> None:
        """Emits a loop and its `else`. `loop` takes the targets of `break` and of a normal exit."""

        def both(broken: JumpTarget) -> None:
            self.block(functools.partial(loop, broken))
            self._run(node.orelse)

        self.block(both if node.orelse else lambda end: loop(end, end))

    def _loop_body(self, node: ast.For | ast.While, broken: JumpTarget) -> None:
        def body(continued: JumpTarget) -> None:
            self._loops.append((broken, continued))
            try:
                self._run(node.body)
            finally:
                self._loops.pop()

        self.block(body)

    def _while(self, node: ast.While, broken: JumpTarget, done: JumpTarget) -> None:
        def iteration() -> None:
            self.jump_if(negated(self, self.condition(node.test)), done)
            self._loop_body(node, broken)

        self.loop((self.context, node), _assigned([node.test, *node.body]), iteration)

    def _for(self, node: ast.For, broken: JumpTarget, done: JumpTarget) -> None:
        over: Value | None = None
        with self.located_at(node.iter):
            if isinstance(call := node.iter, ast.Call) and self.value(call.func) == Static(range):
                if call.keywords or not 1 <= len(bounds := self.values(call.args)) <= 3:
                    raise self.error("`range` takes one to three integers", "mend the arguments")
            elif isinstance(over := self.value(node.iter), tuple):
                self._unrolled(node, over, broken)
                return
            elif isinstance(over, Static):
                what = f"a kernel cannot loop over {v.describe(over)}"
                raise self.error(what, "loop over `range(...)`, a tuple or a list of numbers")
            else:
                bounds = (arrays.length(self, over),)
            loop = RangeLoop(self, bounds)
        name = f"<counter {self.next_number()}>"
        self.names[name] = loop.start

        def iteration() -> None:
            counter = self.as_scalar(self.names[name])
            self.jump_if(loop.is_past(counter), done)
            self._assign(node.target, counter if over is None else arrays.load(self, over, counter))
            self._loop_body(node, broken)
            self.jump_if(loop.is_last(counter), done)
            self.names[name] = loop.after(counter)

        self.loop((self.context, node), [*_assigned([node.target, *node.body]), name], iteration)

    def _unrolled(self, node: ast.For, items: tuple[Value, ...], broken: JumpTarget) -> None:
        self._unrolled_iterations += len(items)
        if self._unrolled_iterations > _MAX_UNROLLED:
            what = f"loops over tuples are written out, and these make over {_MAX_UNROLLED} trips"
            raise self.error(what, "capture a NumPy array in place of a long tuple")
        outer = self.context
        try:
            for k, item in enumerate(items):
                self.context = (*outer, k)
                self._assign(node.target, item)
                self._loop_body(node, broken)
        finally:
            self.context = outer


def _assigned(nodes: Sequence[ast.AST]) -> list[str]:
    names = (inner for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Name))
    return list(dict.fromkeys(inner.id for inner in names if isinstance(inner.ctx, ast.Store)))
