"""The arrays that a bundle's functions hold: one copy of each, however many traces capture it."""

import contextlib
import weakref
from collections.abc import Hashable, Iterator

import numpy as np

from gpudsl.aot.archives import LEAST_MAPPED_BYTES
from gpudsl.base.casting import Array
from gpudsl.base.dtypes import U8
from gpudsl.graph import node
from gpudsl.graph.node import HostData, Node, Source
from gpudsl.runtime.residents import on_host
from gpudsl.tensor.operands import SNAPSHOT, constant_node

_BITS = {1: "u1", 2: "u2", 4: "u4", 8: "u8"}  # Compared as these, -0.0 is not 0.0, and NaN is NaN.
_SAMPLES = 256  # About so many elements of an array are in its key.
_CHUNK_BYTES = 1 << 20  # Comparing so many at a time stays in the cache, and may stop early.


class Weights:
    """A pool of arrays, by content.

    A tensor never changes, so it is found again by identity. A NumPy array may have changed since
    its last use, so it is compared with the copy here. Neither is copied or hashed a second time.
    """

    def __init__(self) -> None:
        self._arrays: list[Array] = []  # As bytes.
        self._by_sample: dict[Hashable, list[int]] = {}
        self._by_source = weakref.WeakKeyDictionary[Source, int]()

    def __getitem__(self, number: int) -> memoryview:
        return self._arrays[number].data

    def add(self, source: Source) -> int:
        """The number of the array with the elements of `source`."""
        if source not in self._by_source:
            is_download = not isinstance(source, HostData)  # Host data may have been lent.
            self._by_source[source] = self.intern(on_host(source, copy=False), owned=is_download)
        return self._by_source[source]

    def intern(self, array: Array, *, owned: bool) -> int:
        """The number of the array with these bits. A new one is copied, unless it is `owned`."""
        bits = np.atleast_1d(array).view(_BITS.get(array.itemsize, f"V{array.itemsize}"))
        sample = bits.flat[:: bits.size // _SAMPLES | 1].tobytes()
        similar = self._by_sample.setdefault((bits.dtype, bits.size, sample), [])
        for number in similar:
            if _are_equal(bits, self._arrays[number].view(bits.dtype).reshape(bits.shape)):
                return number
        self._arrays.append((bits if owned else bits.copy("C")).reshape(-1).view(U8))
        self._arrays[-1].flags.writeable = False
        similar.append(len(self._arrays) - 1)
        return similar[-1]

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Within this block, an array that becomes a tensor is a view of its copy here."""
        token = SNAPSHOT.set(self._snapshot)
        try:
            yield
        finally:
            SNAPSHOT.reset(token)

    def _snapshot(self, array: Array) -> Node:
        """A large array that is a transpose, such as `table.T`, shares the copy of the original."""
        if not (array.ndim and array.size):
            return constant_node(array.copy("C"))
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        is_transpose = not array.flags.c_contiguous and array.transpose(order).flags.c_contiguous
        if is_transpose and array.nbytes >= LEAST_MAPPED_BYTES:
            original = self._snapshot(array.transpose(order))
            return node.transpose(original, tuple(map(order.index, range(array.ndim))))
        number = self.intern(array, owned=False)
        source = HostData(self._arrays[number].view(array.dtype).reshape(array.shape))
        self._by_source[source] = number
        return node.leaf(source)


def _are_equal(a: Array, b: Array) -> bool:
    rows = max(1, len(a) * _CHUNK_BYTES // max(a.nbytes, 1))
    chunks = (slice(start, start + rows) for start in range(0, len(a), rows))
    return all(np.array_equal(a[chunk], b[chunk]) for chunk in chunks)
