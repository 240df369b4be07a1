"""Decides which buffers of a fused graph share memory, from the accesses of its launches.

Fusion gives each value a buffer of its own. A buffer may take over the memory of another if all
reads of the other are safe from its writes. Then a copy from that other is not needed at all, and
an elementwise kernel works in place. A read is safe if it comes before the write, touches other
elements, or is made by the very point of the grid that then writes the element.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine, Axis, innermost, path
from gpudsl.compiler.fusion.launches import Launch, Nested, Slot
from gpudsl.compiler.plan.dependence import may_overlap

# Past this many launches, a buffer that is still to be read is not searched for hazards.
_LONGEST_OVERLAP = 64


class _Access(NamedTuple):
    """The elements at `offset`, over `axes`. With no `offset`, any element."""

    slot: Slot
    offset: Affine | None = None
    axes: Sequence[Axis] = ()


class Liveness:
    """The reads and writes of a graph's launches, by position. Outputs are read at the end."""

    def __init__(self, launches: Sequence[Launch | Nested]) -> None:
        self._launches = launches
        self._reads, self._writes = [], []
        self._last_read: dict[Slot, int] = defaultdict(lambda: -1)
        self._last_write: dict[Slot, int] = defaultdict(lambda: -1)
        for position, launch in enumerate(launches):
            self._reads.append(list(_reads(launch)))
            self._writes.append(list(_writes(launch)))
            self._last_read.update((access.slot, position) for access in self._reads[-1])
            self._last_write.update((access.slot, position) for access in self._writes[-1])

    def written_by(self, position: int) -> list[Slot]:
        """The buffers that a launch writes."""
        return list(dict.fromkeys(access.slot for access in self._writes[position]))

    def read_by(self, position: int) -> list[Slot]:
        """The buffers that a launch reads."""
        return list(dict.fromkeys(access.slot for access in self._reads[position]))

    def last_read(self, slot: Slot) -> int:
        """The position of the last launch that needs a buffer."""
        return len(self._launches) if slot.kind == "output" else self._last_read[slot]

    def hazard(self, old: Slot, new: Slot, start: int) -> int | None:
        """A launch from `start` on that would read `old` wrongly, if `new` had the same memory."""
        end, earlier = self.last_read(old), list[_Access]()
        if end == len(self._launches) or end - start > _LONGEST_OVERLAP:
            return end
        if self._last_write[old] >= start:
            return self._last_write[old]
        for position in range(start, end + 1):
            writes = [access for access in self._writes[position] if access.slot == new]
            for read in (access for access in self._reads[position] if access.slot == old):
                if any(_overlap(read, write) for write in earlier):
                    return position
                clashes = [write for write in writes if _overlap(read, write)]
                if clashes and not _reads_first(self._launches[position], read, clashes):
                    return position
            earlier += writes
        return None


def copied(launch: Launch, sizes: Sequence[int]) -> tuple[Slot, Slot] | None:
    """The source and the target, if a launch only copies one whole buffer to another.

    `sizes` has the bytes of each of its buffers.
    """
    kernel = launch.kernel
    if not isinstance(kernel, k.Kernel) or (len(kernel.values), len(kernel.writes)) != (1, 1):
        return None
    (read, _, dtype), (target, offset, _) = kernel.values[0], kernel.writes[0]
    if not isinstance(read, k.Read) or read.offset != offset:
        return None
    is_whole = kernel.span(offset) * dtype.itemsize == sizes[read.buffer] == sizes[target]
    return (launch.buffers[read.buffer], launch.buffers[target]) if is_whole else None


def embedded(launch: Launch, sizes: Sequence[int]) -> int | None:
    """The bytes of a buffer that a launch only copies into a larger one, as most of that."""
    kernel = launch.kernel
    if not isinstance(kernel, k.Kernel) or (len(kernel.values), len(kernel.writes)) != (1, 1):
        return None
    (read, _, dtype), (target, _, _) = kernel.values[0], kernel.writes[0]
    if not isinstance(read, k.Read):
        return None
    moved = kernel.span(read.offset) * dtype.itemsize
    return moved if moved == sizes[read.buffer] < sizes[target] < 2 * moved else None


def reads_of(launch: Launch) -> set[Slot]:
    """The buffers whose old contents a launch may need."""
    ops = launch.kernel.values if isinstance(launch.kernel, k.Kernel) else ()
    combined = (op.buffer for op, _, _ in ops if isinstance(op, k.Scatter) and op.combine != "set")
    return {*(access.slot for access in _reads(launch)), *(launch.buffers[x] for x in combined)}


def writes_of(launch: Launch) -> set[Slot]:
    """The buffers that a launch changes."""
    return {access.slot for access in _writes(launch)}


def has_one_thread_at_each_point(kernel: k.Kernel) -> bool:
    """Whether no point of the grid has a loop of its own, which a GPU's threads might share."""
    last = innermost(axis for axis in kernel.grid if not kernel.axes[axis].unrolled)
    loops = [op for op, _, _ in kernel.values if isinstance(op, k.Fold | k.Table)]
    return not any(isinstance(value.op, k.Scan) for value in kernel.values) and not any(
        last in path(kernel.axes, axis) for op in loops for axis in op.axes
    )


def _overlap(a: _Access, b: _Access) -> bool:
    return a.offset is None or b.offset is None or may_overlap(a.offset, a.axes, b.offset, b.axes)


def _reads_first(launch: Launch | Nested, read: _Access, writes: Sequence[_Access]) -> bool:
    """Whether one point of the grid both reads an element and, afterwards, writes it."""
    kernel = launch.kernel if isinstance(launch, Launch) else None
    if not isinstance(kernel, k.Kernel):
        return False
    is_own = read.offset is not None and all(write.offset == read.offset for write in writes)
    if any(isinstance(op, k.RowTable) for op, _, _ in kernel.values):  # Rows may be done twice.
        return False
    return not kernel.grid or (is_own and has_one_thread_at_each_point(kernel))


def _affine(launch: Launch, buffer: int, offset: Affine) -> _Access:
    assert isinstance(launch.kernel, k.Kernel)
    return _Access(launch.buffers[buffer], offset, launch.kernel.axes)


def _reads(launch: Launch | Nested) -> Iterator[_Access]:
    if isinstance(launch, Nested):
        yield from map(_Access, launch.inputs.values())
    elif not isinstance(launch.kernel, k.Kernel):
        yield from map(_Access, launch.buffers[: -launch.kernel.result_count()])
    else:
        for op, _, _ in launch.kernel.values:
            if isinstance(op, k.Read):
                yield _affine(launch, op.buffer, op.offset)
            elif isinstance(op, k.Gather):
                yield _Access(launch.buffers[op.buffer])
            elif isinstance(op, k.Run):
                yield from (_Access(launch.buffers[x]) for x, _ in op.tables if x is not None)


def _writes(launch: Launch | Nested) -> Iterator[_Access]:
    if isinstance(launch, Nested):
        yield from map(_Access, launch.results)
    elif not isinstance(launch.kernel, k.Kernel):
        yield from map(_Access, launch.buffers[-launch.kernel.result_count() :])
    else:
        yield from (_affine(launch, buffer, offset) for buffer, offset, _ in launch.kernel.writes)
        for op, _, _ in launch.kernel.values:
            if isinstance(op, k.Scatter):
                yield _Access(launch.buffers[op.buffer])
