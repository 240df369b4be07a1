"""`Expr`: a node with Python's operators, for the formulas of passes and composites.

Unlike a `Tensor` it promotes nothing. A Python number takes the dtype of the other operand, and a
real operand may meet a complex one of its precision.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gpudsl.base.dtypes import BOOL, I64, DType, is_complex, real_dtype
from gpudsl.graph import node
from gpudsl.graph.freeze import enclose
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node, Placeholder
from gpudsl.graph.primitives import Loop, Monoid

Operand: TypeAlias = "Expr | float"
Composite: TypeAlias = Callable[
    ..., list["Expr"]
]  # Calls one, by its name, operands and attributes.


def call(name: str, *operands: Operand) -> Expr:
    """The scalar operation `name`."""
    xs = [x.node if isinstance(x, Expr) else x for x in operands]
    dtypes = [x.dtype for x in xs if isinstance(x, Node)]
    if any(map(is_complex, dtypes)):
        common = next(filter(is_complex, dtypes))
        if name in ("multiply", "divide"):
            a, b = (x if isinstance(x, Node) else node.full(x, (), real_dtype(common)) for x in xs)
            if (result := node.scaled(name, a, b)) is not None:
                return Expr(result)
        first = name == "where"
        xs[first:] = [node.cast(x, common) if isinstance(x, Node) else x for x in xs[first:]]
    return Expr(node.apply(name, *xs))


def _operator(name: str, *, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda a, b: call(name, b, a) if reflected else call(name, a, b)


class Expr:
    """A node. Indexing takes integers, slices, None and `...`."""

    __slots__ = ("node",)

    def __init__(self, x: Node) -> None:
        self.node = x

    @property
    def shape(self) -> Shape:
        """That of the node."""
        return self.node.shape

    @property
    def dtype(self) -> DType:
        """That of the node."""
        return self.node.dtype

    @property
    def real(self) -> Expr:
        """The real part."""
        return Expr(node.real(self.node))

    @property
    def imag(self) -> Expr:
        """The imaginary part."""
        return Expr(node.imag(self.node))

    @property
    def transposed(self) -> Expr:
        """With its last two axes swapped."""
        *batch, rows, columns = range(len(self.shape))
        return self.permute(*batch, columns, rows)

    @property
    def adjoint(self) -> Expr:
        """The conjugate transpose."""
        return self.transposed.conj()

    def conj(self) -> Expr:
        """The complex conjugate."""
        return Expr(node.conj(self.node))

    def astype(self, dtype: DType) -> Expr:
        """Converted to `dtype`."""
        return Expr(node.cast(self.node, dtype))

    def reshape(self, *shape: int) -> Expr:
        """In another shape of the same size."""
        return Expr(node.reshape(self.node, shape))

    def broadcast(self, *shape: int) -> Expr:
        """Repeated to `shape`."""
        return Expr(node.broadcast(self.node, shape))

    def permute(self, *axes: int) -> Expr:
        """With its axes in this order."""
        return Expr(node.transpose(self.node, axes))

    def reduce(self, monoid: Monoid, *axes: int) -> Expr:
        """Reduced over `axes`, which stay with length 1."""
        rank = len(self.shape)
        return Expr(node.reduce(monoid, self.node, tuple(sorted(axis % rank for axis in axes))))

    def sum(self, *axes: int) -> Expr:
        """Summed over `axes`, which stay with length 1."""
        return self.reduce("sum", *axes)

    def like(self, value: float) -> Expr:
        """A scalar of this dtype."""
        return Expr(node.full(value, (), self.dtype))

    def __getitem__(self, key: Any) -> Expr:
        items = list(key) if isinstance(key, tuple) else [key]
        items += [...] * (... not in items)
        skipped = len(self.shape) - sum(x is not None and x is not ... for x in items)
        items[items.index(...) : items.index(...) + 1] = [slice(None)] * skipped
        lengths, ranges, shape = iter(self.shape), [], []
        for item in items:
            if item is None:
                shape.append(1)
            elif isinstance(taken := range(next(lengths))[item], range):
                ranges.append(taken)
                shape.append(len(taken))
            else:
                ranges.append(range(taken, taken + 1))
        return Expr(node.take_ranges(self.node, ranges)).reshape(*shape)

    def __neg__(self) -> Expr:
        return call("negative", self)

    def __abs__(self) -> Expr:
        return call("abs", self)

    def __invert__(self) -> Expr:
        return call("bitwise_invert", self)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __mod__, __rshift__ = _operator("remainder"), _operator("bitwise_right_shift")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __bool__ = None


def where(condition: Expr, x: Operand, y: Operand) -> Expr:
    """`x` where `condition` holds, and `y` elsewhere. One of them is no Python number."""
    return call("where", condition, x, y)


def from_parts(real: Expr, imag: Expr) -> Expr:
    """`real + imag * i`."""
    return Expr(node.from_parts(real.node, imag.node))


def iota(length: int, dtype: DType = I64) -> Expr:
    """0 up to `length`."""
    return Expr(node.iota(length)).astype(dtype)


def full(value: float, shape: Shape, dtype: DType) -> Expr:
    """A tensor whose elements are all `value`."""
    return Expr(node.full(value, shape, dtype))


def concatenate(xs: Sequence[Expr], axis: int) -> Expr:
    """`xs` joined along `axis`."""
    return Expr(node.concatenate([x.node for x in xs], axis % len(xs[0].shape)))


def on_nodes(f: Callable[..., Sequence[Expr]]) -> Callable[..., list[Node]]:
    """`f` as a function of nodes. Its keyword arguments are left as they are."""

    @functools.wraps(f)
    def wrapped(*xs: Node, **options: Any) -> list[Node]:
        return [y.node for y in f(*map(Expr, xs), **options)]

    return wrapped


def while_loop(
    step: Callable[..., Sequence[Expr]], *state: Expr, trips: int | None = None
) -> list[Expr]:
    """The last state of `while state[0]: state = step(*state)`, which may make known `trips`."""
    since = node.next_serial()
    carry = [node.leaf(Placeholder(x.shape, x.dtype)) for x in state]
    results = [
        y.broadcast(*x.shape).node for x, y in zip(state, step(*map(Expr, carry)), strict=True)
    ]
    (body,), captured, lines = enclose([results], carry, since)
    operands = [*(x.node for x in state), *captured]
    return list(map(Expr, node.control(Loop(body, trips), operands, lines)))


def for_loop(trips: int, step: Callable[..., Sequence[Expr]], *state: Expr) -> list[Expr]:
    """The last state of `for k in range(trips): state = step(k, *state)`."""

    def counted(_: Expr, k: Expr, *carry: Expr) -> list[Expr]:
        following = k + 1
        return [following < trips, following, *step(k, *carry)]

    start = full(True, (), BOOL), full(0, (), I64)
    return while_loop(counted, *start, *state, trips=trips)[2:] if trips else list(state)
