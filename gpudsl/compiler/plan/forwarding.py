"""Store forwarding: the kernel that computes an update's values also stores them in their place.

    t[i] = f(m[k - 1, i])                ->    m[k, i] = f(m[k - 1, i])
    m[k, i] = t[i]

Fusion keeps the two apart, since all reads of the old value must come first. Once buffers are bound
to memory their addresses can be compared. The launches become one if no point of the grid reads an
element that another point overwrites. A grid of one point makes all its reads first, so within a
loop any two such kernels are merged too.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.fusion.launches import Launch, Slot
from gpudsl.compiler.fusion.simplify import simplify_loops
from gpudsl.compiler.plan.addresses import relative_to, uniform_forms
from gpudsl.compiler.plan.buffers import Buffers
from gpudsl.compiler.plan.dependence import may_overlap
from gpudsl.compiler.plan.execution_plan import Item
from gpudsl.compiler.plan.ownership import has_one_thread_at_each_point, reads_of, writes_of
from gpudsl.compiler.schedule.context import transposed_reads
from gpudsl.graph.primitives import Constant

_FURTHEST = 8  # In launches, from a producer to its update.


def forward_stores(
    order: Sequence[Item],
    buffers: Buffers,
    uses: Counter[Slot],
    fits: Callable[[Launch], bool],
    *,
    in_loop: bool = False,
) -> list[Item]:
    """`order` with updates merged into their producers. It does not enter loops and branches.

    `uses` counts those of each buffer in the whole plan, and is kept up to date. `fits` says
    whether the device can run a launch.
    """
    items: list[Item] = []
    for item in order:
        items.append(item)
        if not isinstance(item, int) or item in buffers.expanded:
            continue
        if not _is_store(store := buffers.launches[item], in_loop):
            continue
        for position, is_early in _partners(items, buffers):
            number = items[position]
            assert isinstance(number, int)
            producer = buffers.launches[number]
            merged = _merged(producer, store, uses, is_sibling=in_loop)
            if merged and _reads_first(merged, writes_of(store)) and fits(merged):
                uses.subtract([*producer.buffers, *store.buffers])
                uses.update(merged.buffers)
                items[position if is_early else -1] = buffers.add(merged)
                del items[-1 if is_early else position]
                break
    return items


def _is_store(launch: Launch, in_loop: bool) -> bool:
    """Whether a launch has no loop within its grid, and does little but put values in place."""
    kernel = launch.kernel
    if not isinstance(kernel, k.Kernel) or launch.copy or len(kernel.axes) > len(kernel.grid):
        return False
    if not _is_plain(kernel) or any(isinstance(x.op, k.Fold | k.Table) for x in kernel.values):
        return False
    is_copy = all(isinstance(x.op, k.Read) for x in kernel.values)
    return is_copy or _scatters(kernel) or (in_loop and not kernel.grid)


def _scatters(kernel: k.Kernel) -> bool:
    return any(isinstance(x.op, k.Scatter) for x in kernel.values)


def _is_plain(kernel: k.Kernel) -> bool:
    """Whether its points may run in any order, and only the general emitters would take it."""
    if kernel.needs_specialist() or any(isinstance(x.op, k.Scan | k.Run) for x in kernel.values):
        return False
    return not kernel.serial_axes(k.Scatter)


def _partners(items: Sequence[Item], buffers: Buffers) -> Iterator[tuple[int, bool]]:
    """The earlier launches that the last can be brought next to, and whether it is what moves."""
    *before, last = items[-1 - _FURTHEST :]
    assert isinstance(last, int)
    between: list[Launch] = []
    for distance, item in enumerate(reversed(before), 2):
        if not isinstance(item, int) or not isinstance(buffers.launches[item].kernel, k.Kernel):
            return
        launch = buffers.launches[item]
        if not any(_depends(buffers.launches[last], x) for x in between):
            yield len(items) - distance, True
        elif not any(_depends(launch, x) for x in between):
            yield len(items) - distance, False
        between.append(launch)


def _depends(a: Launch, b: Launch) -> bool:
    return not (writes_of(a).isdisjoint(b.buffers) and writes_of(b).isdisjoint(a.buffers))


def _merged(
    producer: Launch, store: Launch, uses: Counter[Slot], *, is_sibling: bool
) -> Launch | None:
    """Both as one launch, if each point of `store` needs only what that point of `producer` writes.

    If it `is_sibling` and has no grid, it may need nothing.
    """
    first, second = producer.kernel, store.kernel
    assert isinstance(first, k.Kernel)
    assert isinstance(second, k.Kernel)
    positions, written = _on_grid(second, first), writes_of(producer)
    if positions is None or producer.copy or not _is_plain(first) or written & writes_of(store):
        return None
    if first.grid and _scatters(second) and _has_fast_path(first):
        return None

    def moved(offset: Affine) -> Affine:
        return Affine.weighted(((positions[x], by) for x, by in offset.terms), offset.constant)

    slots = list(dict.fromkeys([*producer.buffers, *store.buffers]))
    second = second.with_buffers(list(map(slots.index, store.buffers)))
    scalars, values = list(producer.scalars), k.Values()
    own: list[int] = []
    for op, operands, dtype in first.values:
        own.append(values.add(op, tuple([own[x] for x in operands]), dtype))
    stored = {k.Read(buffer, offset): own[x] for buffer, offset, x in first.writes}
    new, forwarded = list[int](), set[Slot]()
    for op, operands, dtype in second.values:
        op = replace(op, offset=moved(op.offset)) if isinstance(op, k.ADDRESSED) else op
        if isinstance(op, k.Read | k.Gather) and slots[op.buffer] in written:
            if not isinstance(op, k.Read) or op not in stored:
                return None
            forwarded.add(slots[op.buffer])
            new.append(stored[op])
            continue
        if isinstance(op, k.Scalar):
            scalar = store.scalars[op.number]
            # Which constants are equal must not change the code, so only the others are shared.
            is_new = isinstance(scalar, Constant) or scalar not in scalars
            scalars += [scalar] * is_new
            op = k.Scalar(len(scalars) - 1 if is_new else scalars.index(scalar))
        new.append(values.add(op, tuple([new[x] for x in operands]), dtype))
    if not forwarded and (first.grid or not is_sibling):
        return None

    dead = {x for x in forwarded - reads_of(producer) if x.kind == "temporary" and uses[x] == 2}
    writes = [x._replace(value=own[x.value]) for x in first.writes if slots[x.buffer] not in dead]
    writes += (k.Write(buffer, moved(offset), new[x]) for buffer, offset, x in second.writes)
    kept = [slot for slot in slots if slot not in dead]
    numbers = {slots.index(slot): number for number, slot in enumerate(kept)}
    kernel = first._replace(values=values.done(), writes=tuple(writes)).with_buffers(numbers)
    return Launch(
        kernel, tuple(kept), tuple(scalars), tuple(sorted({*producer.steps, *store.steps}))
    )


def _has_fast_path(kernel: k.Kernel) -> bool:
    """Whether it would be split into an interior and a border, or tiled, but not with a scatter."""
    is_piecewise = any(isinstance(x.op, k.Within | k.Digits) for x in kernel.values)
    return is_piecewise or transposed_reads(simplify_loops(kernel)) is not None


def _on_grid(kernel: k.Kernel, other: k.Kernel) -> dict[int, Affine] | None:
    """Each axis of a kernel's grid in terms of those of another, if it spans one or more."""
    found, pending = {}, list(other.grid)
    for axis in reversed(kernel.grid):
        parts, size = [], 1
        while pending and size < kernel.axes[axis].extent:
            parts.append((Affine.of(pending[-1]), size))
            size *= other.axes[pending.pop()].extent
        if size != kernel.axes[axis].extent:
            return None
        found[axis] = Affine.weighted(parts)
    return None if pending or any(other.axes[axis].limit for axis in other.grid) else found


