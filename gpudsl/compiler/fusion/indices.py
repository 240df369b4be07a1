"""Index maps: from an element of a view to the element of its operand.

An index has one position for each axis, and stays affine, so no kernel divides to find an element.
Where a reshape makes that impossible, the index becomes *flat*: one row-major position. That is
all that stored data and elementwise operations need, and anything else is stored first.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.lower.facts import squeezed
from gpudsl.graph.graph import Shape, Step
from gpudsl.graph.primitives import Broadcast, Reshape, Slice, Transpose, Window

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
            return _through_slice(place, index)
        case Window(axis):
            slid = Affine.weighted([(index[axis], 1), (index[-1], 1)])
            return (*index[:axis], slid, *index[axis + 1 : -1])
    assert isinstance(step.op, Reshape)
    if not is_flat(index, step.shape) and squeezed(step.shape) == squeezed(source):
        moving = (i for i, size in zip(index, step.shape, strict=True) if size != 1)
        return tuple(ZERO if size == 1 else next(moving) for size in source)
    offset = offset_of(index, step.shape)
    return _unflatten(offset, source, axes) or (offset,)


def placed(place: Slice, index: Index, shape: Shape) -> Affine:
    """The row-major position, in a tensor of `shape`, of element `index` of the slice `place`."""
    return offset_of(_through_slice(place, index), shape)


def _through_slice(place: Slice, index: Index) -> Index:
    parts = zip(index, place.steps, place.starts, strict=True)
    return tuple(Affine.weighted([(i, by)], start) for i, by, start in parts)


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
