"""Ranks a tile of keys by one digit, stably, and puts them in that order through shared memory.

With warp votes this is the warp-level multi-split of Ashkiani et al. Without, it is a sorting
network over words that hold a digit above a place in the tile.
"""

from abc import ABC, abstractmethod
from functools import reduce
from typing import NamedTuple

from gpudsl.base.dtypes import U32, DType
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.lower.gpu_sort_ops import DIGIT_BITS, LONGEST_RADIX_TILE, RADIX
from gpudsl.compiler.schedule.gpu.block_scan import exclusive_sum
from gpudsl.compiler.schedule.gpu.context import WARP
from gpudsl.compiler.schedule.gpu.sort_context import SortContext, each_lane
from gpudsl.compiler.schedule.gpu.sorting_network import GROUP, Network

_BYTES_PER_THREAD = 64  # Of keys. With their ranks and positions, more would crowd the registers.
_FIXED_BYTES = 16 * RADIX  # For an offset of each digit, and for the exchanges of a prefix sum.
_PLACE_BITS = 16


class Histogram(NamedTuple):
    """For each of a thread's own digits, the rank of its first key and the number of its keys."""

    starts: list[Term]
    counts: list[Term]


class Tile(NamedTuple):
    """A block of `threads`, each with `keys` of the tile, that ranks with or without `votes`."""

    threads: int
    keys: int
    votes: bool

    @property
    def length(self) -> int:
        """Its keys in all."""
        return self.threads * self.keys


