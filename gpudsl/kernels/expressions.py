"""Translates Python's expressions."""

from __future__ import annotations

import ast
import functools
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any, Protocol

from gpudsl.base.dtypes import is_float
from gpudsl.kernels import advice, arithmetic, arrays, captures
from gpudsl.kernels.arithmetic import binary, compare, negated
from gpudsl.kernels.captures import MISSING, Reader
from gpudsl.kernels.flow import Flow
from gpudsl.kernels.library import Text
from gpudsl.kernels.source import source_of
from gpudsl.kernels.values import INT, Array, Conflict, Scalar, Static, Value, Whole, described
from gpudsl.kernels.writer import Attempt, Writer

_BINARY = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "pow",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.LShift: "bitwise_left_shift",
    ast.RShift: "bitwise_right_shift",
}
_UNARY = {ast.UAdd: "positive", ast.USub: "negative", ast.Invert: "bitwise_invert"}
_ORDERS = {ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal"}


class Outside(Protocol):
    """The rest of the program, as one function sees it."""

    captures: captures.Captures

    def captured(self, w: Writer, found: object) -> Value:
        """The value for an object that has been read."""

    def check_callable(self, w: Writer, callee: Value) -> None:
        """Refuses what a kernel cannot call."""

    def call(
        self, w: Writer, callee: Value, args: Sequence[Value], kwargs: dict[str, Value]
    ) -> Value:
        """Writes a call."""


class Expressions(Flow):
    """The expressions of one function, for one choice of argument types.

    Attributes:
        context: That choice, and then the trip of each loop that is being unrolled.
        first_array: Where it first makes a local array.
    """

    def __init__(
        self, attempt: Attempt, outside: Outside, function: FunctionType, key: Hashable
    ) -> None:
        super().__init__(attempt, source_of(function))
        self.outside, self.function = outside, function
        self.context: tuple[Hashable, ...] = (key,)
        self.first_array: ast.expr | None = None

    def read(self, reader: Reader, argument: Hashable) -> Any:
        """Something that the function has captured."""
        return self.outside.captures.read(reader, self.function, argument)

    def bind(self, name: str, value: Value) -> None:
        """An assignment to a name."""
        self.names[name] = value

    def value(self, node: ast.expr) -> Value:
        """Writes the code for an expression."""
        with self.blaming(node):
            return self._value(node)

    def scalar(self, node: ast.expr) -> Scalar:
        """An expression that must be a number."""
        with self.blaming(node):
            return self.number(self._value(node))

    def values(self, nodes: Sequence[ast.expr]) -> tuple[Value, ...]:
        """The items of a display or the arguments of a call, some of which may be starred."""
        found: list[Value] = []
        for each in nodes:
            if isinstance(each, ast.Starred):
                found += arrays.items(self, self.value(each.value))
            else:
                found.append(self.value(each))
        return tuple(found)

    def condition(self, node: ast.expr) -> Scalar:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp):
            return self.number(self._short_circuit(node.op, node.values, self.condition))
        with self.blaming(node):
            return self.truth(self._value(node))

    def truth(self, value: Value) -> Scalar:
        """`bool(value)`."""
        if isinstance(value, tuple):
            return self.constant(bool(value))
        if isinstance(value, Static) and isinstance(value.value, str | None):
            return self.constant(bool(value.value))
        return arithmetic.truth(self, self.number(value))

    def operate(self, op: ast.operator, a: Value, b: Value) -> Value:
        """A binary operator."""
        if type(op) not in _BINARY:
            raise self.refusal(*advice.for_syntax(op))
        if isinstance(op, ast.Add) and isinstance(a, tuple) and isinstance(b, tuple):
            return (*a, *b)
        if isinstance(a, Array) or isinstance(b, Array):
            what = "a list cannot grow, or take part in arithmetic"
            raise self.refusal(what, "work on its elements in a `for` loop")
        return binary(self, _BINARY[type(op)], self.number(a), self.number(b))

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(int() | float() as number):
                return self.constant(number)
            case ast.Constant(str() | None as other):
                return Static(other)
            case ast.Constant(other):
                what = f"a kernel has no {type(other).__name__} values"
                raise self.refusal(what, "use ints, floats and bools, or tuples of them")
            case ast.Name(name):
                return self._name(name)
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner), name)
            case ast.NamedExpr(ast.Name(name), inner):
                self.bind(name, self.value(inner))
                return self.names[name]
            case ast.Tuple(items):
                return self.values(items)
            case ast.List(items):
                return self._array(node, items, None)
            case ast.BinOp(ast.List(items), ast.Mult(), n) | ast.BinOp(
                n, ast.Mult(), ast.List(items)
            ):
                return self._array(node, items, n)
            case ast.BinOp(left, op, right):
                return self.operate(op, self.value(left), self.value(right))
            case ast.UnaryOp(ast.Not(), operand):
                return negated(self, self.condition(operand))
            case ast.UnaryOp(sign, operand):
                return arithmetic.unary(self, _UNARY[type(sign)], self.scalar(operand))
            case ast.BoolOp(connective, operands):
                return self._short_circuit(connective, operands, self.value)
            case ast.Compare(left, ops, rest):
                return self._chain(self.value(left), list(zip(ops, rest, strict=True)))
            case ast.IfExp(test, then, otherwise):
                arms = (functools.partial(self.value, each) for each in (then, otherwise))
                return self.choose(self.condition(test), *arms)
            case ast.Subscript(owner, ast.Slice() as part):
                return self._slice(self.value(owner), part)
            case ast.Subscript(owner, index):
                return arrays.load(self, self.value(owner), self.value(index))
            case ast.Call():
                return self._call(node)
            case ast.JoinedStr(parts):
                return Static(Text(map(self._formatted, parts)))
        raise self.refusal(*advice.for_syntax(node))

    def _name(self, name: str) -> Value:
        code = self.function.__code__
        if name not in code.co_varnames and name not in code.co_cellvars:
            if (found := self.read(captures.variable, name)) is MISSING:
                raise self.refusal(
                    f"`{name}` is not defined", "define it before the kernel is used"
                )
            return self.outside.captured(self, found)
        if name not in self.names:
            what = f"`{name}` may have no value here"
            raise self.refusal(what, "give it one before the `if` or the loop that sets it")
        if isinstance(value := self.names[name], Conflict):
            raise self.refusal(f"`{name}` is {value.what}", value.advice)
        return value

    def _attribute(self, owner: Value, name: str) -> Value:
        if isinstance(owner, Static) and not isinstance(owner.value, str | Text | None):
            found = self.outside.captures.read(captures.attribute, owner.value, name)
            if found is not MISSING:
                return self.outside.captured(self, found)
        elif isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
            return getattr(owner, name)  # type: ignore[no-any-return]
        elif name in ("shape", "ndim", "size"):
            if not isinstance(owner, Whole):
                raise arrays.not_whole(self, owner, f"has no {name}")
            shape = tuple(Scalar(INT, self.length(owner, k)) for k in range(owner.rank))
            if name == "size":
                multiply = functools.partial(binary, self, "multiply")
                return functools.reduce(multiply, shape or [self.constant(1)])
            return shape if name == "shape" else self.constant(owner.rank)
        way = "in a kernel, a tensor has `shape`, `ndim` and `size`, and nothing has methods"
        if isinstance(owner, Array):
            way = "a list has a fixed size: make it with `[0.0] * n`, and assign to its elements"
        elif isinstance(owner, Static):
            way = "check the spelling"
        raise self.refusal(f"{described(owner)} has no attribute `{name}` here", way)

    def _known_int(self, node: ast.expr, what: str) -> int:
        known = self.scalar(node)
        if known.known is None or is_float(known.dtype):
            with self.blaming(node):
                way = "use a literal or a captured int, since arguments are run-time values"
                raise self.refusal(f"{what} must be a constant integer", way)
        return int(known.known)

    def _array(self, node: ast.expr, items: Sequence[ast.expr], times: ast.expr | None) -> Array:
        run = self.values(items)
        count = 1 if times is None else self._known_int(times, "the size of a list")
        self.first_array = self.first_array or node
        return arrays.made(self, (self.context, node), self.function, run, count)

    def _slice(self, owner: Value, part: ast.Slice) -> Value:
        if not isinstance(owner, tuple):
            raise self.refusal(*advice.for_syntax(part))
        ends = (part.lower, part.upper, part.step)
        start, stop, step = (self._known_int(x, "a part of a slice") if x else None for x in ends)
        if step == 0:
            raise self.refusal("the step of a slice is zero", "give it another")
        return owner[start:stop:step]

    def _short_circuit(self, op: ast.boolop, nodes: Sequence[ast.expr], evaluate: Any) -> Value:
        first: Value = evaluate(nodes[0])
        if len(nodes) == 1:
            return first
        arms = [lambda: first, lambda: self._short_circuit(op, nodes[1:], evaluate)]
        return self.choose(self.truth(first), *(arms if isinstance(op, ast.Or) else arms[::-1]))

    def _chain(self, left: Value, links: Sequence[tuple[ast.cmpop, ast.expr]]) -> Value:
        (op, node), *rest = links
        is_display = isinstance(op, ast.In | ast.NotIn) and isinstance(node, ast.List | ast.Set)
        right = self.values(node.elts) if is_display else self.value(node)  # type: ignore[attr-defined]
        holds = self._comparison(op, left, right)
        if not rest:
            return holds
        return self.choose(holds, lambda: self._chain(right, rest), lambda: self.constant(False))

    def _comparison(self, op: ast.cmpop, a: Value, b: Value) -> Scalar:
        if type(op) in _ORDERS:
            return compare(self, _ORDERS[type(op)], self.number(a), self.number(b))
        if isinstance(op, ast.Is | ast.IsNot):
            if Static(None) not in (a, b):
                raise self.refusal("`is` compares only with None", "write `==`")
            holds = self.constant(a == b)
        elif isinstance(op, ast.In | ast.NotIn):
            holds = self._fold("bitwise_or", [self._equal(a, x) for x in arrays.items(self, b)])
        else:
            holds = self._equal(a, b)
        return negated(self, holds) if isinstance(op, ast.NotEq | ast.NotIn | ast.IsNot) else holds

    def _equal(self, a: Value, b: Value) -> Scalar:
        if isinstance(a, tuple) and isinstance(b, tuple):
            if len(a) != len(b):
                return self.constant(False)
            return self._fold("bitwise_and", list(map(self._equal, a, b)))
        texts = [x.value for x in (a, b) if isinstance(x, Static) and isinstance(x.value, str)]
        if len(texts) == 2:
            return self.constant(texts[0] == texts[1])
        return compare(self, "equal", self.number(a), self.number(b))

    def _fold(self, name: str, flags: Sequence[Scalar]) -> Scalar:
        flags = flags or [self.constant(name == "bitwise_and")]
        return functools.reduce(functools.partial(binary, self, name), flags)

    def _call(self, node: ast.Call) -> Value:
        callee = self.value(node.func)
        self.outside.check_callable(self, callee)
        args, kwargs = self.values(node.args), {}
        for each in node.keywords:
            if each.arg is None:
                raise self.refusal("`**` cannot be used in a kernel's call", "name each argument")
            kwargs[each.arg] = self.value(each.value)
        return self.outside.call(self, callee, args, kwargs)

    def _formatted(self, part: ast.expr) -> Value:
        if not isinstance(part, ast.FormattedValue):
            return self.value(part)
        value = self.value(part.value)
        if part.format_spec or (part.conversion != -1 and isinstance(value, Static)):
            raise self.refusal("an f-string in a kernel takes no format", "write plain `{x}`")
        return value
