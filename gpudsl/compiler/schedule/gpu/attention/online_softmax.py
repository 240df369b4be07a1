"""What the GPU's attention kernels share: the loop over tiles of keys, and the online softmax.

A block owns a tile of queries, and visits the keys a tile at a time. The running result is always
normalised: it is a weighted mean of values, which cannot overflow.

Tiles that a mask hides are skipped. Their weights are 0, but 0 times an infinite or NaN value is
NaN. So a block first looks through the values of those tiles, and skips only if all are finite.
It need not look where the values are masked to 0 as well, as the empty slots of a cache are.
"""

import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from gpudsl.base.dtypes import F32, U32, is_half
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.exponentials import scaled_exp
from gpudsl.compiler.loops.floats import at_least
from gpudsl.compiler.schedule.attention import (
    Attention,
    key_runs,
    merge_runs,
    normaliser,
    running_max,
    softmax_weight,
)
from gpudsl.compiler.schedule.attention_masks import TileMask
from gpudsl.compiler.schedule.gpu.attention.lowering import is_partial
from gpudsl.compiler.schedule.gpu.combine import combine
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES
from gpudsl.compiler.schedule.gpu.k_tiles import KTileContext

Merge: TypeAlias = Callable[[Term, Term], Term]
Point: TypeAlias = dict[int, Term]  # A position on each of some axes.

_RECIPROCAL_SEED = 0x7EF311C7  # Less a float32's bits, it gives its reciprocal within 5.1%.


class Softmax(NamedTuple):
    """The state of the online softmax of a thread's queries, over some of the keys.

    `maximum` and `total` have a lane for each query, and `means` a list of vectors of columns.
    All totals have the constant factor of `scaled_exp`, so only their ratios mean anything.
    """

    maximum: Accumulator
    total: Accumulator
    means: list[list[Accumulator]]


def reciprocal(total: Term) -> Term:
    """`normaliser`, by Newton's method in float32. A division is a call, which takes registers."""
    if total.dtype != F32:
        return normaliser(total)
    x = at_least(total, 0.5)
    y = (_RECIPROCAL_SEED - x.bitcast(U32)).bitcast(F32)
    for _ in range(3):
        y = y.mad((-x).mad(y, 1.0), y)
    return y


def half_behind(kernel: k.Kernel, value_id: int) -> int | None:
    """The half float of which a value is the cast, if there is one."""
    op, operands, _ = kernel.values[value_id]
    is_widened = op == k.Apply("cast") and is_half(kernel.values[operands[0]].dtype)
    return operands[0] if is_widened else None


