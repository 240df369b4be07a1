"""Finds the tiles of scores that a mask hides wholly, by interval arithmetic at run time.

    where(j <= i, score, -inf)  for i in 0..63, j in 64..127    ->    (-inf, -inf)

It follows any mask that is computed from positions, and from data that is the same for all keys,
such as a length or each query's offset. A float that is unknown, or may be NaN, has NaN for bounds.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from gpudsl.base.dtypes import BOOL, F32, I64, U64, DType, extremes, is_float, is_half
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.floats import float_format
from gpudsl.compiler.schedule.attention import Attention
from gpudsl.compiler.schedule.context import EmitterContext, backward_slice

_SAFE = 1 << 31  # Sums and products of integers up to this size do not wrap in 64 bits.
_ARITHMETIC = {"add", "subtract", "multiply", "negative", "abs", "minimum", "maximum", "cast"}
_DIVISIONS = {"floor_divide", "bitwise_right_shift"}  # Monotone where the divisor is positive.


class Bounds(NamedTuple):
    """The least and the greatest of a value over a tile. Integers are int64, and halves float32."""

    low: Term
    high: Term

    def hull(self, other: "Bounds") -> "Bounds":
        """The bounds of both values together."""
        if self.low.dtype == BOOL:
            return Bounds(self.low & other.low, self.high | other.high)
        return Bounds(self.low.apply("min", other.low), self.high.apply("max", other.high))


def _widened(dtype: DType) -> DType:
    return F32 if is_half(dtype) else dtype if is_float(dtype) or dtype == BOOL else I64


class TileMask:
    """What is certain of a tile of keys, for the queries from `first_row` to `last_row`, included.

    Make it before the loop over the keys. A tile is given by its first and its last key.

    Attributes:
        may_hide: Whether there is any mask that it can follow.
    """

    def __init__(
        self, context: EmitterContext, attn: Attention, first_row: Term, last_row: Term
    ) -> None:
        self._never = context.builder.literal(0, BOOL)
        self._scores = _Intervals(context, attn, attn.score, (first_row, last_row))
        self.may_hide = self._scores.is_bounded
        self._values = self.may_hide and _Intervals(
            context, attn, attn.value, (first_row, last_row)
        )

    def hides(self, first_key: Term, last_key: Term) -> Term:
        """Whether all of the tile's scores are -inf."""
        if not self.may_hide:
            return self._never
        return self._scores.over(first_key, last_key).high == -math.inf

    def has_zero_values(self, first_key: Term, last_key: Term) -> Term:
        """Whether all of its values are 0, so that none can make NaN of a weight of 0."""
        if not (self._values and self._values.is_bounded):
            return self._never
        low, high = self._values.over(first_key, last_key)
        return (low == 0.0) & (high == 0.0)


