"""A bitonic sorting network over words in a block's shared memory.

Between two barriers, a thread takes eight words whose places differ in three adjacent bits, and
does three stages on them in registers. Each merge starts by comparing a run with its neighbour
reversed, so every comparator puts the lesser word first. Runs have run-time lengths of `1 << bits`.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gpudsl.base.dtypes import DType
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.gpu.context import BlockContext

Word: TypeAlias = tuple[Term, ...]  # One or two unsigned parts, the more significant first.
_Spread: TypeAlias = Callable[[Term], Term]

GROUP_BITS = 3
GROUP = 1 << GROUP_BITS  # The words that a thread holds.
_BANKS = 32


class Network:
    """`size` words with parts of these `dtypes`. A sort starts and ends with a barrier."""

    def __init__(self, context: BlockContext, dtypes: Sequence[DType], size: int) -> None:
        self._context, self._builder = context, context.builder
        self._parts = [(context.shared(("words", n), x, size), x) for n, x in enumerate(dtypes)]

    def load(self, place: Term) -> Word:
        """The word at the `place` in each lane."""
        return self._load(_swizzled(place))

    def store(self, place: Term, word: Word) -> None:
        """Sets the word at the `place` in each lane."""
        self._store(_swizzled(place), word)

    def sort(self, size: Term, run_bits: Term, *, merges: bool) -> None:
        """Sorts each run among the first `size` words. Unless it `merges`, a run is one `GROUP`."""
        b, context = self._builder, self._context
        context.barrier()
        with b.loop(context.thread * GROUP, size, context.threads * GROUP) as first:
            addresses = [_swizzled(first) ^ n for n in range(GROUP)]
            for address, word in zip(
                addresses, _sorted([*map(self._load, addresses)]), strict=True
            ):
                self._store(address, word)
        context.barrier()
        if merges:
            with b.loop(GROUP_BITS + 1, run_bits + 1, entered=True) as bits:
                self._merge(size, bits, lambda place: place, reverses=True)

    def keep_first_run(self, size: Term, run_bits: Term, segment_bits: Term) -> None:
        """Given several sorted runs in each segment, leaves its least words in the first, sorted.

        Of a run and another reversed, the lesser of each pair are the least half, and bitonic. So
        each round folds the upper half of what is left of a segment into the lower.
        """
        b, context = self._builder, self._context
        with b.loop(1, segment_bits - run_bits + 1, entered=True) as halvings:
            left, half = size >> halvings, b.literal(1) << segment_bits - halvings

            def spread(place: Term) -> Term:
                return (place & -half) << halvings | place & half - 1

            with b.loop(context.thread, left, context.threads) as number:
                place = spread(number)
                mirrored = place + half ^ (b.literal(1) << run_bits) - 1
                self.store(place, _ordered(self.load(place), self.load(mirrored))[0])
            context.barrier()
            self._merge(left, run_bits, spread, reverses=False)

    def _merge(self, size: Term, run_bits: Term, spread: _Spread, *, reverses: bool) -> None:
        """Sorts runs that are bitonic or, if it `reverses`, whose two halves are sorted.

        The last round may repeat stages of the one before, which changes nothing.
        """
        b, context, half = self._builder, self._context, GROUP // 2
        with b.loop(0, run_bits, GROUP_BITS, entered=True) as done:
            stride = b.literal(1) << (run_bits - done).apply("max", GROUP_BITS) - GROUP_BITS
            sources = targets = [_swizzled(stride * n) for n in range(GROUP)]
            if reverses:  # The upper words come from the mirror image, and go back in order.
                mirror = (done == 0).select(stride * half - 1, 0)
                sources, targets = (
                    targets[:half] + [x ^ _swizzled(mask) for x in targets[half:]]
                    for mask in (mirror, mirror & stride - 1)
                )
            with b.loop(context.thread, size >> GROUP_BITS, context.threads) as group:
                first = _swizzled(spread((group & -stride) << GROUP_BITS | group & stride - 1))
                words = _merged([self._load(first ^ x) for x in sources])
                for target, word in zip(targets, words, strict=True):
                    self._store(first ^ target, word)
            context.barrier()

    def _load(self, address: Term) -> Word:
        b = self._builder
        return tuple(b.load(b.access(x, address), dtype, address.lanes) for x, dtype in self._parts)

    def _store(self, address: Term, word: Word) -> None:
        for (memory, _), part in zip(self._parts, word, strict=True):
            self._builder.store(self._builder.access(memory, address), part)


def _swizzled(place: Term) -> Term:
    """Where a word lies, so that no round has bank conflicts. It distributes over `xor`."""
    return place ^ place >> GROUP_BITS & _BANKS - 1


def _ordered(x: Word, y: Word) -> tuple[Word, Word]:
    if len(x) == 1 and x[0].dtype.itemsize == 4:  # One instruction each.
        return (x[0].apply("min", y[0]),), (x[0].apply("max", y[0]),)
    swaps = y[0] < x[0]
    if len(x) > 1:
        swaps |= (y[0] == x[0]) & (y[1] < x[1])
    lesser = tuple(map(swaps.select, y, x))
    # With a second `select`, NVRTC would compare again.
    return lesser, tuple(a ^ b ^ c for a, b, c in zip(x, y, lesser, strict=True))


def _merged(words: list[Word]) -> list[Word]:
    """Sorts a bitonic sequence."""
    if (half := len(words) // 2) == 0:
        return words
    pairs = list(map(_ordered, words[:half], words[half:]))
    return _merged([x for x, _ in pairs]) + _merged([y for _, y in pairs])


def _sorted(words: list[Word]) -> list[Word]:
    if (half := len(words) // 2) == 0:
        return words
    return _merged(_sorted(words[:half]) + _sorted(words[half:])[::-1])
