"""The attention specialist: an online softmax between two tiled products.

A block owns a tile of queries, and meets the keys a tile at a time. Its 16 x 16 threads each score
a few queries against a few keys, agree on each query's largest score and total weight, and pass
the weights through shared memory to the product with the values. The result so far is always a
weighted mean of values, which cannot overflow.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.functions import at_least
from gpudsl.compiler.schedule.attention import (
    Attention,
    Heads,
    find_attention,
    larger,
    settled,
    weight,
)
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES, CodegenTarget
from gpudsl.compiler.schedule.gpu.k_tiles import KTileContext, Slab

_SIDE = 16
_SHARED_BYTES = 30 << 10


def heads_for(profile: DeviceSpec) -> Heads | None:
    """The attentions that a device has room for."""
    fits = profile.most_threads >= _SIDE**2 and profile.shared_bytes >= _SHARED_BYTES
    return Heads(widest_bytes=1 << 10, fewest_rows=_SIDE) if fits else None


def emit_attention(kernel: k.Kernel, target: CodegenTarget) -> ir.Routine | None:
    """The routine for a kernel built around an attention, or None for any other."""
    found = find_attention(kernel)
    return found and _Attention(kernel, target, found).finish("attention")


class _Attention(KTileContext):
    """A thread has `height` queries, from `row` on, as the lanes of its scores."""

    depth = _SIDE

    def __init__(self, kernel: k.Kernel, target: CodegenTarget, found: Attention) -> None:
        super().__init__(kernel, target, _SIDE**2)
        self.found, self.dtype = found, kernel.values[found.at].dtype
        self.height = ACCESS_BYTES // self.dtype.itemsize
        self.side = _SIDE * self.height
        self.width = self.height * (1 if kernel.axes[found.column].extent <= self.side else 2)
        self.layout = f"{self.side} queries, {self.side} keys and {_SIDE * self.width} columns"
        down, self.member = self.split(self.thread, _SIDE)
        self.row = down * self.height

        axes = found.column, found.key
        self.values = self.slab("b", found.value, axes, _SIDE * self.width, terms_adjacent=False)
        pitch = self.side + self.height
        memory = self.shared("weights", self.dtype, self.side * pitch)
        self.weights = Slab(found.at, found.row, found.key, self.side, False, memory, 1, pitch)
        self.parts = self.weights._replace(memory=self.shared("a", self.dtype, _SIDE * pitch))
        with self.tiles({found.row: self.side, found.column: self.values.size}) as self.corner:
            self.block()

    def filled(self, value: float, lanes: int) -> Accumulator:
        return Accumulator(self.builder.literal(value, self.dtype).spread(lanes))

    def block(self) -> None:
        key, lowest = self.found.key, float(np.finfo(self.dtype).min)
        top, total = self.filled(lowest, self.height), self.filled(0.0, self.height)
        means = [self.filled(0.0, self.width) for _ in range(self.height)]
        with self.builder.loop(0, self.extent(key), self.side, entered=True) as self.corner[key]:
            scores = self.scores(self.products())
            highest = self.agreed(larger, reduce(larger, scores, top.get()))
            weights = [weight(each, highest) for each in scores]
            earlier = total.get() * weight(top.get(), highest)
            whole = earlier + self.agreed(operator.add, reduce(operator.add, weights))
            share = whole.like(1.0) / at_least(whole, 0.5)  # It is 1 or more, unless it is 0.
            top.set(highest)
            total.set(whole)
            for at, each in enumerate(weights):
                self.put(self.weights, self.member * self.height + at, each * share)
            for at, (mean, new) in enumerate(zip(means, self.weighted_values(), strict=True)):
                mean.set(mean.get().mad((earlier * share).part(at, 1), new.get()))
        self.finish_rows(means, top.get(), total.get())

    def put(self, slab: Slab, term: Term, rows: Term) -> None:
        place = self.place(slab.memory, slab.offset(self.row, term))
        self.builder.emit(ir.Store(place, rows.operand))

    def add_outer(self, sums: list[Accumulator], factors: Term, vector: Term) -> None:
        for at, total in enumerate(sums):
            total.set(factors.part(at, 1).mad(vector, total.get()))

    def products(self) -> list[Accumulator]:
        """For each of this thread's keys, with its queries."""
        b, (_, _, _, row, _, key, _, _, left, right, depth) = self.builder, self.found
        sums = [self.filled(0.0, self.height) for _ in range(self.height)]
        if left is None or right is None or depth is None:
            return sums
        queries = self.slab("a", left, (row, depth), self.side, terms_adjacent=False)
        keys = self.slab("b", right, (key, depth), self.side, terms_adjacent=False)
        stop = self.extent(depth)
        with b.loop(0, stop, self.depth, entered=True) as first:
            self.publish(self.fetch(queries, first, stop) + self.fetch(keys, first, stop))
            with b.loop(0, self.depth) as term:
                factors = self.across(keys, self.member * self.height, term, self.height)
                self.add_outer(sums, factors, self.across(queries, self.row, term, self.height))
        return sums

    def scores(self, products: list[Accumulator]) -> list[Term]:
        """Those of keys past the last are -inf."""
        found, scores = self.found, []
        first, rows = self.corner[found.row] + self.row, self.extent(found.row)
        for at, product in enumerate(products):
            self.index[found.key] = self.corner[found.key] + self.member * self.height + at
            scores.append(self.filled(-math.inf, self.height))
            with (
                self.builder.when(
                    (first < rows) & (self.index[found.key] < self.extent(found.key))
                ),
                self.lanes(found.row, first, rows, self.height),
            ):
                if found.product is not None:
                    self.terms[found.product] = product.get()
                self.compute([found.score])
                scores[-1].set(self.terms[found.score])
        return [each.get() for each in scores]

    def agreed(self, merge: Callable[[Term, Term], Term], own: Term) -> Term:
        """`own`, merged among the threads that have the same queries."""
        self.barrier()
        self.put(self.parts, self.member, own)
        self.barrier()
        b = self.builder
        whole = Accumulator(self.across(self.parts, self.row, b.literal(0), self.height))
        with b.loop(1, b.size("members", _SIDE)) as member:  # Unrolled, it spills registers.
            whole.set(merge(whole.get(), self.across(self.parts, self.row, member, self.height)))
        return whole.get()

    def weighted_values(self) -> list[Accumulator]:
        """For each of this thread's queries, over the keys of this tile."""
        b, start = self.builder, self.corner[self.found.key]
        stop = (start + self.side).apply("min", self.extent(self.found.key))
        sums = [self.filled(0.0, self.width) for _ in range(self.height)]
        with b.loop(start, stop, self.depth, entered=True) as first:
            self.publish(self.fetch(self.values, first, stop))
            with b.loop(0, self.depth) as term:
                factors = self.across(self.weights, self.row, first - start + term, self.height)
                vector = self.across(self.values, self.member * self.width, term, self.width)
                self.add_outer(sums, factors, vector)
        return sums

    def finish_rows(self, means: list[Accumulator], top: Term, total: Term) -> None:
        found = self.found
        first = self.corner[found.column] + self.member * self.width
        for at, mean in enumerate(means):
            result = settled(found, mean.get(), top.part(at, 1), total.part(at, 1))
            row = self.corner[found.row] + self.row + at
            self.write_piece(found.at, {found.row: row, found.column: first}, result)
