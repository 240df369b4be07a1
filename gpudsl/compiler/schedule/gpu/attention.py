"""The GPU's attention specialist: flash attention, an online softmax between two tiled products.

A block owns a tile of queries, and visits the keys a tile at a time. Its 16 x 16 threads each score
a few queries against a few keys, all-reduce each query's maximum and total weight, and pass the
weights through shared memory to the product with the values. The running result is always
normalised: it is a weighted mean of values, which cannot overflow.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CodegenTarget, DeviceSpec
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.floats import at_least
from gpudsl.compiler.schedule.attention import (
    RUN,
    Attention,
    attention_specialists,
    key_runs,
    merge_runs,
    running_max,
    softmax_weight,
)
from gpudsl.compiler.schedule.attention_pattern import Heads
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES
from gpudsl.compiler.schedule.gpu.k_tiles import KTile, KTileContext
from gpudsl.compiler.schedule.interface import Specialist

_SIDE = 16  # A block is a square of threads.
_SHARED_BYTES = 30 << 10  # The most that its tiles take.


def heads_for(spec: DeviceSpec) -> Heads | None:
    """The shapes of attention that the specialist takes on a device, or None if it does not fit."""
    fits = spec.most_threads >= _SIDE**2 and spec.shared_bytes >= _SHARED_BYTES
    return Heads(widest_bytes=1 << 10, fewest_rows=_SIDE) if fits else None


def emit_attention(kernel: k.Kernel, target: CodegenTarget) -> ir.Routine | None:
    """The routine for a kernel built around an attention, or None for any other."""
    attn = Attention.find(kernel)
    return attn and _Attention(kernel, target, attn).finish("attention")


class _Softmax(NamedTuple):
    """The state of the online softmax of a thread's queries, over some of the keys."""

    maximum: Accumulator
    total: Accumulator
    means: list[Accumulator]


