"""Reuses OpenCL buffers, and the sub-buffers that have been cut from them.

pyopencl's own pool has no bound, and its buffers cannot be cut. A dropped buffer can be reused at
once, since only commands touch it, and the one in-order queue runs those after its earlier ones.
"""

import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable

import pyopencl as cl

from gpudsl.base.integers import ceil_div
from gpudsl.interpreters.gpu.backlog import Held

# The most that can be idle. Many small buffers cost a runtime more than their bytes.
MOST_BYTES, MOST_BLOCKS = 2 << 30, 1024
_MOST_REGIONS = 1024  # Of one buffer, which may be the workspace of many plans in turn.


class Block:
    """A buffer, with its sub-buffers by their start and size."""

    __slots__ = ("_regions", "buffer", "held")

    def __init__(self, buffer: cl.Buffer) -> None:
        self.buffer, self.held = buffer, Held(buffer.int_ptr, buffer.size)
        self._regions: dict[tuple[int, int], cl.Buffer] = {}

    def region(self, start: int, nbytes: int) -> cl.Buffer:
        """A sub-buffer. It has an exact end, as those of one launch must not overlap."""
        if (found := self._regions.get((start, nbytes))) is None:
            if len(self._regions) >= _MOST_REGIONS:
                self._regions.clear()
            found = self._regions[start, nbytes] = self.buffer.get_sub_region(start, nbytes)
        return found


class Memory:
    """An allocation: the first `nbytes` of a block, which is in use as long as this lives."""

    __slots__ = ("__weakref__", "block", "nbytes")

    def __init__(self, block: Block, nbytes: int) -> None:
        self.block, self.nbytes = block, nbytes


class _Lease(weakref.ref[Memory]):
    """A weak reference to the user of a block. It has no block once the pool has let that go."""

    __slots__ = ("block",)
    block: Block | None


class Pool:
    """Remembers the blocks that it gave out last, up to `capacity` bytes, whether in use or idle.

    Any other block is freed with its `Memory`. So dropping memory runs no Python code, which could
    not take a lock, and in which an exception from a signal handler would be lost.
    """

    def __init__(self, new_buffer: Callable[[int], cl.Buffer], capacity: int) -> None:
        self._new_buffer, self._capacity = new_buffer, min(capacity, MOST_BYTES)
        self._lock = threading.RLock()
        self._leases: OrderedDict[Block, _Lease] = OrderedDict()  # Oldest first.
        self._ended: defaultdict[int, list[_Lease]] = defaultdict(list)  # By the block's size.
        self._nbytes = 0

    def allocate(self, nbytes: int) -> Memory:
        """Memory in an idle block of about that size, or else in a new one."""
        step = 1 << max(8, nbytes.bit_length() - 4)  # Sizes within an eighth share blocks.
        size = ceil_div(nbytes, step) * step
        if size > self._capacity:
            return Memory(Block(self._new_buffer(nbytes)), nbytes)
        with self._lock:
            ended, block = self._ended[size], None
            while ended and block is None:
                block = ended.pop().block
            if block is not None:
                self._leases.move_to_end(block)
                return self._lend(block, nbytes)
        block = Block(self._new_buffer(size))  # It may wait for the device.
        with self._lock:
            while self._leases and (
                self._nbytes + size > self._capacity or len(self._leases) >= MOST_BLOCKS
            ):
                self._forget(next(iter(self._leases)))
            self._nbytes += size
            return self._lend(block, nbytes)

    def free_idle(self) -> bool:
        """Frees the idle blocks, and says whether there were any."""
        with self._lock:
            idle = [block for block, lease in self._leases.items() if lease() is None]
            for block in idle:
                self._forget(block)
            return bool(idle)

    def _lend(self, block: Block, nbytes: int) -> Memory:
        memory = Memory(block, nbytes)
        lease = _Lease(memory, self._ended[block.held.nbytes].append)
        lease.block, self._leases[block] = block, lease
        return memory

    def _forget(self, block: Block) -> None:
        self._leases[block].block = None
        del self._leases[block]
        # Starting again from zero repairs a count that an interrupt has left wrong.
        self._nbytes = self._nbytes - block.held.nbytes if self._leases else 0
