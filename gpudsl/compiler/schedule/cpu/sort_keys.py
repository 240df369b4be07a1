"""Maps the elements that a CPU sorts to signed integer keys, which rise in the order asked for."""

import numpy as np

from gpudsl.base.dtypes import F32, F64, I32, I64, is_float
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Builder, Term
from gpudsl.compiler.lower.sort_ops import Order


class Keys:
    """The keys of one order. Elements are handled as their bits, widened to the keys' `dtype`.

    Attributes:
        lanes: How many keys fill a vector register.
        last: The largest key.
        zero: The key that the two zeros share.
        nan: The key that all NaNs share.
    """

    def __init__(self, builder: Builder, order: Order, vector_bytes: int) -> None:
        element, self._order, self._builder = order.dtype, order, builder
        self.is_float = is_float(element)
        self.dtype = I64 if element.itemsize > I32.itemsize else I32
        self.lanes = vector_bytes // self.dtype.itemsize
        self._stored = np.dtype(f"i{element.itemsize}") if self.is_float else element
        self.last = int(np.iinfo(self.dtype).max)
        self.zero = -order.descending
        self.nan = ~self.last if order.nan_first else self.last
        fills_sign = element.kind == "u" and element.itemsize == self.dtype.itemsize
        self._flip = self.zero ^ (~self.last if fills_sign else 0)
        self._unsigned_bits = (1 << 8 * element.itemsize - 1) - 1
        self._infinity = int(np.array(np.inf, element).view(self._stored)) if self.is_float else 0

    def load(self, access: ir.Access, lanes: int) -> Term:
        """The bits of elements in memory."""
        return self._builder.load(access, self._stored, lanes).convert(self.dtype)

    def elements(self, keys: Term) -> Term:
        """The elements whose `exact` keys these are, as they are stored."""
        return self._monotonic(self._flipped(keys)).convert(self._stored)

    def may_precede(self, bits: Term, limit: Term) -> Term:
        """True wherever an element's key is below `limit`, and seldom elsewhere. It is quick."""
        element, descending, _ = self._order
        if element not in (F32, F64):
            return self.of(bits) < limit
        x, bound = bits.bitcast(element), self.elements(limit).bitcast(element)
        return ~(x <= bound if descending else x >= bound)

    def after(self, key: Term) -> Term:
        """The next key that an element can have, or else the `last`."""
        key = key.apply("min", self.last - 1) + 1
        if not self.is_float:
            return key
        return key + (key == ~self.zero).convert(self.dtype)  # That is the exact key of -0.

    def exact(self, bits: Term) -> Term:
        """Keys that lose no bit. They part the two zeros, and put NaNs at both ends."""
        return self._flipped(self._monotonic(bits))

    def of(self, bits: Term) -> Term:
        """Keys that are equal where elements tie. All but those of -0 and NaN are `exact`."""
        if not self.is_float:
            return self.exact(bits)
        keys = self.is_negative_zero(bits).select(self.zero, self.exact(bits))
        return self.is_nan(self.magnitude(bits)).select(self.nan, keys)

    def magnitude(self, bits: Term) -> Term:
        """The bits of floats, without their signs."""
        return bits & self._unsigned_bits

    def is_nan(self, magnitude: Term) -> Term:
        """Whether floats of this `magnitude` are NaN."""
        return magnitude > self._infinity

    def is_negative_zero(self, bits: Term) -> Term:
        """Whether floats are -0, whose bits are less than those of any other."""
        return bits == ~self._unsigned_bits

    def _monotonic(self, bits: Term) -> Term:
        """Inverts the magnitudes of negative floats. It is its own inverse."""
        if not self.is_float:
            return bits
        return bits ^ (bits >> 8 * self.dtype.itemsize - 1) & self._unsigned_bits

    def _flipped(self, x: Term) -> Term:
        return x ^ self._flip if self._flip else x
