"""Loop axes, and affine functions of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple


class Axis(NamedTuple):
    """A loop variable. Kernels refer to it by its number.

    Attributes:
        extent: How many values it takes, from 0.
        parent: The loop that this one sits in, or None at the top of the kernel.
        unrolled: Whether it becomes copies of the code. Such an axis is nobody's parent.
        level: For a reduction, the most reductions on any path from the inputs to it.
        limit: Cuts the extent short where it is smaller: the last chunk of a split reduction.
    """

    extent: int
    parent: int | None
    unrolled: bool = False
    level: int = 0
    limit: Affine | None = None

    def is_multiple_of(self, count: int) -> bool:
        """Whether it always takes a multiple of `count` values, wherever its limit falls."""
        limit = self.limit or Affine()
        ends = self.extent, limit.constant, *(stride for _, stride in limit.terms)
        return not any(end % count for end in ends)


class Affine(NamedTuple):
    """`constant + sum(stride * axis)`. Terms are in axis order, and no stride is 0."""

    terms: tuple[tuple[int, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(axis: int) -> Affine:
        """The axis itself."""
        return Affine(((axis, 1),))

    @staticmethod
    def weighted(parts: Iterable[tuple[Affine, int]], constant: int = 0) -> Affine:
        """`constant + sum(weight * part)`."""
        strides: dict[int, int] = {}
        for part, weight in parts:
            constant += part.constant * weight
            for axis, stride in part.terms:
                strides[axis] = strides.get(axis, 0) + stride * weight
        return Affine(tuple(sorted(term for term in strides.items() if term[1])), constant)

    def stride(self, axis: int | None) -> int:
        """How far one step along `axis` moves."""
        for own, stride in self.terms:
            if own == axis:
                return stride
        return 0

    def fixed(self, values: Mapping[int, int]) -> Affine:
        """This position with some axes given a value."""
        moved = sum(stride * values.get(axis, 0) for axis, stride in self.terms)
        return Affine(
            tuple(term for term in self.terms if term[0] not in values), self.constant + moved
        )

    def bounds(self, axes: Sequence[Axis]) -> tuple[int, int]:
        """The least and greatest value."""
        spans = [stride * (axes[axis].extent - 1) for axis, stride in self.terms]
        low = self.constant + sum(span for span in spans if span < 0)
        return low, low + sum(map(abs, spans))

    def __str__(self) -> str:
        parts = [f"i{axis}" if stride == 1 else f"{stride}*i{axis}" for axis, stride in self.terms]
        return " + ".join(parts + [str(self.constant)] * bool(self.constant or not parts))


def path(axes: Sequence[Axis], scope: int | None) -> list[int]:
    """The loops from the top of the kernel down to `scope`."""
    loops = []
    while scope is not None:
        loops.append(scope)
        scope = axes[scope].parent
    return loops[::-1]


def innermost(loops: Iterable[int | None]) -> int | None:
    """The deepest of loops that lie on one path. A loop's number is above its parent's."""
    return max((loop for loop in loops if loop is not None), default=None)
