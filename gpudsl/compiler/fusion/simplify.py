"""Simplifies a kernel's loops: coalesces contiguous axes, and unrolls tiny ones."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.kernel import (
    ADDRESSED,
    Apply,
    Combine,
    Fold,
    Kernel,
    Lookup,
    Read,
    RowTable,
    Scatter,
    Table,
    Values,
    Within,
    Write,
)
from gpudsl.compiler.lower.ops import WindowedContraction


def simplify_loops(kernel: Kernel) -> Kernel:
    """An equal kernel with no unrolled axis, in which each fold has exactly one axis."""
    return unroll(coalesce(kernel))


def coalesce(kernel: Kernel) -> Kernel:
    """An equal kernel in which axes that are contiguous for every access have become one."""
    if any(map(_is_windowed, (op for op, _, _ in kernel.values))):
        return kernel
    loops = (op for op, _, _ in kernel.values if isinstance(op, Fold | Table))
    nests = [op.axes for op in loops if not isinstance(op, RowTable)]
    # The emitter of a contraction needs its columns to stay an axis of their own.
    contracts = any(isinstance(op, Fold) and op.contraction for op, _, _ in kernel.values)
    for nest in dict.fromkeys([kernel.grid[:-1] if contracts else kernel.grid, *nests]):
        for outer, inner in itertools.pairwise(nest):
            if _contiguous(kernel, outer, inner):
                kernel = _coalesce(kernel, outer, inner)
    return kernel


def _is_windowed(op: object) -> bool:
    """Whether this is a convolution's fold, whose emitter needs each axis as it is."""
    return isinstance(op, Fold) and isinstance(op.contraction, WindowedContraction)


def _offsets(kernel: Kernel) -> Iterator[Affine]:
    yield from (op.offset for op, _, _ in kernel.values if isinstance(op, ADDRESSED))
    yield from (write.offset for write in kernel.writes)
    yield from (axis.limit for axis in kernel.axes if axis.limit)


def _contiguous(kernel: Kernel, outer: int, inner: int) -> bool:
    """Whether one step of `outer` moves every access as far as a whole run of `inner` does."""
    a, b = kernel.axes[outer], kernel.axes[inner]
    between = any(axis.parent == outer for n, axis in enumerate(kernel.axes) if n != inner)
    if b.limit or (a.unrolled and b.unrolled) or (between and not b.unrolled):
        return False
    return all(x.stride(outer) == x.stride(inner) * b.extent for x in _offsets(kernel))


def _coalesce(kernel: Kernel, outer: int, inner: int) -> Kernel:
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


def unroll(kernel: Kernel) -> Kernel:
    """Copies each value once for each setting of the unrolled axes that it depends on."""
    values = Values()
    depends: list[list[int]] = []
    copies: list[dict[tuple[int, ...], int]] = []

    def settings(axes: list[int]) -> Iterator[dict[int, int]]:
        for point in itertools.product(*(range(kernel.axes[axis].extent) for axis in axes)):
            yield dict(zip(axes, point, strict=True))

    def copy_of(value_id: int, setting: dict[int, int]) -> int:
        return copies[value_id][tuple([setting[axis] for axis in depends[value_id]])]

    def fold(value_id: int, axes: tuple[int, ...], setting: dict[int, int]) -> int:
        op, (operand,), dtype = kernel.values[value_id]
        assert isinstance(op, Fold)
        if not op.axes:
            return values.add(Combine(op.monoid), (copy_of(operand, setting),), dtype)
        if not axes:
            return copy_of(operand, setting)
        if kernel.axes[axes[0]].unrolled:
            terms = (fold(value_id, axes[1:], setting | more) for more in settings([axes[0]]))
            return values.add(Combine(op.monoid), tuple(terms), dtype)
        return values.add(replace(op, axes=axes[:1]), (fold(value_id, axes[1:], setting),), dtype)

    def look_up(offset: Affine, table_id: int, setting: dict[int, int]) -> int:
        """What an unrolled table would hold at `offset`. A speculative read may be outside it."""
        table, (operand,), _ = kernel.values[table_id]
        assert isinstance(table, Table)
        points = (setting | point for point in settings(list(table.axes)))
        point = min(points, key=lambda x: table.offset.fixed(x) != offset.fixed(setting))
        return copy_of(operand, point)

    unrolled_tables = set[int]()
    for value_id, (op, operands, dtype) in enumerate(kernel.values):
        free = {axis for operand in operands for axis in depends[operand]}
        if type(op) is Table and all(kernel.axes[axis].unrolled for axis in op.axes):
            unrolled_tables.add(value_id)
            depends.append(sorted(free.difference(op.axes)))
            copies.append({})
            continue
        if isinstance(op, ADDRESSED):
            free.update(axis for axis, _ in op.offset.terms if kernel.axes[axis].unrolled)
        depends.append(sorted(free.difference(op.axes) if isinstance(op, Fold) else free))
        copies.append({})
        for setting in settings(depends[value_id]):
            if isinstance(op, Fold) and not _is_windowed(op):
                copy = fold(value_id, op.axes, setting)
            elif isinstance(op, Lookup) and operands[0] in unrolled_tables:
                copy = look_up(op.offset, operands[0], setting)
            else:
                fixed = (
                    replace(op, offset=op.offset.fixed(setting))
                    if isinstance(op, ADDRESSED)
                    else op
                )
                copy = values.add(
                    fixed, tuple([copy_of(operand, setting) for operand in operands]), dtype
                )
            copies[value_id][tuple(setting.values())] = copy

    unrolled = [axis for axis in kernel.grid if kernel.axes[axis].unrolled]
    writes = tuple(
        Write(buffer, offset.fixed(setting), copy_of(value, setting))
        for buffer, offset, value in kernel.writes
        for setting in settings(unrolled)
    )
    grid = tuple(axis for axis in kernel.grid if axis not in unrolled)
    unrolled_kernel = Kernel(kernel.axes, grid, values.done(), writes)
    is_piecewise = any(isinstance(op, Within) for op, _, _ in kernel.values)
    return _resolve_pieces(unrolled_kernel) if is_piecewise else unrolled_kernel


def _resolve_pieces(kernel: Kernel) -> Kernel:
    """Drops each part of an assembly that, after unrolling, is known not to be chosen."""
    same = list(range(len(kernel.values)))  # The value that each one is known to equal.
    for value_id, (op, operands, _) in enumerate(kernel.values):
        test = kernel.values[operands[0]].op if op == Apply("where") else None
        if isinstance(test, Within) and not test.offset.terms:
            same[value_id] = same[operands[1 if 0 <= test.offset.constant < test.length else 2]]
    live = {same[write.value] for write in kernel.writes}
    for value_id, (op, operands, _) in reversed(list(enumerate(kernel.values))):
        if value_id in live or isinstance(op, Scatter):
            live.update([value_id, *(same[operand] for operand in operands)])
    values, new = Values(), dict[int, int]()
    for value_id in sorted(live):
        op, operands, dtype = kernel.values[value_id]
        op = op.narrowed(kernel.axes) if isinstance(op, Read) else op
        new[value_id] = values.add(op, tuple([new[same[x]] for x in operands]), dtype)
    writes = tuple(write._replace(value=new[same[write.value]]) for write in kernel.writes)
    return kernel._replace(values=values.done(), writes=writes)