def choose_tile(target: CodegenTarget, word: DType) -> Tile:
    """The longest tile that fits shared memory, if what is put in order has the dtype `word`."""
    votes = target.warp_votes and target.atomics
    keys = _BYTES_PER_THREAD // word.itemsize if votes else GROUP
    tile = Tile(min(target.threads, RADIX, LONGEST_RADIX_TILE // keys), keys, votes)

    def nbytes(tile: Tile) -> int:
        words = tile.threads // WARP * RADIX if votes else tile.length
        return _FIXED_BYTES + words * U32.itemsize + tile.length * word.itemsize

    while nbytes(tile) > target.spec.shared_bytes and tile.threads > WARP:
        tile = tile._replace(threads=tile.threads // 2)
    return tile


def own_digits(context: SortContext) -> list[Term]:
    """The consecutive digits that a thread keeps the counts of."""
    count = RADIX // context.threads
    return [context.thread * count + n for n in range(count)]


def exclusive_sums(context: SortContext, counts: list[Term]) -> list[Term]:
    """Given a count for each of every thread's `own_digits`, the total of all lesser digits."""
    sums = [exclusive_sum(context, reduce(Term.__add__, counts))[0]]
    for count in counts[:-1]:
        sums.append(sums[-1] + count)
    return sums


class Ranker(ABC):
    """A thread has the tile's keys from the place `first` on, `stride` apart."""

    def __init__(self, context: SortContext, tile: Tile, first: Term, stride: int) -> None:
        self.context, self.builder, self.tile = context, context.builder, tile
        self.first, self.stride = first, stride

    @abstractmethod
    def rank(self, digits: Term) -> Histogram:
        """Ranks the tile, given the digits of this thread's keys. It has a barrier."""

    @abstractmethod
    def reordered(self, values: Term) -> Term:
        """Given a value for each key, those of the keys with ranks from `thread` on, a block apart.

        It has a barrier. Another must come between two calls.
        """

    def staging(self, dtype: DType) -> ir.Shared:
        """The array that values pass through."""
        return self.context.shared("staging", dtype, self.tile.length)


class VotingRanker(Ranker):
    """Each warp takes a run of the tile, 32 keys at a time, and has a counter for each digit."""

    def __init__(self, context: SortContext, tile: Tile) -> None:
        warp, self._lane = context.divmod(context.thread, WARP)
        super().__init__(context, tile, warp * (WARP * tile.keys) + self._lane, WARP)
        self._warps, self._own = tile.threads // WARP, warp * RADIX
        self._counters = context.shared("counters", U32, self._warps * RADIX)

    def rank(self, digits: Term) -> Histogram:
        b, context = self.builder, self.context
        zeros = b.literal(0, U32, RADIX // WARP)
        b.store(b.access(self._counters, self._own + self._lane, WARP), zeros)
        b.emit(ir.WarpBarrier())
        within = list(map(self._rank_in_warp, each_lane(digits)))
        context.barrier()
        columns = [b.access(self._counters, digit, RADIX) for digit in own_digits(context)]
        by_warp = [each_lane(b.load(column, U32, self._warps)) for column in columns]
        counts = [reduce(Term.__add__, column) for column in by_warp]
        starts = exclusive_sums(context, counts)
        for digit, start, column in zip(own_digits(context), starts, by_warp, strict=True):
            for warp, count in enumerate(column):
                b.store(b.access(self._counters, digit + warp * RADIX), start)
                start += count
        context.barrier()
        self._ranks = [
            b.load(self._counter(digit), U32, 1) + rank
            for digit, rank in zip(each_lane(digits), within, strict=True)
        ]
        return Histogram(starts, counts)

    def reordered(self, values: Term) -> Term:
        b, context, staging = self.builder, self.context, self.staging(values.dtype)
        for rank, value in zip(self._ranks, each_lane(values), strict=True):
            b.store(b.access(staging, rank), value)
        context.barrier()
        return b.load(
            b.access(staging, context.thread, context.threads), values.dtype, values.lanes
        )

    def _counter(self, digit: Term) -> ir.Access:
        return self.builder.access(self._counters, self._own + digit.convert(self._own.dtype))

    def _peers(self, digit: Term) -> Term:
        """A bit for each of the warp's lanes that has the same digit.

        For each half of the digit, lane `n` finds the lanes in which that is `n`. A thread then
        takes the two masks that it needs, which costs less than to compare each vote with its own.
        """
        masks, half = [], DIGIT_BITS // 2
        zeros = [(self._lane.convert(U32) >> bit & 1) - 1 for bit in range(half)]
        # NVRTC tests a literal bit in three instructions, and a run-time mask in one.
        bits = [self.builder.size(("bit", n), 1 << n).convert(U32) for n in range(DIGIT_BITS)]
        for low in (0, half):
            votes = [
                (digit & bit != 0).apply("ballot", dtype=U32) for bit in bits[low : low + half]
            ]
            matches = reduce(Term.__and__, map(Term.__xor__, votes, zeros))
            masks.append(matches.apply("shuffle from", digit >> low & (1 << half) - 1))
        return masks[0] & masks[1]

    def _rank_in_warp(self, digit: Term) -> Term:
        """How many of the warp's earlier keys have this digit. The first of its peers adds them."""
        b, peers = self.builder, self._peers(digit)
        earlier = (peers & (b.literal(1, U32) << self._lane.convert(U32)) - 1).apply("popcount")
        before = b.load(self._counter(digit), U32, 1)
        b.emit(ir.WarpBarrier())
        with b.when(earlier == 0):
            b.store(self._counter(digit), before + peers.apply("popcount"))
        b.emit(ir.WarpBarrier())
        return before + earlier


class SortingRanker(Ranker):
    """Sorts the digits, and searches for where each starts. It counts none past the `RADIX`."""

    def __init__(self, context: SortContext, tile: Tile) -> None:
        super().__init__(context, tile, context.thread, context.threads)
        self._network = Network(context, [U32], tile.length)
        self._places = context.lanes_from(self.first, tile.keys, self.stride)

    def rank(self, digits: Term) -> Histogram:
        b, length = self.builder, self.tile.length
        self._network.store(self._places, (digits << _PLACE_BITS | self._places.convert(U32),))
        bits = b.size("tile bits", length.bit_length() - 1)  # So that its loops are not unrolled.
        self._network.sort(b.literal(length), bits, merges=True)
        own = own_digits(self.context)
        limits = self.context.lanes_from(own[0].convert(U32), len(own) + 1) << _PLACE_BITS
        below = b.literal(0, U32, limits.lanes)
        for step in (*(length >> n for n in range(1, length.bit_length())), 1):
            (word,) = self._network.load(below + (step - 1))
            below = (word < limits).select(below + step, below)
        *starts, end = each_lane(below)
        return Histogram(starts, list(map(Term.__sub__, [*starts[1:], end], starts)))

    def reordered(self, values: Term) -> Term:
        b, staging = self.builder, self.staging(values.dtype)
        b.store(b.access(staging, self.first, self.stride), values)
        (words,) = self._network.load(self._places)
        self.context.barrier()
        sources = words & (1 << _PLACE_BITS) - 1
        return b.load(b.access(staging, sources), values.dtype, values.lanes)
