"""The three products of a convolution and its derivatives, in which an exact zero wins.

All come from one trilinear form, the sum over every index of

    images[n, g, c, y * stride + t * dilation - before] * filters[g, o, c, t] * results[n, g, o, y]

Each product leaves one of the three tensors out of it, and has that one's shape.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

from gpudsl.graph import composites, node
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import Graph, Shape, TensorType
from gpudsl.graph.node import Node, Placeholder
from gpudsl.graph.primitives import Call, TraceOp
from gpudsl.graph.windows import WindowAxis
from gpudsl.tensor.axes import move_axis
from gpudsl.transforms.ops.filter_gradients import filter_gradient
from gpudsl.transforms.ops.rescue import Factor, Subscript, rescued


class Role(IntEnum):
    """One of the three tensors."""

    IMAGES, FILTERS, RESULTS = range(3)

    @property
    def others(self) -> list["Role"]:
        """The other two, in order."""
        return [role for role in Role if role != self]


IMAGE, GROUP, CHANNEL, OUTPUT = range(4)  # The labels of the leading axes.
LEADING = {
    Role.IMAGES: (IMAGE, GROUP, CHANNEL),
    Role.FILTERS: (GROUP, OUTPUT, CHANNEL),
    Role.RESULTS: (IMAGE, GROUP, OUTPUT),
}


class Geometry(NamedTuple):
    """For each spatial axis, the numbers in the form's subscript."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]

    def axes(self, images: Shape, filters: Shape, results: Shape) -> list[WindowAxis]:
        """The windows for tensors of these shapes, padded to give at least that many results."""
        found = []
        for length, size, count, *steps in zip(
            images[3:], filters[3:], results[3:], *self, strict=True
        ):
            axis = WindowAxis._make((size, *steps, 0))
            needed = (count - 1) * axis.stride + axis.extent - axis.before
            found.append(axis._replace(after=max(needed - length, 0)))
        return found


@dataclass(frozen=True)
class Convolution(TraceOp):
    """The product that has the `role` and the `shape` given. Its operands are the other two."""

    role: Role
    geometry: Geometry
    shape: Shape

    keeps_order: ClassVar[bool] = True

    def decomposition(self, operands: tuple[TensorType, ...]) -> Graph:
        return _decomposition(self, operands)

    def of(self, a: Node, b: Node) -> Node:
        """The product of these operands."""
        if 0 in (*a.shape, *b.shape, *self.shape):
            return node.full(0, self.shape, a.dtype)
        return Node(self, (a, b), self.shape, a.dtype)

    def plainly(self, a: Node, b: Node) -> Node:
        """The same with ordinary multiplication."""
        if 0 in (*a.shape, *b.shape, *self.shape):
            return node.full(0, self.shape, a.dtype)
        if self.role == Role.FILTERS:
            return filter_gradient(a, b, self.geometry.axes(a.shape, self.shape, b.shape))
        if self.role == Role.RESULTS:
            results = composites.correlate(a, b, self.geometry.axes(a.shape, b.shape, self.shape))
            return node.take_ranges(results, list(map(range, self.shape)))
        strides, dilations, before = self.geometry
        options = {"strides": strides, "dilations": dilations, "cropped": before}
        options["lengths"] = self.shape[3:]
        return composites.call("transposed_convolution", b, swap_channels(a), **options)[0]


def as_convolution(op: Call, shape: Shape) -> Convolution:
    """The product that a call of `convolution` or of `transposed_convolution` is.

    For the second, its operands are the call's filters after `swap_channels`, and then its images.
    """
    given: dict[str, Any] = dict(op.attributes)
    before = given["cropped" if "cropped" in given else "before"]
    role = Role.RESULTS if op.name == "convolution" else Role.IMAGES
    return Convolution(role, Geometry(given["strides"], given["dilations"], before), shape)


def swap_channels(filters: Node, *, is_batched: bool = False) -> Node:
    """`(G, O, C, *window)` as `(G, C, O, *window)`."""
    return move_axis(filters, 2 + is_batched, 1 + is_batched)


@lru_cache(maxsize=512)
def _decomposition(op: Convolution, types: tuple[TensorType, ...]) -> Graph:
    rank = len(op.geometry.strides)
    own = {role: range(4 + role * rank, 4 + (role + 1) * rank) for role in Role}
    pixels, taps, positions = own.values()
    # The form's subscript ties three labels together. It is solved for an operand's.
    solved = Role.RESULTS if op.role == Role.IMAGES else Role.IMAGES
    spatial: dict[Role, list[int | Subscript]] = {role: [*own[role]] for role in Role}
    spatial[solved] = [
        Subscript(((y, stride), (t, dilation)), -before)
        if solved == Role.IMAGES
        else Subscript(((x, 1), (t, -dilation)), before, stride)
        for x, t, y, stride, dilation, before in zip(
            pixels, taps, positions, *op.geometry, strict=True
        )
    ]

    def product(a: Node, b: Node) -> list[Node]:
        plain = op.plainly(a, b)
        tensors = dict(zip([*op.role.others, op.role], (a, b, plain), strict=True))
        subscripts = {role: [*LEADING[role], *spatial[role]] for role in Role}
        sizes = {
            label: size
            for role in Role
            for label, size in zip(subscripts[role], tensors[role].shape, strict=True)
            if isinstance(label, int)
        }
        factors = [Factor(tensors[role], subscripts[role]) for role in op.role.others]
        return [rescued(plain, [*LEADING[op.role], *own[op.role]], factors, sizes)]

    return define(product, *(Placeholder(*x) for x in types))
