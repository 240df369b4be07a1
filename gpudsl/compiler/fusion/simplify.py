"""Simplifies a kernel's loops: contiguous axes become one, and tiny axes become straight code."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.kernel import (
    ADDRESSED,
    Attend,
    Combine,
    Fold,
    Kernel,
    Table,
    Values,
    Write,
)


def tidy(kernel: Kernel) -> Kernel:
    """An equal kernel with no unrolled axis, in which each fold has exactly one axis."""
    nests = [op.axes for op, _, _ in kernel.values if isinstance(op, Fold | Table)]
    attends = any(isinstance(value.op, Attend) for value in kernel.values)  # It needs its columns.
    for nest in dict.fromkeys([kernel.grid[:-1] if attends else kernel.grid, *nests]):
        for outer, inner in itertools.pairwise(nest):
            if _contiguous(kernel, outer, inner):
                kernel = _merge(kernel, outer, inner)
    return _unroll(kernel)


def _offsets(kernel: Kernel) -> Iterator[Affine]:
    yield from (op.offset for op, _, _ in kernel.values if isinstance(op, ADDRESSED))
    yield from (write.offset for write in kernel.writes)
    yield from (axis.limit for axis in kernel.axes if axis.limit)


def _contiguous(kernel: Kernel, outer: int, inner: int) -> bool:
    """Whether one step of `outer` is, to everything, the same as a whole run of `inner`."""
    a, b = kernel.axes[outer], kernel.axes[inner]
    between = any(axis.parent == outer for at, axis in enumerate(kernel.axes) if at != inner)
    if b.limit or (a.unrolled and b.unrolled) or (between and not b.unrolled):
        return False
    return all(each.stride(outer) == each.stride(inner) * b.extent for each in _offsets(kernel))


def _merge(kernel: Kernel, outer: int, inner: int) -> Kernel:
    """`inner` takes over the range of both."""
    gone = {outer: 0}
    a, b = kernel.axes[outer], kernel.axes[inner]
    axes = [
        axis._replace(
            parent=inner if axis.parent == outer else axis.parent,
            limit=axis.limit and axis.limit.fixed(gone),
        )
        for axis in kernel.axes
    ]
    limit = a.limit and Affine.weighted([(a.limit, b.extent)])
    axes[inner] = a._replace(extent=a.extent * b.extent, unrolled=False, limit=limit)
    axes[outer] = a._replace(extent=1, parent=None, limit=None)
    values = []
    for value in kernel.values:
        op = value.op
        if isinstance(op, ADDRESSED):
            op = replace(op, offset=op.offset.fixed(gone))
        if isinstance(op, Fold | Table):
            op = replace(op, axes=tuple(axis for axis in op.axes if axis != outer))
        values.append(value._replace(op=op))
    writes = tuple(write._replace(offset=write.offset.fixed(gone)) for write in kernel.writes)
    grid = tuple(axis for axis in kernel.grid if axis != outer)
    return Kernel(tuple(axes), grid, tuple(values), writes)


def _unroll(kernel: Kernel) -> Kernel:
    """Copies each value once for each setting of the unrolled axes that it depends on."""
    values = Values()
    depends: list[list[int]] = []
    copies: list[dict[tuple[int, ...], int]] = []

    def settings(axes: list[int]) -> Iterator[dict[int, int]]:
        for point in itertools.product(*(range(kernel.axes[axis].extent) for axis in axes)):
            yield dict(zip(axes, point, strict=True))

    def copy_of(at: int, setting: dict[int, int]) -> int:
        return copies[at][tuple([setting[axis] for axis in depends[at]])]

    def fold(at: int, axes: tuple[int, ...], setting: dict[int, int]) -> int:
        op, (operand,), dtype = kernel.values[at]
        assert isinstance(op, Fold)
        if not op.axes:
            return values.add(Combine(op.monoid), (copy_of(operand, setting),), dtype)
        if not axes:
            return copy_of(operand, setting)
        if kernel.axes[axes[0]].unrolled:
            terms = (fold(at, axes[1:], setting | more) for more in settings([axes[0]]))
            return values.add(Combine(op.monoid), tuple(terms), dtype)
        return values.add(replace(op, axes=axes[:1]), (fold(at, axes[1:], setting),), dtype)

    for at, (op, operands, dtype) in enumerate(kernel.values):
        free = {axis for each in operands for axis in depends[each]}
        if isinstance(op, ADDRESSED):
            free.update(axis for axis, _ in op.offset.terms if kernel.axes[axis].unrolled)
        depends.append(sorted(free.difference(op.axes) if isinstance(op, Fold) else free))
        copies.append({})
        for setting in settings(depends[at]):
            if isinstance(op, Fold):
                made = fold(at, op.axes, setting)
            else:
                own = (
                    replace(op, offset=op.offset.fixed(setting))
                    if isinstance(op, ADDRESSED)
                    else op
                )
                made = values.add(own, tuple([copy_of(each, setting) for each in operands]), dtype)
            copies[at][tuple(setting.values())] = made

    unrolled = [axis for axis in kernel.grid if kernel.axes[axis].unrolled]
    writes = tuple(
        Write(buffer, offset.fixed(setting), copy_of(value, setting))
        for buffer, offset, value in kernel.writes
        for setting in settings(unrolled)
    )
    grid = tuple(axis for axis in kernel.grid if axis not in unrolled)
    return Kernel(kernel.axes, grid, values.done(), writes)
