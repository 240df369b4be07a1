"""Allocates outputs and workspaces. Large blocks are pooled, since fresh pages fault in slowly."""

import ctypes
import math

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import DType
from gpudsl.compiler.hardware import Limits
from gpudsl.graph.graph import Shape

_LEAST_POOLED = 64 << 10  # malloc reuses anything smaller by itself.
_MOST_IDLE_BYTES, _MOST_IDLE_BLOCKS = 512 << 20, 64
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


class Pool:
    """Idle blocks, oldest first. It takes no lock, since blocks come back from finalisers."""

    def __init__(self) -> None:
        self._idle: dict[int, Block] = {}

    @property
    def idle_bytes(self) -> int:
        """The total size of the idle blocks."""
        return sum(block.size for block in self._idle.copy().values())

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """An array whose block returns to the pool once it and every view of it are gone."""
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_POOLED:
            return np.empty(shape, dtype)
        return np.asarray(_Lease(self, self._take(size), size)).view(dtype).reshape(shape)

    def _take(self, size: int) -> Block:
        # Sizes within an eighth of each other share blocks.
        granularity = 1 << (size.bit_length() - 4)
        size = -(-size // granularity) * granularity
        for key, block in reversed(self._idle.copy().items()):
            if block.size == size and self._idle.pop(key, None) is block:
                return block
        try:
            return Block(size)
        except (MemoryError, ValueError):
            self._idle.clear()
        try:
            return Block(size)
        except ValueError as error:  # NumPy raises this for a size that no machine has.
            raise MemoryError(str(error)) from None

    def release(self, block: Block) -> None:
        """Keeps `block` for reuse, and frees the oldest blocks if the pool is over its limit."""
        if block.size <= _MOST_IDLE_BYTES:
            self._idle[block.address] = block
        for key in self._idle.copy():
            if len(self._idle) <= _MOST_IDLE_BLOCKS and self.idle_bytes <= _MOST_IDLE_BYTES:
                break
            self._idle.pop(key, None)


class _Lease:
    """The base object of a pooled array. Its finaliser returns the block to the pool."""

    __slots__ = ("__array_interface__", "_block", "_pool")

    def __init__(self, pool: Pool, block: Block, size: int) -> None:
        self._pool, self._block = pool, block
        data = (block.address, False)
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}

    def __del__(self) -> None:
        self._pool.release(self._block)


POOL = Pool()
