"""Allocates outputs and workspaces. Large blocks are pooled, since fresh pages fault in slowly."""

import ctypes
import math
import weakref
from collections.abc import Callable

import numpy as np

from gpudsl.base import idle_memory, signals
from gpudsl.base.casting import Array
from gpudsl.base.dtypes import DType
from gpudsl.compiler.hardware import Limits
from gpudsl.graph.graph import Shape

_LEAST_POOLED = 64 << 10  # malloc reuses anything smaller by itself.
_MOST_BYTES, _MOST_BLOCKS = 512 << 20, 64
_DATA, _word_at = object.__basicsize__, ctypes.c_size_t.from_address


def address_of(x: Array) -> int:
    """Like `x.ctypes.data`, in a tenth of the time. NumPy's ABI puts it first in the object."""
    return _word_at(id(x) + _DATA).value


class Block:
    """Aligned memory."""

    __slots__ = ("_memory", "address", "size")

    def __init__(self, size: int) -> None:
        self._memory = np.empty(size + Limits.alignment, np.uint8)
        self.address: int = -(-self._memory.ctypes.data // Limits.alignment) * Limits.alignment
        self.size = size


class _Lease:
    """The base object of a pooled array, which lives as long as any view of that does."""

    __slots__ = ("__array_interface__", "__weakref__", "block", "pool")

    def __init__(self, pool: "Pool", block: Block, size: int) -> None:
        self.pool, self.block = pool, block
        data = (block.address, False)
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}


class _ReturningLease(_Lease):
    """The lease of a block for which the pool has no room yet. Its finaliser makes room."""

    __slots__ = ()

    def __del__(self) -> None:
        self.pool.release(self.block)


class Pool:
    """Blocks, oldest first, each with a weak reference to its lease. One with no lease is idle.

    A block thus usually returns without a finaliser, in which Python would drop an exception from
    a signal handler. The pool takes no lock, since the other blocks do come back from finalisers.
    """

    def __init__(self) -> None:
        self._blocks: dict[Block, Callable[[], _Lease | None]] = {}

    @property
    def idle_bytes(self) -> int:
        """The total size of the idle blocks."""
        return sum(block.size for block, lease in self._blocks.copy().items() if not lease())

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """An array whose block returns to the pool once it and every view of it are gone."""
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_POOLED:
            return np.empty(shape, dtype)
        block = self._take(size)
        if self._has_room(block):
            self._blocks[block] = weakref.ref(lease := _Lease(self, block, size))
        else:
            lease = _ReturningLease(self, block, size)
        return np.asarray(lease).view(dtype).reshape(shape)

    def _has_room(self, block: Block) -> bool:
        sizes = [block.size, *(other.size for other in self._blocks.copy())]
        return len(sizes) <= _MOST_BLOCKS and sum(sizes) <= _MOST_BYTES

    def _take(self, size: int) -> Block:
        # Sizes within an eighth of each other share blocks.
        granularity = 1 << (size.bit_length() - 4)
        size = -(-size // granularity) * granularity
        for block, lease in reversed(self._blocks.copy().items()):
            if block.size == size and not lease() and self._blocks.pop(block, None) is lease:
                return block
        try:
            return idle_memory.with_room(Block, size)
        except ValueError as error:  # NumPy raises this for a size that no machine has.
            signals.reraise(error)
            raise MemoryError(str(error)) from None

    def free_idle(self) -> bool:
        """Frees the idle blocks, and says whether there were any."""
        idle = [block for block, lease in self._blocks.copy().items() if not lease()]
        for block in idle:
            self._blocks.pop(block, None)
        return bool(idle)

    def release(self, block: Block) -> None:
        """Keeps `block` for reuse in place of the oldest, which go once they have no lease."""
        if block.size <= _MOST_BYTES:
            for oldest in self._blocks.copy():
                if self._has_room(block):
                    break
                self._blocks.pop(oldest, None)
            self._blocks[block] = lambda: None


POOL = Pool()
idle_memory.POOLS["llvm"] = POOL.free_idle