class OnlineSoftmax(KTileContext):
    """Subclasses divide a tile's work among the threads. They set the sizes below.

    Attributes:
        sizes: A tile's length along the queries, the keys and the columns, and maybe the depth.
        height: How many queries a thread has.
        vectors: How many vectors of columns it has for each, and their lanes.
        resident: How many blocks a unit should have registers for.
        runs: The lengths of the nested runs of keys. Each keeps another set of means.
    """

    name: ClassVar[str]
    sizes: dict[int, int]
    height: int
    vectors: tuple[int, int]
    resident = 1

    def __init__(
        self, kernel: k.Kernel, target: CodegenTarget, attn: Attention, threads: int
    ) -> None:
        super().__init__(kernel, target, threads)
        self.attn, self.dtype = attn, kernel.values[attn.result].dtype
        self.runs = key_runs(kernel.axes[attn.key].extent)
        self._skips: Callable[[Term], Term] | None = None

    @classmethod
    @abstractmethod
    def accepts(cls, kernel: k.Kernel, target: CodegenTarget, attn: Attention) -> bool:
        """Whether this emitter suits the attention and the device."""

    @abstractmethod
    def add_tile(self, state: Softmax, first: Term, following: Term, stop: Term) -> None:
        """Takes in the keys from `first`. The next tile is at `following`, if below `stop`."""

    @abstractmethod
    def all_reduce(self, merge: Merge, own: Term) -> Term:
        """`own`, merged over the threads that share a softmax."""

    @abstractmethod
    def finish_rows(self, state: Softmax) -> None:
        """Runs the epilogue on the results."""

    def load_queries(self) -> None:
        """Does the work that serves all the keys."""

    def begin_run(self, first: Term) -> None:
        """Prepares for the first call of `add_tile` in a loop."""

    def routine(self) -> ir.Routine:
        """Emits the kernel."""
        attn, sizes = self.attn, self.sizes
        rows, keys, columns = (sizes[axis] for axis in (attn.row, attn.key, attn.column))
        self.layout = f"{rows} queries, {keys} keys and {columns} columns"
        with self.tile_loop({attn.row: rows, attn.column: columns}) as self.origin:
            # Under a causal mask the last queries have the most work, so they start first.
            last = (self.extent(attn.row) - 1) & -rows
            self.origin[attn.row] = last - self.origin[attn.row]
            self._skips = self._find_skips()
            self.load_queries()
            self.finish_rows(
                self._attend(self.builder.literal(0), self.extent(attn.key), self.runs)
            )
        return self.finish(self.name)._replace(resident=self.resident)

    @contextmanager
    def grid_stride_loop(self, count: int, per_block: int = 1) -> Iterator[tuple[Term, Term]]:
        """Makes `tile_loop` give each task a block of its own, if the device allows that many."""
        is_looped = count > self.target.spec.most_blocks
        with (super().grid_stride_loop if is_looped else self.block_each)(
            count, per_block
        ) as tasks:
            yield tasks

    def filled(self, value: float, lanes: int) -> Accumulator:
        """An accumulator of the result's dtype."""
        return Accumulator(self.builder.literal(value, self.dtype, lanes))

    def is_ragged(self, axis: int) -> bool:
        """Whether a tile may reach past the end of an axis."""
        return not self.kernel.axes[axis].is_multiple_of(self.sizes[axis])

    def bounded(self, value_id: int, at: Point, axis: int, lanes: int, fill: float = 0.0) -> Term:
        """A value for `lanes` positions along `axis`, with `fill` past the ends. It has no branch.

        Queries past the end are dropped later, so they repeat the last ones instead.
        """
        b, tests = self.builder, []
        for own, position in at.items():
            self.index[own], count = position, lanes if own == axis else 1
            if self.is_ragged(own):
                stop = self.extent(own)
                self.index[own] = position.apply("min", (stop - 1) & -count)
                extent, _, _, _, limit = self.kernel.axes[own]
                is_whole = count == 1 or not (limit or extent % count)
                each = position if is_whole else position + b.ramp(count, b.index)
                tests += [each < stop] if own != self.attn.row else []
        with self.vectorised(axis, self.index[axis], self.extent(axis), lanes):
            self.compute([value_id])
        term = self.terms[value_id].splat(lanes)
        other = b.literal(fill, term.dtype) if fill else self.zero(term.dtype)
        return reduce(operator.and_, tests).select(term, other) if tests else term

    def widened(self, value_id: int, at: Point, axis: int, lanes: int) -> Term:
        """Like `bounded`. But halves are widened last, so that fewer words are selected."""
        half = half_behind(self.kernel, value_id)
        term = self.bounded(value_id if half is None else half, at, axis, lanes)
        return self.arithmetic.apply("cast", [term], self.dtype)

    def lanes_for(self, value_id: int) -> int:
        """How many elements of a value one load gives."""
        half = half_behind(self.kernel, value_id)
        return ACCESS_BYTES // self.kernel.values[value_id if half is None else half].dtype.itemsize

    def by_contiguity(self, value_id: int, axes: tuple[int, int]) -> tuple[int, int]:
        """Two axes, with the one last along which the reads behind a value are contiguous."""
        return axes if self.is_k_major(value_id, *axes) else (axes[1], axes[0])

    def share_of(self, axes: tuple[int, int], lanes: int) -> Iterator[tuple[Point, int]]:
        """Where this thread's vectors start in a tile. Neighbours are adjacent on the last axis.

        Each comes with more lines to add, a multiple of 8, which an address takes as a constant.
        """
        (slow, fast), across = axes, self.sizes[axes[1]] // lanes
        count = self.sizes[slow] * across
        for start in range(0, count, self.threads):
            whole, rest = (0, start) if self.threads % across else divmod(start, across)
            number = self.thread + rest
            line = number / across
            is_last = start + self.threads > count
            with self.builder.when(self.thread < count - start) if is_last else nullcontext():
                yield {slow: line + whole % 8, fast: (number - line * across) * lanes}, whole & -8

    def shifted(self, local: Point, origin: Mapping[int, Term]) -> Point:
        """A position in the tile at `origin`, which is 0 on the axes that it lacks."""
        return {axis: x + origin.get(axis, 0) for axis, x in local.items()}

    def score(self, product: Term | None, at: Point, axis: int, lanes: int) -> Term:
        """Turns dot products into scores. Those of keys past the end are -inf."""
        if self.attn.product is not None and product is not None:
            self.terms[self.attn.product] = product
        return self.bounded(self.attn.score, at, axis, lanes, -np.inf)

    def weigh(
        self, state: Softmax, scores: Sequence[Term], lift: float = 1.0
    ) -> tuple[list[Term], Term]:
        """Takes in scores, each with a lane for each query.

        Gives their shares of the total weight, times `lift`, and the share of all earlier keys.
        """
        maximum, total, _ = state
        top = self.all_reduce(running_max, reduce(running_max, scores, maximum.get()))
        weights = [softmax_weight(score, top, scaled_exp) for score in scores]
        earlier = total.get() * softmax_weight(maximum.get(), top)
        new_total = earlier + self.all_reduce(operator.add, reduce(operator.add, weights))
        scale = reciprocal(new_total)
        maximum.set(top)
        total.set(new_total)
        lifted = scale if lift == 1 else scale * lift
        return [weight * lifted for weight in weights], earlier * scale

    def add_to_mean(
        self, state: Softmax, row: int, vector: int, old_share: Term, new: Term
    ) -> None:
        """Adds a tile's weighted values to one vector of a query's mean."""
        mean = state.means[row][vector]
        mean.set(mean.get().mad(old_share.extract(row, 1), new))

    def write_means(
        self, row: Term, means: Sequence[tuple[Term, Term]], top: Term, total: Term
    ) -> None:
        """Runs the epilogue on vectors of a query's mean, each after its column in the tile."""
        attn, is_chunk = self.attn, is_partial(self.kernel, self.attn)
        for column, mean in means:
            at = self.shifted({attn.row: row, attn.column: column}, self.origin)
            self.write_fragment(
                attn.result, at, mean if is_chunk else attn.final_result(mean, top, total)
            )
        if is_chunk:
            at = self.shifted({attn.row: row, attn.column: means[0][0]}, self.origin)
            with self.builder.when((at[attn.row] < self.extent(attn.row)) & (at[attn.column] == 0)):
                for number, statistic in enumerate((top, total)):
                    self.index |= {
                        attn.row: at[attn.row],
                        attn.column: self.extent(attn.column) + number,
                    }
                    self.epilogue(attn.result, statistic)

    def _find_skips(self) -> Callable[[Term], Term] | None:
        """A test of whether to skip the tile that starts at a key. All threads agree on it."""
        b, attn, size = self.builder, self.attn, self.sizes[self.attn.key]
        first_row, keys = self.origin[attn.row], self.extent(attn.key)
        last_row = (first_row + self.sizes[attn.row]).apply("min", self.extent(attn.row)) - 1
        mask = TileMask(self, attn, first_row, last_row)
        if not mask.may_hide:
            return None

        def ends(first: Term) -> tuple[Term, Term]:
            return first, (first + size).apply("min", keys) - 1

        axes = self.by_contiguity(attn.value, (attn.key, attn.column))
        lanes = min(self.lanes_for(attn.value), self.sizes[axes[1]])
        zeros = self.filled(0.0, lanes)
        with b.loop(0, keys, size) as first:
            is_unknown = mask.has_zero_values(*ends(first)) ^ 1
            with b.when(mask.hides(*ends(first)) & is_unknown):
                for local, lines in self.share_of(axes, lanes):
                    at = self.shifted(local, {**self.origin, attn.key: first})
                    at[axes[0]] += lines
                    zeros.set(self.widened(attn.value, at, axes[1], lanes).mad(0.0, zeros.get()))
        is_finite = ~(zeros.get() != 0.0).any()
        ((are_finite,),) = combine(self, [("min", (is_finite,))], 0, self.threads.bit_length() - 1)
        return lambda first: are_finite & mask.hides(*ends(first))

    def _next_tile(self, first: Term, stop: Term) -> Term:
        """The first tile from `first` on that is not skipped, or else a key from `stop` on."""
        if self._skips is None:
            return first
        following = Accumulator(first - self.sizes[self.attn.key])
        with self.builder.repeat() as again:
            following.set(tile := following.get() + self.sizes[self.attn.key])
            again((tile < stop) & self._skips(tile))
        return following.get()

    def _attend(self, start: Term, stop: Term, runs: list[int]) -> Softmax:
        """The softmax over a range of keys, which is cut into nested `runs`."""
        lowest, (count, lanes) = float(np.finfo(self.dtype).min), self.vectors
        maximum, total = self.filled(lowest, self.height), self.filled(0.0, self.height)
        means = [[self.filled(0.0, lanes) for _ in range(count)] for _ in range(self.height)]
        state = Softmax(maximum, total, means)
        if not runs:
            self._add_tiles(state, start, stop)
            return state
        with self.builder.loop(start, stop, runs[0], entered=True) as first:
            run = self._attend(first, (first + runs[0]).apply("min", stop), runs[1:])
            top, weight, old_share, share = merge_runs(
                (maximum.get(), total.get()),
                (run.maximum.get(), run.total.get()),
                normaliser=reciprocal,
            )
            maximum.set(top)
            total.set(weight)
            for row, vector in np.ndindex(self.height, count):
                new = run.means[row][vector].get() * share.extract(row, 1)
                self.add_to_mean(state, row, vector, old_share, new)
        return state

    def _add_tiles(self, state: Softmax, start: Term, stop: Term) -> None:
        """It takes in at least one tile, so that no barrier is in conditional code."""
        shown = self._next_tile(start, stop)
        current = Accumulator((shown < stop).select(shown, start) if self._skips else start)
        self.begin_run(current.get())
        with self.builder.repeat() as again:
            first = current.get()
            following = self._next_tile(first + self.sizes[self.attn.key], stop)
            self.add_tile(state, first, following, stop)
            current.set(following)
            again(following < stop)
