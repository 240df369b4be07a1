"""Merges the parts of reductions that the members of a team hold.

A team is the threads whose numbers differ only in some range of bits. Bits that lie within a warp
are merged by shuffles, and the others through shared memory. The order is fixed, so every member
ends with the same result, on every run.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from gpudsl.base.dtypes import U32, U64
from gpudsl.compiler.loops import ir, monoids
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.monoids import State
from gpudsl.compiler.schedule.gpu.context import BlockContext
from gpudsl.graph.primitives import Monoid

EXCHANGE_WORDS = 2048  # The most shared memory to use, given blocks of up to 512 threads.
_BITS_AT_ONCE = 3  # So each thread reads eight parts.


def combine(
    frame: BlockContext, parts: Sequence[tuple[Monoid, State]], first_bit: int, bits: int
) -> list[State]:
    """Each state, merged over the team."""
    b, states = frame.builder, [state for _, state in parts]
    bit, end = first_bit, first_bit + bits
    while bit < end:
        words = [word for state in states for x in state for word in _to_words(x)]
        if 1 << bit < frame.target.profile.warp:
            partner = b.literal(1 << bit, U32)
            views = [words, [b.let("shuffle", (x, partner), U32, x.lanes) for x in words]]
            bit += 1
        else:
            count = min(_BITS_AT_ONCE, end - bit)
            views = _exchange(frame, words, bit, count)
            bit += count
        rests = list(map(iter, views))
        states = [
            reduce(
                partial(monoids.merge, monoid),
                [tuple(_from_words(x, rest) for x in state) for rest in rests],
            )
            for (monoid, _), state in zip(parts, states, strict=True)
        ]
    return states


def _exchange(frame: BlockContext, words: list[Term], bit: int, count: int) -> list[list[Term]]:
    """The words of each thread whose number differs only in `count` bits from `bit` on."""
    b, threads, lanes = frame.builder, frame.threads, words[0].lanes
    first = frame.thread & ~((1 << count) - 1 << bit)
    views: list[list[Term]] = [[] for _ in range(1 << count)]
    together = max(1, EXCHANGE_WORDS // (threads * lanes))
    for start in range(0, len(words), together):
        batch = words[start : start + together]
        memory = frame.shared("exchange", U32, len(batch) * lanes * threads)
        frame.barrier()  # For those who still read the last exchange.
        for at, word in enumerate(batch):
            place = frame.place(memory, frame.thread + at * lanes * threads, threads)
            b.emit(ir.Store(place, word.operand))
        frame.barrier()
        for at in range(len(batch)):
            for other, view in enumerate(views):
                offset = first + (at * lanes * threads + (other << bit))
                view.append(b.load(frame.place(memory, offset, threads), U32, lanes))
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