class _Attention(KTileContext):
    """A thread has `height` queries, from `row` on, as the lanes of its scores."""

    depth = _SIDE

    def __init__(self, kernel: k.Kernel, target: CodegenTarget, attn: Attention) -> None:
        super().__init__(kernel, target, _SIDE**2)
        self.attn, self.dtype = attn, kernel.values[attn.result].dtype
        self.height = ACCESS_BYTES // self.dtype.itemsize
        self.side = _SIDE * self.height
        self.width = self.height * (1 if kernel.axes[attn.column].extent <= self.side else 2)
        self.layout = f"{self.side} queries, {self.side} keys and {_SIDE * self.width} columns"
        down, self.member = self.divmod(self.thread, _SIDE)
        self.row = down * self.height

        axes = attn.column, attn.key
        self.values = self.k_tile("b", attn.value, axes, _SIDE * self.width, k_inner=False)
        pitch = self.side + self.height
        memory = self.shared("weights", self.dtype, self.side * pitch)
        self.weights = KTile(attn.result, attn.row, attn.key, self.side, False, memory, 1, pitch)
        self.partials = self.weights._replace(memory=self.shared("a", self.dtype, _SIDE * pitch))
        with self.tile_loop({attn.row: self.side, attn.column: self.values.size}) as self.origin:
            runs = key_runs(kernel.axes[attn.key].extent)
            maximum, total, means = self.attend(0, self.extent(attn.key), runs)
            self.finish_rows(means, maximum.get(), total.get())

    def filled(self, value: float, lanes: int) -> Accumulator:
        return Accumulator(self.builder.literal(value, self.dtype, lanes))

    def attend(self, start: Term | int, stop: Term, runs: list[int]) -> _Softmax:
        """The softmax over a range of keys, which is cut into nested `runs`."""
        lowest = float(np.finfo(self.dtype).min)
        maximum, total = self.filled(lowest, self.height), self.filled(0.0, self.height)
        means = [self.filled(0.0, self.width) for _ in range(self.height)]
        state = _Softmax(maximum, total, means)
        if not runs:
            self.add_tiles(state, start, stop)
            return state
        with self.builder.loop(start, stop, runs[0], entered=True) as first:
            run = self.attend(first, (first + runs[0]).apply("min", stop), runs[1:])
            top, weight, old_share, share = merge_runs(
                (maximum.get(), total.get()), (run.maximum.get(), run.total.get())
            )
            maximum.set(top)
            total.set(weight)
            for lane, (mean, new) in enumerate(zip(means, run.means, strict=True)):
                mean.set(
                    mean.get().mad(old_share.extract(lane, 1), new.get() * share.extract(lane, 1))
                )
        return state

    def add_tiles(self, state: _Softmax, start: Term | int, stop: Term) -> None:
        (maximum, total, means), key = state, self.attn.key
        with self.builder.loop(start, stop, self.side, entered=True) as self.origin[key]:
            scores = self.scores(self.products())
            new_maximum = self.all_reduce(running_max, reduce(running_max, scores, maximum.get()))
            weights = [softmax_weight(score, new_maximum) for score in scores]
            earlier = total.get() * softmax_weight(maximum.get(), new_maximum)
            new_total = earlier + self.all_reduce(operator.add, reduce(operator.add, weights))
            scale = new_total.like(1.0) / at_least(new_total, 0.5)  # The total is 0, or at least 1.
            maximum.set(new_maximum)
            total.set(new_total)
            for lane, exponential in enumerate(weights):
                self.put(self.weights, self.member * self.height + lane, exponential * scale)
            for lane, (mean, new) in enumerate(zip(means, self.weighted_values(), strict=True)):
                mean.set(mean.get().mad((earlier * scale).extract(lane, 1), new.get()))

    def put(self, tile: KTile, term: Term, rows: Term) -> None:
        access = self.shared_access(tile.memory, tile.offset(self.row, term))
        self.builder.store(access, rows)

    def add_outer(self, sums: list[Accumulator], factors: Term, vector: Term) -> None:
        for lane, total in enumerate(sums):
            total.set(factors.extract(lane, 1).mad(vector, total.get()))

    def products(self) -> list[Accumulator]:
        """For each of this thread's keys, its dot products with this thread's queries."""
        depth = self.attn.depth
        if depth is not None and self.kernel.axes[depth].extent <= RUN:
            return self.partial_products(0, self.extent(depth))
        sums = [self.filled(0.0, self.height) for _ in range(self.height)]
        if depth is not None:
            with self.builder.loop(0, self.extent(depth), RUN, entered=True) as first:
                run = self.partial_products(first, (first + RUN).apply("min", self.extent(depth)))
                for total, part in zip(sums, run, strict=True):
                    total.set(total.get() + part.get())
        return sums

    def partial_products(self, start: Term | int, stop: Term) -> list[Accumulator]:
        b, attn = self.builder, self.attn
        row, key, left, right, depth = attn.row, attn.key, attn.left, attn.right, attn.depth
        assert left is not None
        assert right is not None
        assert depth is not None
        sums = [self.filled(0.0, self.height) for _ in range(self.height)]
        queries = self.k_tile("a", left, (row, depth), self.side, k_inner=False)
        keys = self.k_tile("b", right, (key, depth), self.side, k_inner=False)
        with b.loop(start, stop, self.depth, entered=True) as first:
            self.publish(self.fetch(queries, first, stop) + self.fetch(keys, first, stop))
            with b.loop(0, self.depth) as term:
                factors = self.load_row(keys, self.member * self.height, term, self.height)
                vector = self.load_row(queries, self.row, term, self.height)
                self.add_outer(sums, factors, vector)
        return sums

    def scores(self, products: list[Accumulator]) -> list[Term]:
        """Turns dot products into scores. Those of keys out of bounds are -inf."""
        attn, scores = self.attn, []
        first, rows = self.origin[attn.row] + self.row, self.extent(attn.row)
        for lane, product in enumerate(products):
            self.index[attn.key] = self.origin[attn.key] + self.member * self.height + lane
            scores.append(self.filled(-math.inf, self.height))
            with (
                self.builder.when((first < rows) & (self.index[attn.key] < self.extent(attn.key))),
                self.vectorised(attn.row, first, rows, self.height),
            ):
                if attn.product is not None:
                    self.terms[attn.product] = product.get()
                self.compute([attn.score])
                scores[-1].set(self.terms[attn.score])
        return [score.get() for score in scores]

    def all_reduce(self, merge: Callable[[Term, Term], Term], own: Term) -> Term:
        """`own`, merged over the threads that have the same queries."""
        self.barrier()
        self.put(self.partials, self.member, own)
        self.barrier()
        b = self.builder
        merged = Accumulator(self.load_row(self.partials, self.row, b.literal(0), self.height))
        with b.loop(1, b.size("members", _SIDE)) as member:  # Unrolled, it spills registers.
            so_far = merged.get()
            merged.set(merge(so_far, self.load_row(self.partials, self.row, member, self.height)))
        return merged.get()

    def weighted_values(self) -> list[Accumulator]:
        """For each of this thread's queries, the weighted sum of this tile's values."""
        b, start = self.builder, self.origin[self.attn.key]
        stop = (start + self.side).apply("min", self.extent(self.attn.key))
        sums = [self.filled(0.0, self.width) for _ in range(self.height)]
        with b.loop(start, stop, self.depth, entered=True) as first:
            self.publish(self.fetch(self.values, first, stop))
            with b.loop(0, self.depth) as term:
                factors = self.load_row(self.weights, self.row, first - start + term, self.height)
                vector = self.load_row(self.values, self.member * self.width, term, self.width)
                self.add_outer(sums, factors, vector)
        return sums

    def finish_rows(self, means: list[Accumulator], maximum: Term, total: Term) -> None:
        attn = self.attn
        first = self.origin[attn.column] + self.member * self.width
        for lane, mean in enumerate(means):
            result = attn.final_result(mean.get(), maximum.extract(lane, 1), total.extract(lane, 1))
            row = self.origin[attn.row] + self.row + lane
            self.write_fragment(attn.result, {attn.row: row, attn.column: first}, result)


def specialists(target: CodegenTarget) -> list[Specialist[ir.Routine]]:
    """The attention specialists of a device, if it has room for any head."""
    heads = heads_for(target.spec)
    return [*attention_specialists(heads, partial(emit_attention, target=target))] if heads else []
