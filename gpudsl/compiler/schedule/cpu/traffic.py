"""Decides how a kernel whose data does not fit the caches moves it."""

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.hardware import CACHE_LINE, Processor

# A buffer this large starts on a cache line, which a streaming scan relies on.
_LEAST_STREAMED_BYTES = 256 << 10
_SHORTEST_STREAM = 16 * CACHE_LINE  # The two ends of a run are stored in the usual way.
_NEAR_BYTES = 1 << 20
_BLOCK_BYTES = 32 << 10  # Asking for a larger block of rows was slower than not asking.
_AHEAD_BYTES = 8 << 10  # Nearer, and a row's work does not hide the wait for the next row.


def is_uncached(kernel: k.Kernel, processor: Processor) -> bool:
    """Whether its data comes from memory."""
    return kernel.footprint() >= processor.cache_bytes


def prefetched(kernel: k.Kernel, top: Loop, processor: Processor) -> dict[int, tuple[int, int]]:
    """The reads that ask for memory ahead of them: along which axis, and by how many positions.

    For each large buffer it is the leading read in the costliest loop, whose work hides the wait.
    The hardware does better by itself for a run of memory that is hardly computed with.
    """
    if not is_uncached(kernel, processor):
        return {}
    leading: dict[int, tuple[int, int, int, int]] = {}
    for loop in (each for each in top.walk() if not each.inner()):
        cost = sum(kernel.values[at].cost for at in loop.values())
        for at in loop.values():
            op, _, dtype = kernel.values[at]
            if isinstance(op, k.Read) and kernel.span(op.offset) * dtype.itemsize > _NEAR_BYTES:
                assert loop.axis is not None
                found = cost, op.offset.constant, at, loop.axis
                leading[op.buffer] = max(found, leading.get(op.buffer, found))
    ahead, work = {}, sum(x.cost for x in kernel.values if not isinstance(x.op, k.Read))
    for _, _, at, axis in leading.values():
        op, _, dtype = kernel.values[at]
        assert isinstance(op, k.Read)
        step = abs(op.offset.stride(axis))
        block = step * kernel.axes[axis].extent * dtype.itemsize
        if step == 1 and work > 1:
            ahead[at] = axis, _AHEAD_BYTES // dtype.itemsize
        elif step > 1 and len(kernel.grid) > 1 and block <= _BLOCK_BYTES:
            ahead[at] = kernel.grid[-2], 1  # Going down columns: the next block of rows.
    return ahead


def streams(kernel: k.Kernel, lanes: int, processor: Processor) -> bool:
    """Whether its one write should go around the caches, given `lanes` on the grid's last axis."""
    if not (processor.streams and kernel.grid and len(kernel.writes) == 1):
        return False
    ((_, offset, at),), last = kernel.writes, kernel.grid[-1]
    size = kernel.values[at].dtype.itemsize
    if kernel.serial_axes(k.Scan):  # It cannot do the start of a run apart.
        starts = [offset.constant, *(stride for axis, stride in offset.terms if axis != last)]
        if any(each * size % CACHE_LINE for each in starts):
            return False
    return (
        offset.stride(last) == 1
        and lanes * size % CACHE_LINE == 0
        and kernel.axes[last].extent * size >= _SHORTEST_STREAM
        and kernel.span(offset) * size >= _LEAST_STREAMED_BYTES
        and is_uncached(kernel, processor)
    )
