"""Makes an exact zero win over infinity and NaN within a sum of products.

Testing every term would slow a matrix product several times over. So the plain product is computed,
and a scalar program then sums again, term by term, only those results that came out as NaN.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import BOOL, I64, is_complex
from gpudsl.graph import node
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.node import Node, apply
from gpudsl.transforms.control import integer
from gpudsl.transforms.ops.products import times
from gpudsl.transforms.scalar_code import Writer

NAME = "zero_wins"  # Of the program. Its first argument is the plain result.
_ZERO, _ONE = s.Literal.of(0, I64), s.Literal.of(1, I64)


class Subscript(NamedTuple):
    """A position on an axis: `(offset + sum(step * label)) / divisor`, for the labels in `steps`.

    A term is left out unless that is a whole number that lies on the axis.
    """

    steps: tuple[tuple[int, int], ...]
    offset: int = 0
    divisor: int = 1


class Factor(NamedTuple):
    """A tensor, and for each of its axes a label or a `Subscript`."""

    x: Node
    subscripts: Sequence[int | Subscript]


def rescued(
    plain: Node, labels: Sequence[int], factors: Sequence[Factor], sizes: Mapping[int, int]
) -> Node:
    """`plain`, the product of `factors` summed over the labels in `sizes` but its own `labels`."""
    if is_complex(plain.dtype):  # Scalar programs are real.
        return plain
    code = _Code(sizes)
    given, position = code.fresh(plain.dtype), code.fresh(I64)
    total, error, term = code.fresh(plain.dtype), code.fresh(plain.dtype), code.fresh(I64)
    inner = [label for label in sizes if label not in labels]
    zero, done = s.Literal.of(0, plain.dtype), s.Exit(0)

    code.split(position, labels)
    for target, value in ((total, zero), (error, zero), (term, _ZERO)):
        code.assign(target, value)
    count = code.argument(math.prod(sizes[label] for label in inner))
    before = code.take()

    code.statements.append(s.If(code.compute(_is_finished, term, count, total)[0], (done,)))
    code.split(term, inner)
    values = [code.element(s.Table(number), factor) for number, factor in enumerate(factors)]
    new_total, new_error = code.compute(_added, total, error, *values)
    code.assign(total, new_total)
    code.assign(error, new_error)
    code.assign(term, code.let("add", I64, term, _ONE))

    again = (*before, s.Block(done.label, (s.Loop(code.take()),)), s.Return((total,)))
    is_nan = code.let("not_equal", BOOL, given, given)
    body = (*code.take(), s.If(is_nan, again), s.Return((given,)))
    entry = s.Function(NAME, (given, position, *code.arguments), (plain.dtype,), body)
    positions = node.reshape(node.iota(math.prod(plain.shape)), plain.shape)
    arguments = [plain, positions, *map(integer, code.arguments.values())]
    return node.run(s.Program((entry,)), plain.shape, arguments, [x for x, _ in factors])[0]


def _is_finished(term: Node, count: Node, total: Node) -> list[Node]:
    return [apply("bitwise_or", apply("less_equal", count, term), apply("not_equal", total, total))]


def _added(total: Node, error: Node, a: Node, b: Node) -> list[Node]:
    """One step of Kahan's summation, which has no error to correct once it is infinite."""
    term = apply("subtract", times(a, b), error)
    result = apply("add", total, term)
    lost = apply("subtract", apply("subtract", result, total), term)
    return [result, apply("where", apply("less", apply("abs", result), math.inf), lost, 0)]


class _Code(Writer):
    """A scalar program whose sizes are all arguments, so that a new shape needs no new code."""

    def __init__(self, sizes: Mapping[int, int]) -> None:
        super().__init__()
        self.sizes = sizes
        self.arguments: dict[s.Variable, int] = {}
        self.digits: dict[int, s.Operand] = {}

    def argument(self, value: int) -> s.Variable:
        variable = self.fresh(I64)
        self.arguments[variable] = value
        return variable

    def split(self, flat: s.Operand, labels: Sequence[int]) -> None:
        """Sets the digits of `labels` from a row-major position among them."""
        for label in reversed(labels[1:]):
            size = self.argument(self.sizes[label])
            quotient = self.let("floor_divide", I64, flat, size)
            whole = self.let("multiply", I64, quotient, size)
            self.digits[label], flat = self.let("subtract", I64, flat, whole), quotient
        self.digits.update(dict.fromkeys(labels[:1], flat))

    def element(self, table: s.Table, factor: Factor) -> s.Operand:
        """The factor's element for the current digits, or 0 if it has none."""
        flat: s.Operand = _ZERO
        exists: s.Operand = s.Literal.of(True, BOOL)
        for axis, subscript in enumerate(factor.subscripts):
            length = self.fresh(I64)
            self.statements.append(s.Length(length, table, axis))
            if isinstance(subscript, Subscript):
                position, exists = self.position(subscript, length, exists)
            else:
                position = self.digits[subscript]
            flat = self.let("add", I64, self.let("multiply", I64, flat, length), position)
        value = self.fresh(factor.x.dtype)
        self.statements.append(s.Load(value, table, self.let("where", I64, exists, flat, _ZERO)))
        return self.let("where", value.dtype, exists, value, s.Literal.of(0, value.dtype))

    def position(self, index: Subscript, length: s.Operand, exists: s.Operand) -> list[s.Operand]:
        """A subscript's value, and whether the element still `exists`."""
        scaled: s.Operand = self.argument(index.offset)
        for label, step in index.steps:
            moved = self.let("multiply", I64, self.digits[label], self.argument(step))
            scaled = self.let("add", I64, scaled, moved)

        def divided(scaled: Node, divisor: Node, length: Node, exists: Node) -> list[Node]:
            position = apply("floor_divide", scaled, divisor)
            for holds in (
                apply("equal", apply("multiply", position, divisor), scaled),
                apply("less_equal", 0, position),
                apply("less", position, length),
            ):
                exists = apply("bitwise_and", exists, holds)
            return [position, exists]

        return self.compute(divided, scaled, self.argument(index.divisor), length, exists)
