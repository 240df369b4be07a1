"""Maps the elements that a GPU sorts to unsigned keys, which rise in the order asked for.

It uses integer operations alone, since a device that flushes subnormals would find them all equal.
"""

import numpy as np

from gpudsl.base.dtypes import BOOL, U32, U64, is_float
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Builder, Term
from gpudsl.compiler.lower.sort_ops import Order


class Keys:
    """The keys of one order. Elements are handled as their bits, widened to the keys' `dtype`.

    Attributes:
        last: The largest key. It has as many bits as an element.
    """

    def __init__(self, builder: Builder, order: Order) -> None:
        element, self._order, self._builder = order.dtype, order, builder
        self.dtype = U64 if element.itemsize > U32.itemsize else U32
        self.last = (1 << 8 * element.itemsize) - 1
        self._stored = BOOL if element == BOOL else np.dtype(f"u{element.itemsize}")
        self._sign = self.last // 2 + 1
        self._nan = 0 if order.nan_first else self.last
        self._flip = self.last * order.descending ^ self._sign * (element.kind == "i")

    def load(self, access: ir.Access, lanes: int) -> Term:
        """The bits of elements in memory."""
        return self._builder.load(access, self._stored, lanes).convert(self.dtype)

    def stored(self, bits: Term) -> Term:
        """Elements as they are stored."""
        return bits.convert(self._stored)

    def of(self, bits: Term) -> Term:
        """Keys that are equal where elements tie."""
        element, descending, _ = self._order
        if not is_float(element):
            return bits ^ self._flip if self._flip else bits
        magnitude, infinity = bits & self._sign - 1, np.array(np.inf, element).view(self._stored)
        is_low = bits < self._sign if descending else bits >= self._sign
        keys = is_low.select(self._sign - magnitude, magnitude + self._sign)
        return (magnitude > int(infinity)).select(self._nan, keys)

    def is_ambiguous(self, keys: Term) -> Term | None:
        """Whether a key is that of the zeros or of the NaNs. None where no key can be."""
        return (keys == self._sign) | (keys == self._nan) if is_float(self._order.dtype) else None

    def elements(self, keys: Term) -> Term:
        """The bits of the elements whose keys these are, unless those are ambiguous."""
        element, descending, _ = self._order
        if not is_float(element):
            return self.of(keys)
        bits = (keys < self._sign).select(self._sign - keys | self._sign, keys - self._sign)
        return bits ^ self._sign if descending else bits
