"""Index maps: from an element of a view to the element of its operand.

An index has one position for each axis, and stays affine, so no kernel divides to find an element.
Where a reshape makes that impossible, the index becomes *flat*: one row-major position. That is
all that stored data and elementwise operations need, and anything else is stored first.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.lower.facts import squeezed
from gpudsl.graph.graph import Shape, Step
from gpudsl.graph.primitives import Assemble, Broadcast, Reshape, Slice, Transpose, Window

Index: TypeAlias = tuple[Affine, ...]

ZERO = Affine()
BUFFER: Index = (Affine(constant=-1),)  # No element: asks for the buffer that holds them all.


def is_flat(index: Index, shape: Shape) -> bool:
    """Whether `index` is one position for several axes."""
    return len(index) != len(shape)


def axes_in(index: Index) -> set[int]:
    """The loop axes that `index` moves with."""
    return {axis for position in index for axis, _ in position.terms}


def offset_of(index: Index, shape: Shape) -> Affine:
    """The row-major position of an element."""
    if len(index) == 1:
        return index[0]
    return Affine.weighted((i, math.prod(shape[k + 1 :])) for k, i in enumerate(index))


def may_overrun(index: Index, shape: Shape, axes: Sequence[Axis]) -> bool:
    """Whether `index` lies outside `shape` at some point of the loops."""
    lengths = (math.prod(shape),) if is_flat(index, shape) else shape
    bounds = (position.bounds(axes) for position in index)
    return any(low < 0 or high >= n for (low, high), n in zip(bounds, lengths, strict=True))


def through_view(step: Step, source: Shape, index: Index, axes: Sequence[Axis]) -> Index:
    """The index into the operand, of shape `source`, of element `index` of the view `step`."""
    if math.prod(source) == 1:
        return (ZERO,) * len(source)
    match step.op:
        case Broadcast():
            return tuple(ZERO if size == 1 else i for i, size in zip(index, source, strict=True))
        case Transpose(order):
            return tuple(index[order.index(k)] for k in range(len(source)))
        case Slice() as place:
            return through_slice(place, index)
        case Window(axis):
            slid = Affine.weighted([(index[axis], 1), (index[-1], 1)])
            return (*index[:axis], slid, *index[axis + 1 : -1])
    assert isinstance(step.op, Reshape)
    if not is_flat(index, step.shape) and squeezed(step.shape) == squeezed(source):
        moving = (i for i, size in zip(index, step.shape, strict=True) if size != 1)
        return tuple(ZERO if size == 1 else next(moving) for size in source)
    offset = offset_of(index, step.shape)
    return _unflatten(offset, source, axes) or (offset,)


class Piece(NamedTuple):
    """An element of a part of an assembly. It counts where each position is below its length."""

    step_id: int
    index: Index  # type: ignore[assignment]
    tests: list[tuple[Affine, int]]


def pieces_at(
    steps: Sequence[Step], step_id: int, index: Index, axes: Sequence[Axis]
) -> list[Piece]:
    """The parts that may hold element `index` of an assembly of boxes. A later one wins."""
    op, operands, _, _ = steps[step_id]
    assert isinstance(op, Assemble)
    pieces: list[Piece] = []
    for part, place in zip(operands, op.places, strict=True):
        shape, shifted = steps[part].shape, zip(index, place.starts, strict=True)
        inner = [Affine(position.terms, position.constant - start) for position, start in shifted]
        spans = [(x, n, *x.bounds(axes)) for x, n in zip(inner, shape, strict=True)]
        tests = [(x, n) for x, n, low, high in spans if low < 0 or high >= n]
        piece = Piece(part, tuple(ZERO if n == 1 else x for x, n, _, _ in spans), tests)
        if all(low < n and high >= 0 for _, n, low, high in spans):
            pieces = [*pieces, piece] if tests else [piece]
    # An index that is outside the whole assembly is dropped by another one, further out.
    return pieces or [Piece(operands[0], (ZERO,) * len(index), [])]


def placed(place: Slice, index: Index, shape: Shape) -> Affine:
    """The row-major position, in a tensor of `shape`, of element `index` of the slice `place`."""
    return offset_of(through_slice(place, index), shape)


def through_slice(place: Slice, index: Index) -> Index:
    """The index, in the whole tensor, of element `index` of its slice `place`."""
    parts = zip(index, place.steps, place.starts, strict=True)
    return tuple(Affine.weighted([(i, by)], start) for i, by, start in parts)


def boxes_around(inner: Slice, inner_shape: Shape, shape: Shape) -> Iterator[tuple[Slice, Shape]]:
    """Disjoint boxes that, with the box `inner`, cover `shape`."""
    for axis, start in enumerate(inner.starts):
        for first, stop in ((0, start), (start + inner_shape[axis], shape[axis])):
            if first < stop:
                starts = (*inner.starts[:axis], first, *(0,) * (len(shape) - axis - 1))
                lengths = (*inner_shape[:axis], stop - first, *shape[axis + 1 :])
                yield Slice(starts, inner.steps), lengths


def _unflatten(offset: Affine, shape: Shape, axes: Sequence[Axis]) -> Index | None:
    """Delinearises `offset`, from the last axis, unless a position could carry into the next."""
    positions = []
    for size in reversed(shape[1:]):
        low = Affine(tuple(term for term in offset.terms if term[1] % size), offset.constant)
        least, greatest = low.bounds(axes)
        carry = least // size
        if greatest // size != carry:
            return None
        positions.append(Affine(low.terms, low.constant - carry * size))
        offset = Affine(tuple((a, by // size) for a, by in offset.terms if by % size == 0), carry)
    return (offset, *reversed(positions))