def _reads_first(launch: Launch, targets: set[Slot]) -> bool:
    """Whether each element of `targets` that is overwritten is read only before, by that point."""
    kernel = launch.kernel
    assert isinstance(kernel, k.Kernel)
    if not kernel.grid:
        return True
    forms, is_elementwise = uniform_forms(launch), has_one_thread_at_each_point(kernel)
    accesses = [
        (op, forms.get(operands[0]) if operands else None)
        for op, operands, _ in kernel.values
        if isinstance(op, k.Read | k.Gather | k.Scatter)
    ]
    reads = [(op, at) for op, at in accesses if not isinstance(op, k.Scatter)]
    writes: list[tuple[k.Write | k.Scatter, Affine | None]] = [(x, None) for x in kernel.writes]
    writes += ((op, to) for op, to in accesses if isinstance(op, k.Scatter))
    for (read, at), (write, to) in itertools.product(reads, writes):
        if read.buffer != write.buffer or launch.buffers[write.buffer] not in targets:
            continue
        ours, theirs = _anywhere(read, kernel.axes), _anywhere(write, kernel.axes)
        if isinstance(read, k.Gather) and isinstance(write, k.Scatter) and at and to:
            offset = relative_to(read, at, write, to)
            if offset is not None:
                ours, theirs = (offset, kernel.axes), (write.offset, kernel.axes)
        is_own = is_elementwise and ours == theirs == (write.offset, kernel.axes)
        if not is_own and may_overlap(*ours, *theirs):
            return False
    return True


def _anywhere(
    op: k.Read | k.Write | k.Gather | k.Scatter, axes: tuple[Axis, ...]
) -> tuple[Affine, tuple[Axis, ...]]:
    """The elements that an access may touch, with its position as one more axis."""
    if isinstance(op, k.Read | k.Write):
        return op.offset, axes
    offset = Affine.weighted([(op.offset, 1), (Affine.of(len(axes)), op.stride)])
    return offset, (*axes, Axis(op.length, None))