class _Intervals:
    """The bounds of the kernel's value `root`, over a range of rows, any keys and all columns."""

    def __init__(
        self, context: EmitterContext, attn: Attention, root: int, rows: tuple[Term, Term]
    ) -> None:
        self._context, self._attn, self._root, self._rows = context, attn, root, rows
        self._values = context.kernel.values
        sources, tiled = backward_slice(context.kernel, [root]), {attn.row, attn.key, attn.column}
        self._axes: dict[int | None, set[int]] = {attn.product: {attn.row, attn.key}}
        for value_id in sources:
            op, operands, _ = self._values[value_id]
            own = dict(op.offset.terms) if isinstance(op, k.ADDRESSED) else {}
            self._axes[value_id] = set(own).union(*(self._axes[x] for x in operands)) & tiled
        self._fixed: dict[int, Bounds] = {}  # Of the values that are the same for a whole row.
        known: dict[int, bool] = {}
        followed = {root} if self._is_bounded(root, known) and self._moves(root) else set()
        for value_id in (x for x in reversed(sources) if x in followed):
            if self._moves(value_id):
                operands = self._values[value_id].operands
                followed.update(x for x in operands if self._is_bounded(x, known))
            else:
                self._fixed[value_id] = self._over_rows(value_id)
        self._followed, self.is_bounded = sorted(followed), bool(followed)

    def over(self, first_key: Term, last_key: Term) -> Bounds:
        found = dict(self._fixed)
        for value_id in (x for x in self._followed if x not in self._fixed):
            op, operands, dtype = self._values[value_id]
            if isinstance(op, k.Apply):
                xs = [found.get(x) or self._unknown(self._values[x].dtype) for x in operands]
                found[value_id] = self._apply(op.name, xs, dtype)
            else:
                found[value_id] = self._position(value_id, (first_key, last_key))
        return found[self._root]

    def _moves(self, value_id: int) -> bool:
        return not self._axes[value_id] <= {self._attn.row}

    def _is_bounded(self, value_id: int, known: dict[int, bool]) -> bool:
        """Whether anything can be learnt of a value. `known` keeps the answers so far."""
        op, operands, dtype = self._values[value_id]
        if dtype == U64 or isinstance(op, k.Fold | k.Run):
            return False
        if isinstance(op, k.Position) or not self._moves(value_id):
            return self._attn.column not in self._axes[value_id]
        if not isinstance(op, k.Apply):
            return False
        if value_id not in known:
            has = [self._is_bounded(x, known) for x in operands]
            if op.name == "where":
                known[value_id] = has[0] and any(has[1:])
            elif op.name in ("bitwise_and", "bitwise_or") and dtype == BOOL:
                known[value_id] = any(has)
            else:
                known[value_id] = all(has) and (op.name == "cast" or not is_half(dtype))
        return known[value_id]

    def _at(self, value_id: int, position: dict[int, Term]) -> Term:
        context = self._context
        context.index |= position
        context.compute([value_id])
        return self._applied("cast", [context.terms[value_id]], self._values[value_id].dtype)

    def _over_rows(self, value_id: int) -> Bounds:
        b, row, (first, last) = self._context.builder, self._attn.row, self._rows
        if isinstance(self._values[value_id].op, k.Position):
            return self._position(value_id, (first, last))
        start = self._at(value_id, {row: first})
        if row not in self._axes[value_id]:
            return Bounds(start, start)
        low, high = Accumulator(start), Accumulator(start)
        with b.loop(first + 1, last + 1) as position:
            new = self._at(value_id, {row: position})
            both = Bounds(low.get(), high.get()).hull(Bounds(new, new))
            low.set(both.low)
            high.set(both.high)
        return Bounds(low.get(), high.get())

    def _position(self, value_id: int, keys: tuple[Term, Term]) -> Bounds:
        op = self._values[value_id].op
        assert isinstance(op, k.Position)
        ends = {self._attn.row: self._rows, self._attn.key: keys}
        low, high = (
            {axis: pair[is_high == (op.offset.stride(axis) > 0)] for axis, pair in ends.items()}
            for is_high in (False, True)
        )
        return Bounds(self._at(value_id, low), self._at(value_id, high))

    def _unknown(self, dtype: DType) -> Bounds:
        ends = (math.nan, math.nan) if is_float(dtype) else extremes(dtype)
        return Bounds(*(self._context.builder.literal(x, _widened(dtype)) for x in ends))

    def _applied(self, name: str, operands: Sequence[Term], dtype: DType) -> Term:
        result = self._context.arithmetic.apply(name, operands, dtype)
        return self._context.arithmetic.apply("cast", [result], _widened(dtype))

    def _unless(self, holds: Term, bounds: Bounds, dtype: DType) -> Bounds:
        """`bounds` where a condition `holds`, and elsewhere those of any number of `dtype`."""
        return Bounds(*map(holds.select, bounds, self._unknown(dtype)))

    def _apply(self, name: str, xs: Sequence[Bounds], dtype: DType) -> Bounds:
        a, b, is_logic = xs[0], xs[-1], xs[0].low.dtype == BOOL
        match name:
            case "where":
                sides = zip(xs[1], b, xs[1].hull(b), strict=True)
                return Bounds(*(a.low.select(x, a.high.select(both, y)) for x, y, both in sides))
            case "bitwise_and" if is_logic:
                return Bounds(a.low & b.low, a.high & b.high)
            case "bitwise_or" if is_logic:
                return Bounds(a.low | b.low, a.high | b.high)
            case "bitwise_invert" if is_logic:
                return Bounds(~a.high, ~a.low)
            case "less" if not is_logic:
                return Bounds(a.high < b.low, ~(a.low >= b.high))
            case "less_equal" if not is_logic:
                return Bounds(a.high <= b.low, ~(a.low > b.high))
            case "equal" | "not_equal" if not is_logic:
                same, apart = (
                    (a.low == b.high) & (a.high == b.low),
                    (a.high < b.low) | (a.low > b.high),
                )
                return Bounds(same, ~apart) if name == "equal" else Bounds(apart, ~same)
        if name == "cast" and is_float(dtype):  # Rounding is monotone.
            return Bounds(*(self._applied(name, [x], dtype) for x in a))
        if a.low.dtype == _widened(dtype) == I64 and name in _ARITHMETIC | _DIVISIONS:
            return self._integer(name, xs, dtype)
        return self._at_a_point(name, xs, dtype)

    def _integer(self, name: str, xs: Sequence[Bounds], dtype: DType) -> Bounds:
        """Each of these operations is monotone in each operand, but for `abs` around 0."""
        a, b = xs[0], xs[-1]
        checks = [] if name == "cast" else [(x.low >= -_SAFE) & (x.high <= _SAFE) for x in xs]
        match name:
            case "add":
                bounds = Bounds(a.low + b.low, a.high + b.high)
            case "subtract":
                bounds = Bounds(a.low - b.high, a.high - b.low)
            case "abs":
                least = a.low.apply("max", -a.high).apply("max", 0)
                bounds = Bounds(least, a.high.apply("max", -a.low))
            case _:
                corners = [(x, y) for x in a for y in b] if len(xs) > 1 else [(x,) for x in a]
                results = (self._applied(name, x, I64) for x in corners)
                bounds = reduce(Bounds.hull, (Bounds(x, x) for x in results))
                checks += [b.low > 0] if name in _DIVISIONS else []
        least, greatest = self._unknown(dtype)
        checks.append((bounds.low >= least) & (bounds.high <= greatest))
        return self._unless(reduce(Term.__and__, checks), bounds, dtype)

    def _at_a_point(self, name: str, xs: Sequence[Bounds], dtype: DType) -> Bounds:
        """Any operation has a known result where each of its operands has a single value."""

        def bits(x: Term) -> Term:
            return x.bitcast(float_format(x).bits) if is_float(x.dtype) else x

        if name == "bitcast" or (xs[0].low.dtype == I64 and name != "cast" and dtype != I64):
            return self._unknown(dtype)  # It may depend on the width of its operands.
        points = [(bits(x.low) == bits(x.high)) & (x.low == x.low) for x in xs]
        result = self._applied(name, [x.low for x in xs], dtype)
        return self._unless(reduce(Term.__and__, points), Bounds(result, result), dtype)
