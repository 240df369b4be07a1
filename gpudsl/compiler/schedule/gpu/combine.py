"""All-reduce within a team of threads: merges the partial results that its members hold.

A team is the threads whose numbers differ only in some range of bits. Bits that lie within a warp
are merged by butterfly shuffles, and the others through shared memory. The order is fixed, so every
member ends with the same result, on every run.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from gpudsl.base.dtypes import U32, U64
from gpudsl.compiler.loops import monoids
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.monoids import State
from gpudsl.compiler.schedule.gpu.context import BlockContext
from gpudsl.graph.primitives import Monoid

EXCHANGE_WORDS = 2048  # The most shared memory to use, given blocks of up to 512 threads.
BITS_PER_EXCHANGE = 3  # So each thread reads eight partial results in one exchange.


def combine(
    context: BlockContext, partials: Sequence[tuple[Monoid, State]], first_bit: int, bits: int
) -> list[State]:
    """Each state, merged over the threads that differ only in `bits` bits from `first_bit` on."""
    states = [state for _, state in partials]
    bit, end = first_bit, first_bit + bits
    while bit < end:
        views, count = exchange(context, states, bit, end)
        states = [
            reduce(partial(monoids.merge, monoid), view)
            for (monoid, _), view in zip(partials, views, strict=True)
        ]
        bit += count
    return states


def exchange(
    context: BlockContext, states: Sequence[State], bit: int, end: int
) -> tuple[list[list[State]], int]:
    """Each state, as held by the threads whose numbers differ in the next few bits from `bit` on.

    It also gives how many bits that is, which stay below `end`. Within a warp it is one, and this
    thread's own state comes first. Otherwise the states are in the order of the threads.
    """
    b, words = context.builder, [word for state in states for word in to_words(state)]
    if 1 << bit < context.target.spec.warp:
        partner, count = b.literal(1 << bit, U32), 1
        views = [words, [b.let("shuffle", (x, partner), U32, x.lanes) for x in words]]
    else:
        count = min(BITS_PER_EXCHANGE, end - bit)
        views = _through_memory(context, words, bit, count)
    readers = list(map(iter, views))
    return [[from_words(state, reader) for reader in readers] for state in states], count


def to_words(state: State) -> list[Term]:
    """A state as uint32."""
    return [word for x in state for word in _to_words(x)]


def from_words(like: State, words: Iterator[Term]) -> State:
    """Takes a state from `words`, with the dtypes of `like`."""
    return tuple(_from_words(x, words) for x in like)


def _through_memory(
    context: BlockContext, words: list[Term], bit: int, count: int
) -> list[list[Term]]:
    """The words of each thread whose number differs only in `count` bits from `bit` on."""
    b, threads, lanes = context.builder, context.threads, words[0].lanes
    first = context.thread & ~((1 << count) - 1 << bit)
    views: list[list[Term]] = [[] for _ in range(1 << count)]
    batch_size = max(1, EXCHANGE_WORDS // (threads * lanes))
    for start in range(0, len(words), batch_size):
        batch = words[start : start + batch_size]
        memory = context.shared("exchange", U32, len(batch) * lanes * threads)
        context.barrier()  # Other threads may still be reading the previous exchange.
        for number, word in enumerate(batch):
            offset = context.thread + number * lanes * threads
            b.store(context.shared_access(memory, offset, threads), word)
        context.barrier()
        for number in range(len(batch)):
            for other, view in enumerate(views):
                offset = first + (number * lanes * threads + (other << bit))
                view.append(b.load(context.shared_access(memory, offset, threads), U32, lanes))
    return views


def _to_words(x: Term) -> list[Term]:
    if x.dtype.itemsize == 8:
        return [x.bitcast(U64).convert(U32), (x.bitcast(U64) >> 32).convert(U32)]
    return [x.bitcast(U32) if x.dtype.itemsize == 4 else x.convert(U32)]


def _from_words(like: Term, words: Iterator[Term]) -> Term:
    low = next(words)
    if like.dtype.itemsize == 8:
        return (low.convert(U64) | next(words).convert(U64) << 32).bitcast(like.dtype)
    return low.bitcast(like.dtype) if like.dtype.itemsize == 4 else low.convert(like.dtype)
