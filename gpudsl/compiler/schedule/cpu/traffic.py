"""Chooses prefetches and non-temporal stores for a kernel whose data does not fit the caches."""

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.hardware import CACHE_LINE, Processor

# A buffer this large starts on a cache line, which a scan's non-temporal stores rely on.
_LEAST_STREAMED_BYTES = 256 << 10
_SHORTEST_STREAM = 16 * CACHE_LINE  # The head and the tail of a row use ordinary stores.
_CACHED_BYTES = 1 << 20  # A read that spans no more is not prefetched.
_BLOCK_BYTES = 32 << 10  # Prefetching a larger block of rows was slower than not prefetching.
_PREFETCH_BYTES = 8 << 10  # At a shorter distance, a row's work does not hide the next's latency.
_LEAST_SHARED_ROWS, _LEAST_SHARED_BYTES = 128, 256 << 10  # A smaller matrix stays with one core.
_MEMORY = k.Read | k.Gather | k.Scatter


def is_uncached(kernel: k.Kernel, processor: Processor) -> bool:
    """Whether the kernel touches too much data for the caches to hold."""
    return sum(kernel.working_sets().values()) >= processor.cache_bytes


def crosses_rows(kernel: k.Kernel) -> bool:
    """Whether the grid goes down a column of a matrix that other kernels share among threads.

    However little work that is, each thread should take the rows that are in its own cache.
    """
    if not kernel.grid or (rows := kernel.axes[kernel.grid[0]].extent) < _LEAST_SHARED_ROWS:
        return False
    accesses = [(op.offset, x) for op, _, x in kernel.values if isinstance(op, _MEMORY)]
    accesses += ((write.offset, kernel.values[write.value].dtype) for write in kernel.writes)
    steps = (abs(offset.stride(kernel.grid[0])) * dtype.itemsize for offset, dtype in accesses)
    return any(step >= CACHE_LINE and step * rows >= _LEAST_SHARED_BYTES for step in steps)


def prefetches(kernel: k.Kernel, root: Loop, processor: Processor) -> dict[int, tuple[int, int]]:
    """The reads to prefetch, by value id: along which axis, and how many positions ahead.

    For each large buffer it is the leading read in the costliest loop, whose work hides the
    latency. A contiguous read with hardly any work is better left to the hardware prefetcher.
    """
    if not is_uncached(kernel, processor):
        return _following_rows(kernel, root, processor)
    leading: dict[int, tuple[int, int, int, int]] = {}
    for loop in (nested for nested in root.walk() if not nested.inner()):
        cost = sum(kernel.values[value_id].cost for value_id in loop.values())
        for value_id in loop.values():
            op, _, dtype = kernel.values[value_id]
            if isinstance(op, k.Read) and kernel.span(op.offset) * dtype.itemsize > _CACHED_BYTES:
                assert loop.axis is not None
                candidate = cost, op.offset.constant, value_id, loop.axis
                leading[op.buffer] = max(candidate, leading.get(op.buffer, candidate))
    distances, work = {}, sum(x.cost for x in kernel.values if not isinstance(x.op, k.Read))
    for _, _, value_id, axis in leading.values():
        op, _, dtype = kernel.values[value_id]
        assert isinstance(op, k.Read)
        step = abs(op.offset.stride(axis))
        block = step * kernel.axes[axis].extent * dtype.itemsize
        if step == 1 and work > 1:
            distances[value_id] = axis, _PREFETCH_BYTES // dtype.itemsize
        elif step > 1 and len(kernel.grid) > 1 and block <= _BLOCK_BYTES:
            distances[value_id] = kernel.grid[-2], 1  # Going down columns: the next block of rows.
    return distances


def _following_rows(
    kernel: k.Kernel, root: Loop, processor: Processor
) -> dict[int, tuple[int, int]]:
    """Prefetches for rows of a huge table, since a loop over its rows tends to go in order."""
    found = {}
    for loop in (nested for nested in root.walk() if not nested.inner()):
        for value_id in loop.values():
            op, operands, dtype = kernel.values[value_id]
            if not isinstance(op, k.Gather) or op.offset.stride(loop.axis) != 1:
                continue
            is_huge = op.stride * op.length * dtype.itemsize >= processor.cache_bytes
            if is_huge and loop.axis is not None and kernel.slope(operands[0]) == Affine():
                found[value_id] = loop.axis, _PREFETCH_BYTES // dtype.itemsize
    return found


def is_non_temporal(kernel: k.Kernel, lanes: int, processor: Processor) -> bool:
    """Whether the kernel's one write should bypass the caches, given `lanes` on the last axis."""
    if not (processor.non_temporal_stores and kernel.grid and len(kernel.writes) == 1):
        return False
    if kernel.has_digits_along(kernel.grid[-1]):  # Peeling a head would misalign the vectors.
        return False
    if kernel.is_in_place():  # The line is in the cache already.
        return False
    ((_, offset, value_id),), last = kernel.writes, kernel.grid[-1]
    size = kernel.values[value_id].dtype.itemsize
    if kernel.serial_axes(k.Scan):  # A scan cannot peel a head, so its rows must be aligned.
        starts = [offset.constant, *(stride for axis, stride in offset.terms if axis != last)]
        if any(start * size % CACHE_LINE for start in starts):
            return False
    return (
        offset.stride(last) == 1
        and lanes * size % CACHE_LINE == 0
        and kernel.axes[last].extent * size >= _SHORTEST_STREAM
        and kernel.span(offset) * size >= _LEAST_STREAMED_BYTES
        and is_uncached(kernel, processor)
    )
