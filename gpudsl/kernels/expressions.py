"""Translates Python expressions to the scalar IR."""

from __future__ import annotations

import ast
import functools
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any, Protocol

from gpudsl.base.dtypes import is_float
from gpudsl.kernels import advice, arithmetic, arrays, captures
from gpudsl.kernels import values as v
from gpudsl.kernels.arithmetic import binary, compare, negated
from gpudsl.kernels.captures import MISSING, Reader
from gpudsl.kernels.control_flow import ControlFlow
from gpudsl.kernels.intrinsics import Text
from gpudsl.kernels.source import source_of
from gpudsl.kernels.values import Conflict, LocalArray, Scalar, Static, TensorArg, Value
from gpudsl.kernels.writer import InferencePass, Writer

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
_COMPARISONS = {ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal"}


class ProgramContext(Protocol):
    """What one function needs from the rest of the program. calls.py implements it."""

    inference: InferencePass
    captures: captures.Captures

    def captured(self, w: Writer, obj: object) -> Value:
        """The value in the kernel of a captured Python object."""

    def check_callable(self, w: Writer, callee: Value) -> None:
        """Refuses what a kernel cannot call."""

    def call(
        self, w: Writer, callee: Value, args: Sequence[Value], kwargs: dict[str, Value]
    ) -> Value:
        """Emits a call."""


class ExpressionTranslator(ControlFlow):
    """Translates the expressions of one specialisation of a function.

    Attributes:
        context: The specialisation's key, then the iteration of each loop being unrolled. With an
            AST node, it identifies a site for type inference.
        first_array: The first expression that allocates a local array.
    """

    def __init__(self, program: ProgramContext, function: FunctionType, key: Hashable) -> None:
        super().__init__(program.inference, source_of(function))
        self.program, self.function = program, function
        self.context: tuple[Hashable, ...] = (key,)
        self.first_array: ast.expr | None = None

    def read(self, reader: Reader, argument: Hashable) -> Any:
        """Reads from the function's environment, and records that as a guard."""
        return self.program.captures.read(reader, self.function, argument)

    def bind(self, name: str, value: Value) -> None:
        """Assigns to a name."""
        self.names[name] = value

    def value(self, node: ast.expr) -> Value:
        """Translates an expression."""
        with self.located_at(node):
            return self._value(node)

    def scalar(self, node: ast.expr) -> Scalar:
        """Translates an expression that must be a scalar."""
        with self.located_at(node):
            return self.as_scalar(self._value(node))

    def values(self, nodes: Sequence[ast.expr]) -> tuple[Value, ...]:
        """Translates the items of a tuple or list, or a call's arguments. Some may be starred."""
        items: list[Value] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += arrays.items(self, self.value(node.value))
            else:
                items.append(self.value(node))
        return tuple(items)

    def condition(self, node: ast.expr) -> Scalar:
        """Translates an expression whose value is only tested for truth."""
        if isinstance(node, ast.BoolOp):
            return self.as_scalar(self._short_circuit(node.op, node.values, self.condition))
        with self.located_at(node):
            return self.truth(self._value(node))

    def truth(self, value: Value) -> Scalar:
        """`bool(value)`."""
        if isinstance(value, tuple):
            return self.constant(bool(value))
        if isinstance(value, Static) and isinstance(value.value, str | None):
            return self.constant(bool(value.value))
        return arithmetic.truth(self, self.as_scalar(value))

    def operate(self, op: ast.operator, a: Value, b: Value) -> Value:
        """Translates a binary operator."""
        if type(op) not in _BINARY:
            raise self.error(*advice.for_syntax(op))
        if isinstance(op, ast.Add) and isinstance(a, tuple) and isinstance(b, tuple):
            return (*a, *b)
        if isinstance(a, LocalArray) or isinstance(b, LocalArray):
            what = "a list cannot grow, or take part in arithmetic"
            raise self.error(what, "work on its elements in a `for` loop")
        return binary(self, _BINARY[type(op)], self.as_scalar(a), self.as_scalar(b))

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(int() | float() as number):
                return self.constant(number)
            case ast.Constant(str() | None as other):
                return Static(other)
            case ast.Constant(other):
                what = f"a kernel has no {type(other).__name__} values"
                raise self.error(what, "use ints, floats and bools, or tuples of them")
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
                arms = (functools.partial(self.value, arm) for arm in (then, otherwise))
                return self.choose(self.condition(test), *arms)
            case ast.Subscript(owner, ast.Slice() as part):
                return self._slice(self.value(owner), part)
            case ast.Subscript(owner, index):
                return arrays.load(self, self.value(owner), self.value(index))
            case ast.Call():
                return self._call(node)
            case ast.JoinedStr(parts):
                return Static(Text(map(self._formatted, parts)))
        raise self.error(*advice.for_syntax(node))

    def _name(self, name: str) -> Value:
        code = self.function.__code__
        if name not in code.co_varnames and name not in code.co_cellvars:
            if (obj := self.read(captures.variable, name)) is MISSING:
                raise self.error(f"`{name}` is not defined", "define it before the kernel is used")
            return self.program.captured(self, obj)
        if name not in self.names:
            what = f"`{name}` may have no value here"
            raise self.error(what, "give it one before the `if` or the loop that sets it")
        if isinstance(value := self.names[name], Conflict):
            raise self.error(f"`{name}` is {value.what}", value.advice)
        return value

    def _attribute(self, owner: Value, name: str) -> Value:
        if isinstance(owner, Static) and not isinstance(owner.value, str | Text | None):
            obj = self.program.captures.read(captures.attribute, owner.value, name)
            if obj is not MISSING:
                return self.program.captured(self, obj)
        elif isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
            return getattr(owner, name)  # type: ignore[no-any-return]
        elif name in ("shape", "ndim", "size"):
            if not isinstance(owner, TensorArg):
                raise arrays.needs_tensor(self, owner, f"has no {name}")
            shape = tuple(Scalar(v.INT, self.length(owner, k)) for k in range(owner.rank))
            if name == "size":
                multiply = functools.partial(binary, self, "multiply")
                return functools.reduce(multiply, shape or [self.constant(1)])
            return shape if name == "shape" else self.constant(owner.rank)
        hint = "in a kernel, a tensor has `shape`, `ndim` and `size`, and nothing has methods"
        if isinstance(owner, LocalArray):
            hint = "a list has a fixed size: make it with `[0.0] * n`, and assign to its elements"
        elif isinstance(owner, Static):
            hint = "check the spelling"
        raise self.error(f"{v.describe(owner)} has no attribute `{name}` here", hint)

    def _known_int(self, node: ast.expr, what: str) -> int:
        known = self.scalar(node)
        if known.known is None or is_float(known.dtype):
            with self.located_at(node):
                hint = "use a literal or a captured int, since arguments are run-time values"
                raise self.error(f"{what} must be a constant integer", hint)
        return int(known.known)

    def _array(
        self, node: ast.expr, items: Sequence[ast.expr], times: ast.expr | None
    ) -> LocalArray:
        pattern = self.values(items)
        count = 1 if times is None else self._known_int(times, "the size of a list")
        self.first_array = self.first_array or node
        return arrays.allocate(self, (self.context, node), self.function, pattern, count)

    def _slice(self, owner: Value, part: ast.Slice) -> Value:
        if not isinstance(owner, tuple):
            raise self.error(*advice.for_syntax(part))
        ends = (part.lower, part.upper, part.step)
        start, stop, step = (self._known_int(x, "a part of a slice") if x else None for x in ends)
        if step == 0:
            raise self.error("the step of a slice is zero", "give it another")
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
        if type(op) in _COMPARISONS:
            return compare(self, _COMPARISONS[type(op)], self.as_scalar(a), self.as_scalar(b))
        if isinstance(op, ast.Is | ast.IsNot):
            if Static(None) not in (a, b):
                raise self.error("`is` compares only with None", "write `==`")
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
        return compare(self, "equal", self.as_scalar(a), self.as_scalar(b))

    def _fold(self, name: str, flags: Sequence[Scalar]) -> Scalar:
        flags = flags or [self.constant(name == "bitwise_and")]
        return functools.reduce(functools.partial(binary, self, name), flags)

    def _call(self, node: ast.Call) -> Value:
        callee = self.value(node.func)
        self.program.check_callable(self, callee)
        args, kwargs = self.values(node.args), {}
        for keyword in node.keywords:
            if keyword.arg is None:
                raise self.error("`**` cannot be used in a kernel's call", "name each argument")
            kwargs[keyword.arg] = self.value(keyword.value)
        return self.program.call(self, callee, args, kwargs)

    def _formatted(self, part: ast.expr) -> Value:
        if not isinstance(part, ast.FormattedValue):
            return self.value(part)
        value = self.value(part.value)
        if part.format_spec or (part.conversion != -1 and isinstance(value, Static)):
            raise self.error("an f-string in a kernel takes no format", "write plain `{x}`")
        return value
